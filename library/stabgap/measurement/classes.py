"""A user's classes and tasks, against which samples are checked."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stabgap.errors import DataError, some
from stabgap.measurement.inputs import features_of, labels_of, matrix_of, refuse_rows
from stabgap.measurement.observation import Labels, Layer, Layout, Sample

Scenario = Literal["class", "task", "domain", "homogeneous"]


@dataclass(frozen=True, eq=False)
class Classes:
    """The user's labels, numbered from 0 in the order in which tasks brought them."""

    scenario: Scenario = "class"
    labels: Labels = field(default_factory=lambda: np.zeros(0, np.int64))
    of_tasks: tuple[Labels, ...] = ()
    """Each task's classes, by their numbers."""
    trained: tuple[Labels, ...] = ()
    """For each ended task, its training images of each class."""

    @property
    def shared(self) -> bool:
        return self.scenario in ("domain", "homogeneous")

    @property
    def tasks(self) -> int:
        return len(self.of_tasks)

    @property
    def names(self) -> list[str]:
        return [str(label) for label in self.labels.tolist()]

    def has_tasks(self, name: str) -> bool:
        """Whether this sample must say each image's task."""
        return self.shared and (name, self.scenario) != ("test", "homogeneous")

    def and_task(self, classes: Any) -> Self:
        if isinstance(classes, Set):
            classes = list(np.sort(labels_of("classes", list(classes))))
        elif isinstance(classes, Iterable) and not isinstance(classes, Tensor | np.ndarray | str):
            classes = list(classes)
        own = labels_of("classes", classes)
        if not len(own):
            raise DataError("classes is empty; give the labels that this task brings.")
        distinct, counts = np.unique(own, return_counts=True)
        if len(repeated := distinct[counts > 1]):
            raise DataError(f"classes repeats {_listed(repeated)}; give each label once.")
        met = np.isin(own, self.labels)
        if met.any() and not self.shared:
            raise DataError(
                f"classes repeats {_listed(own[met])} from an earlier task; give each label in "
                'the task that brings it, or give the Monitor scenario="domain".'
            )
        grown = replace(self, labels=np.concatenate([self.labels, own[~met]]))
        return replace(grown, of_tasks=(*self.of_tasks, grown._numbers(own)))

    def counting(self, sample: Sample | None) -> Self:
        """With the current task's training images counted, as they are in this sample."""
        if sample is None or not self.shared:
            return self
        counts = np.bincount(sample.labels[sample.tasks == self.tasks - 1])
        return replace(self, trained=(*self.trained[: self.tasks - 1], counts))

    def layout(self) -> Layout:
        if not self.shared:
            homes = np.repeat(np.arange(self.tasks), [*map(len, self.of_tasks)])
            return Layout(self.tasks, len(homes), homes, task_given=self.scenario == "task")
        rows = [np.pad(own, (0, len(self.labels) - len(own))) for own in self.trained]
        return Layout(self.tasks, len(self.labels), None, np.array(rows) if rows else None)

    def sample(self, name: str, given: Any, layers: Sequence[Layer]) -> Sample:
        """`available` needs every class of the current task, and the others every class so far."""
        if not isinstance(given, tuple | list) or len(given) != 2 + self.has_tasks(name):
            form = "a pair: (features, labels)"
            if self.has_tasks(name):
                form = f"(features, labels, tasks) in the {self.scenario} scenario"
            raise DataError(f"{name} must be {form}.")
        own = labels_of(f"{name}'s labels", given[1])
        features = features_of(name, given[0], len(own), layers)
        if len(foreign := np.setdiff1d(own, self.labels)):
            raise DataError(
                f"{name} has the labels {_listed(foreign)}, which are in no task begun so far; "
                "leave those images out, or call begin_task first."
            )
        needed, scope = self.labels, "every task so far"
        if name == "available":
            needed, scope = self.labels[self.of_tasks[-1]], "the current task"
        if len(absent := np.setdiff1d(needed, own)):
            raise DataError(
                f"{name} has no images of the classes {_listed(absent)}; "
                f"give some of each class of {scope}."
            )
        labels = self._numbers(own)
        tasks = self._tasks_of(name, given[2], labels) if self.has_tasks(name) else None
        return Sample({"live": features}, labels, tasks)

    def of_current_task(self, sample: Sample) -> NDArray[np.bool_]:
        if sample.tasks is None:
            return np.isin(sample.labels, self.of_tasks[-1])
        return np.equal(sample.tasks, self.tasks - 1)

    def logits(self, given: Any, rows: int) -> Tensor:
        """The columns of the classes so far, in our order."""
        logits = matrix_of("logits", given, rows)
        columns = logits.shape[1]
        if len(absent := self.labels[(self.labels < 0) | (self.labels >= columns)]):
            raise DataError(
                f"logits have {columns} columns, and so none for the labels {_listed(absent)}; "
                "column c must score label c."
            )
        logits = logits[:, torch.as_tensor(self.labels, device=logits.device)]
        refuse_rows("logits", ~(logits < torch.inf))  # minus infinity is a common mask
        return logits

    def _numbers(self, labels: Labels) -> Labels:
        order = np.argsort(self.labels)
        return order[np.searchsorted(self.labels, labels, sorter=order)]

    def _tasks_of(self, name: str, given: Any, labels: Labels) -> Labels:
        tasks = labels_of(f"{name}'s tasks", given)
        if len(tasks) != len(labels):
            raise DataError(
                f"{name} has {len(tasks)} tasks for {len(labels)} labels; give one for each image."
            )
        if len(foreign := np.setdiff1d(tasks, range(1, self.tasks + 1))):
            raise DataError(
                f"{name} has the tasks {_listed(foreign)}, but those begun are 1 to {self.tasks}; "
                "count tasks from 1, and leave later ones out."
            )
        for number, classes in enumerate(self.of_tasks, 1):
            own = labels[tasks == number]
            if name == "test":  # a domain's test set may lack a class
                if not len(own):
                    raise DataError(f"test has no images of task {number}; give some of each.")
            elif len(foreign := np.setdiff1d(own, classes)):
                raise DataError(
                    f"{name} has the labels {_listed(self.labels[foreign])} in task {number}, "
                    "whose begin_task did not list them; check each image's task."
                )
            elif (name == "seen" or number == self.tasks) and len(
                absent := np.setdiff1d(classes, own)
            ):
                raise DataError(
                    f"{name} has no images of the classes {_listed(self.labels[absent])} in task "
                    f"{number}; give some of each class that its begin_task listed."
                )
        return tasks - 1


def _listed(labels: Labels) -> str:
    return some(map(str, labels))
