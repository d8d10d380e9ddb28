"""A stretch of training, and the batches it is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from stabgap.data.source import Indices
from stabgap.nets.net import Output
from stabgap.spec.sections import Training


@dataclass(frozen=True)
class Draw:
    """The training images of one step. `note` reaches the method as `Batch.note`."""

    indices: Indices
    note: Any = None


@dataclass
class Batch:
    x: Tensor
    y: Tensor
    note: Any
    rng: np.random.Generator
    """For the method's own random choices; keyed by the epoch, so a resume repeats them."""


Loss = Callable[[Batch, Output], dict[str, Tensor]]


@dataclass(frozen=True)
class Phase:
    """What to train, on what, and how. Get one from `Task.phase` and `dataclasses.replace` it."""

    name: str
    """A phase yielded again under one name goes on with its optimiser and schedule."""
    plan: Callable[[np.random.Generator], Sequence[Draw]]
    """One epoch's steps."""
    parameters: Sequence[nn.Parameter]
    """All else is frozen: a module with none of these is also kept in eval mode."""
    training: Training
    """Epochs, optimiser and schedule."""
    loss: Loss | None = None
    """In place of the method's own. The teacher is not run for it."""
    begin: Callable[[], None] | None = None
    """A one-off change, skipped when a run resumes inside the phase."""
    span: int | None = None
    """Epochs to run this time, for phases that alternate; all of them by default."""
    counted: bool = True
    """An uncounted phase advances neither `epoch` nor `step`, and is not evaluated."""


def shuffled(indices: Indices, batch_size: int, rng: np.random.Generator) -> list[Draw]:
    """One pass. BatchNorm cannot train on one image, so a last one joins the batch before."""
    if not len(indices):
        return []
    order = rng.permutation(indices if len(indices) > 1 else np.repeat(indices, 2))
    return [Draw(part) for part in np.split(order, range(batch_size, len(order) - 1, batch_size))]
