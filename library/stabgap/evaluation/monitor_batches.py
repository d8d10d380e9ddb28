"""Reading a user's loaders: every example once, and each batch as inputs, labels and tasks."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from stabgap.errors import DataError, some
from stabgap.evaluation.monitor_checks import labels_of, stated_labels

Inputs = Tensor | Mapping[str, Any]
"""What a model is called with: one tensor, or several by name."""
BatchForm = Sequence[int | str] | Callable[[Any], Sequence[Any]]
"""Where a batch has its inputs, labels and perhaps tasks, or a function that returns them."""

_LABEL_KEYS = ("labels", "label", "targets", "target", "y")
_TASK_KEYS = ("tasks", "task")


@dataclass(frozen=True)
class Batch:
    inputs: Inputs
    labels: NDArray[Any]
    """As the user gave them: whole numbers, or text."""
    tasks: NDArray[Any] | None

    def changed(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Apply a function to each tensor of the inputs."""
        if isinstance(self.inputs, Tensor):
            return replace(self, inputs=change(self.inputs))
        named = {k: change(v) if isinstance(v, Tensor) else v for k, v in self.inputs.items()}
        return replace(self, inputs=named)

    def where(self, chosen: NDArray[np.bool_]) -> Self:
        if chosen.all():
            return self
        rows = torch.from_numpy(np.flatnonzero(chosen))
        picked = self.changed(lambda x: x[rows] if x.shape[:1] == chosen.shape else x)
        tasks = None if self.tasks is None else self.tasks[chosen]
        return replace(picked, labels=self.labels[chosen], tasks=tasks)

    @property
    def bytes(self) -> int:
        values = [self.inputs] if isinstance(self.inputs, Tensor) else self.inputs.values()
        return sum(value.nbytes for value in values if isinstance(value, Tensor))


@dataclass(frozen=True)
class Batches:
    """One of the user's loaders, as batches for one model."""

    name: str
    """The argument that it was given as."""
    loader: Any
    model: nn.Module
    form: BatchForm | None
    has_tasks: bool

    def __iter__(self) -> Iterator[Batch]:
        name, empty = self.name, True
        if isinstance(self.loader, Tensor | Mapping) or not isinstance(self.loader, Iterable):
            raise DataError(f"{name} must be a loader: it yields batches of {self._parts}.")
        for given in whole(name, self.loader):
            inputs, labels, *tasks = self._split(given)
            if not isinstance(inputs, Tensor | Mapping):
                raise self._unclear(f"have a {type(inputs).__name__} for their inputs")
            if isinstance(labels, Tensor) and labels.ndim > 1:
                if labels.numel() != len(labels):
                    raise self._unclear(f"have labels of the shape {tuple(labels.shape)}")
                labels = labels.flatten()
            empty = False
            yield Batch(
                inputs,
                stated_labels(f"{name}'s labels", labels),
                labels_of(f"{name}'s tasks", tasks[0]) if self.has_tasks else None,
            )
        if empty:
            raise DataError(f"{name} gave no batches; give a loader that can be read many times.")

    @property
    def _parts(self) -> str:
        return "(images, labels, tasks)" if self.has_tasks else "(images, labels)"

    def _split(self, batch: Any) -> Sequence[Any]:
        if callable(self.form):
            parts = self.form(batch)
        elif self.form is not None:
            parts = [picked("batch", key, batch, f"{self.name}'s batch") for key in self.form]
        elif isinstance(batch, Mapping):
            parts = self._by_name(batch)
        else:
            parts = batch[1:] if _begins_with_an_index(batch) else batch
        if not isinstance(parts, tuple | list) or len(parts) < 2 + self.has_tasks:
            raise self._unclear(f"must each begin with {self._parts}")
        return parts

    def _by_name(self, batch: Mapping[str, Any]) -> Sequence[Any]:
        keys, found = some(map(str, batch)), []
        for part, names in [("labels", _LABEL_KEYS), ("tasks", _TASK_KEYS)][: 1 + self.has_tasks]:
            if len(present := [name for name in names if name in batch]) != 1:
                raise self._unclear(
                    f"must each begin with {self._parts}, or have one of the keys {some(names)} "
                    f"for the {part}, but have {keys}"
                )
            found.append(batch[present[0]])
        rest = {key: batch[key] for key in batch if key not in _LABEL_KEYS}
        if named := {key: rest[key] for key in argument_names(self.model) if key in rest}:
            return named, *found
        examples = [value for value in rest.values() if _holds_examples(value)]
        if len(examples) != 1:
            raise self._unclear(f"have the keys {keys}, and it is unclear which the model takes")
        return examples[0], *found

    def _unclear(self, problem: str) -> DataError:
        return DataError(
            f"{self.name}'s batches {problem}; pass batch=, the keys or positions of "
            f"{self._parts}, or a function from a batch to those."
        )


@dataclass(frozen=True)
class TaskLoader:
    """A loader that an integration makes for one task, whose examples stay the same throughout."""

    read: Callable[[], Iterable[Any]]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.read())


def first_in_each_class(batches: Iterable[Batch], most: int | None) -> Iterator[Batch]:
    """Keep the first `most` examples of each class in each task."""
    counts: Counter[Any] = Counter()
    for batch in batches:
        if most is None:
            yield batch
            continue
        tasks = np.zeros(len(batch.labels)) if batch.tasks is None else batch.tasks
        chosen = []
        for group in zip(batch.labels.tolist(), tasks.tolist(), strict=True):
            counts[group] += 1
            chosen.append(counts[group] <= most)
        if any(chosen):
            yield batch.where(np.array(chosen))


def whole(name: str, loader: Any) -> Any:
    """Return a loader of all the same examples, in one fixed order and with workers of its own.

    A training loader shuffles, may drop its last batch, and may keep workers whose random state
    training goes on from.
    """
    batcher = getattr(loader, "batch_sampler", None)
    sampler = getattr(batcher, "sampler", None)
    if type(loader) is not DataLoader or type(batcher) is not BatchSampler:
        if any(getattr(owner, "drop_last", False) for owner in (loader, batcher)):
            raise DataError(
                f"{name} has drop_last, which would leave examples out; give a loader without it."
            )
        return loader
    if isinstance(loader.dataset, IterableDataset):
        sampler = None
    elif isinstance(sampler, SubsetRandomSampler):
        sampler = sorted(map(int, sampler.indices))
    elif isinstance(sampler, WeightedRandomSampler):
        sampler = sampler.weights.nonzero()[:, 0].tolist()
    elif isinstance(sampler, RandomSampler):
        sampler = range(len(sampler.data_source))
    elif isinstance(sampler, DistributedSampler):
        sampler = None
    return DataLoader(
        loader.dataset,
        batcher.batch_size,
        sampler=sampler,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )


def picked(argument: str, key: Any, container: Any, what: str) -> Any:
    """Take one part of a batch or an output, by a key, position, attribute or function."""
    if callable(key):
        return key(container)
    try:
        by_attribute = isinstance(key, str) and not isinstance(container, Mapping)
        return getattr(container, key) if by_attribute else container[key]
    except (AttributeError, LookupError, TypeError):
        raise DataError(
            f"{argument}: {what} has no {key!r}; it is {described(container)}."
        ) from None


def described(value: Any) -> str:
    kind = f"a {type(value).__name__}"
    if isinstance(value, Mapping):
        return f"{kind} with the keys {some(map(str, value))}"
    return f"{kind} of {len(value)}" if isinstance(value, tuple | list) else kind


def argument_names(model: nn.Module) -> list[str]:
    if isinstance(model, torch.jit.ScriptModule):
        forward: Any = model.forward
        return [argument.name for argument in forward.schema.arguments[1:]]
    parameters = inspect.signature(model.forward).parameters.values()
    return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _holds_examples(value: Any) -> bool:
    return isinstance(value, Mapping) or (isinstance(value, Tensor) and value.ndim > 1)


def _begins_with_an_index(batch: Any) -> bool:
    if not isinstance(batch, tuple | list) or len(batch) < 3:
        return False
    return not _holds_examples(batch[0]) and _holds_examples(batch[1])
