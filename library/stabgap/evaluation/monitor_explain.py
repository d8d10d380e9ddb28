"""A user's model and batches in the form that an `Explainer` takes, for `Monitor(explain=True)`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stabgap.errors import DataError
from stabgap.evaluation.explainer import ExamplesSoFar, Network
from stabgap.evaluation.model_reader import ModelReader, logits_in
from stabgap.evaluation.monitor_batches import Batch, Inputs
from stabgap.evaluation.monitor_checks import Classes
from stabgap.evaluation.scoring import Labels


@contextmanager
def network_of(reader: ModelReader, example: Batch, classes: Classes) -> Iterator[Network]:
    """Divide a model into its head and the rest, as a pass over one batch shows them."""
    name, shape = reader.find_head(example)
    head = reader.model.get_submodule(name)
    columns = torch.as_tensor(classes.labels * (classes.columns_per_class or 1))
    dtype = next((p.dtype for p in head.parameters()), torch.float32)

    def logits(features: Tensor, count: int) -> Tensor:
        try:
            output = head(features.reshape(-1, *shape).to(dtype))
        except TypeError as error:
            raise DataError(
                f"explain must call the head {name!r} on features alone, and cannot ({error}); "
                "pass head=, a module that takes nothing else, or leave explain off."
            ) from None
        return logits_in(output, None).flatten(1)[:, columns[:count]].float()

    with replace(reader, head=name, layers={}, reads_final=True).running() as run:
        yield Network(reader.model, head, lambda batch: run(batch, False)[0][None], logits)


def split_of(name: str, batches: Sequence[Batch], classes: Classes) -> ExamplesSoFar:
    """Make the examples of some batches available in any order."""
    stated = np.concatenate([batch.labels for batch in batches])
    tasks = [batch.tasks for batch in batches if batch.tasks is not None]
    given = (None, stated, np.concatenate(tasks)) if tasks else (None, stated)
    sample = classes.sample(name, given, [])
    examples = [(batch.inputs, row) for batch in batches for row in range(len(batch.labels))]

    def picked(plan: Sequence[Labels]) -> Iterator[Batch]:
        for rows in plan:
            yield Batch(_stacked([examples[row] for row in rows]), stated[rows], None)

    return ExamplesSoFar(sample.labels, sample.tasks, picked, max(len(b.labels) for b in batches))


def _stacked(examples: Sequence[tuple[Inputs, int]]) -> Inputs:
    """Make one batch of rows of several. Texts of different lengths are padded, and so masked."""
    first = examples[0][0]
    if not isinstance(first, Mapping):
        return _joined([inputs[row] for inputs, row in examples], pads=False)  # type: ignore[index]
    return {
        key: _joined([inputs[key][row] for inputs, row in examples], pads="attention_mask" in first)  # type: ignore[index]
        if isinstance(value, Tensor) and value.ndim
        else value
        for key, value in first.items()
    }


def _joined(rows: list[Tensor], *, pads: bool) -> Tensor:
    if len({row.shape for row in rows}) == 1:
        return torch.stack(rows)
    if not pads:
        raise DataError("explain mixes examples of several batches; give them all one shape.")
    return pad_sequence(rows, batch_first=True)
