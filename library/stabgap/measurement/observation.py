"""What one evaluation is given: features and logits, with labels that count from 0."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stabgap.any_device import sent
from stabgap.rows import Cadence

Labels = NDArray[np.int64]
Layer = int | None
"""A backbone stage from 1; None is the final features."""
ByLayer = dict[Layer, Tensor]


@dataclass(frozen=True)
class Moment:
    task: int
    phase: str
    epoch: int
    step: int
    task_end: bool = False


@dataclass(frozen=True, eq=False)
class Layout:
    """How the tasks so far divide the classes. Tasks count from 0 here."""

    tasks: int
    classes: int
    homes: Labels | None
    """Each class's own task, by which test images are grouped. None if classes have none."""
    trained: Labels | None = None
    """Tasks × classes: the training images. None where no class is in two tasks."""
    task_given: bool = False
    """A prediction is told the image's task, and chooses among that task's classes."""


@dataclass(frozen=True)
class Sample:
    """Some images' features. Classes are numbered in the order in which they were met."""

    features: Mapping[str, ByLayer]
    """By the weights that gave them, `live` or `ema`."""
    labels: Labels
    tasks: Labels | None = None
    """Each image's task, from 0, where classes are shared. None for one test set of all tasks."""

    def where(self, chosen: NDArray[np.bool_]) -> "Sample":
        rows = np.flatnonzero(chosen)
        features = {
            weights: {layer: own[sent(rows, own.device)] for layer, own in by_layer.items()}
            for weights, by_layer in self.features.items()
        }
        return Sample(features, self.labels[rows], None if self.tasks is None else self.tasks[rows])


@dataclass(frozen=True)
class Observation:
    """It need hold only what the chosen classifiers use."""

    test: Sample
    logits: Mapping[str, Tensor] = field(default_factory=dict)
    """Of `test`, by weights."""
    available: Sample | None = None
    seen: Sample | None = None
    drift: tuple[Sample, Sample] | None = None
    """The current task's training images under the weights that ended the last task, and now."""
    cadence: Cadence = "epoch"


def pooled(output: Tensor) -> Tensor:
    """A layer's output averaged over positions: maps are N × d × h × w, tokens N × n × d."""
    output = output.float()
    if output.ndim == 3:
        return output.mean(1)
    return output.flatten(2).mean(2) if output.ndim > 3 else output
