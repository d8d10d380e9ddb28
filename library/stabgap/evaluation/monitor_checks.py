"""Checks of what a user passes to a `Monitor`, which make an `Observation` of it.

`Timeline` checks the order of the calls, and `Classes` the labels. Both are immutable, so that a
call which is refused leaves no trace.
"""

import operator
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stabgap.errors import DataError, StabgapError, some
from stabgap.evaluation.scoring import (
    ByLayer,
    ClassLayout,
    Labels,
    Layer,
    Moment,
    Observation,
    Sample,
    Scorer,
)

ScenarioName = Literal["class", "task", "domain", "homogeneous"]
Widths = Mapping[Layer, int]

_LARGEST = 2**31 - 1
"""What the tables' integer columns hold."""


@dataclass(frozen=True)
class Timeline:
    """Where a user's loop stands, and which call may come next."""

    task: int = 0
    ended: bool = True
    calls: int = 0
    """Evaluations in this task."""
    epoch: int = 0
    step: int = 0
    closed: bool = False

    @property
    def moment(self) -> Moment:
        return Moment(self.task, "train", self.epoch, self.step, self.ended)

    def in_next_task(self) -> Self:
        self._require_open()
        if not self.ended:
            raise StabgapError(
                f"task {self.task} has not ended; observe it with task_end=True before "
                "the next begin_task."
            )
        return replace(self, task=self.task + 1, ended=False, calls=0, epoch=0)

    def at(self, step: Any, epoch: Any, task_end: Any) -> Self:
        self._require_open()
        if self.ended:
            state = f"task {self.task} has had its task_end" if self.task else "no task has begun"
            raise StabgapError(f"{state}; call begin_task first.")
        flag = task_end.tolist() if isinstance(task_end, np.generic | Tensor) else task_end
        if not isinstance(flag, int) or flag not in (0, 1):
            raise DataError(f"task_end is {task_end!r}; give True or False.")
        step = whole_number("step", step)
        epoch = whole_number("epoch", self.calls + 1 if epoch is None else epoch)
        if step < self.step:
            raise DataError(
                f"step goes back from {self.step} to {step}; count the updates since the run "
                "began, through all tasks."
            )
        if epoch < self.epoch:
            raise DataError(
                f"epoch goes back from {self.epoch} to {epoch} within task {self.task}; count on "
                "through the task, and give epoch in every call or in none."
            )
        if self.calls and (epoch, step) == (self.epoch, self.step):
            raise DataError(
                f"epoch {epoch} at step {step} has been observed already; observe it once, "
                "with task_end=True if it is the task's last."
            )
        return replace(self, ended=bool(flag), calls=self.calls + 1, epoch=epoch, step=step)

    def _require_open(self) -> None:
        if self.closed:
            raise StabgapError("this Monitor is closed; make a new one for a new run.")


@dataclass(frozen=True, eq=False)
class Classes:
    """The user's labels, numbered from 0 in the order in which tasks brought them."""

    scenario: ScenarioName = "class"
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
        """Return whether this sample must say each image's task."""
        return self.shared and (name, self.scenario) != ("test", "homogeneous")

    def and_task(self, classes: Any) -> Self:
        if isinstance(classes, Set):
            classes = list(np.sort(labels_of("classes", list(classes))))
        elif isinstance(classes, Iterable) and not isinstance(classes, Tensor | np.ndarray | str):
            classes = list(classes)
        labels = labels_of("classes", classes)
        if not len(labels):
            raise DataError("classes is empty; give the labels that this task brings.")
        distinct, counts = np.unique(labels, return_counts=True)
        if len(repeated := distinct[counts > 1]):
            raise DataError(f"classes repeats {_listed(repeated)}; give each label once.")
        met = np.isin(labels, self.labels)
        if met.any() and not self.shared:
            raise DataError(
                f"classes repeats {_listed(labels[met])} from an earlier task; give each label in "
                'the task that brings it, or give the Monitor scenario="domain".'
            )
        grown = replace(self, labels=np.concatenate([self.labels, labels[~met]]))
        return replace(grown, of_tasks=(*self.of_tasks, grown._numbers(labels)))

    def counting(self, sample: Sample | None) -> Self:
        """Return these classes with the current task's training images counted in this sample."""
        if sample is None or not self.shared:
            return self
        counts = np.bincount(sample.labels[sample.tasks == self.tasks - 1])
        return replace(self, trained=(*self.trained[: self.tasks - 1], counts))

    def layout(self) -> ClassLayout:
        if not self.shared:
            homes = np.repeat(np.arange(self.tasks), [*map(len, self.of_tasks)])
            return ClassLayout(self.tasks, len(homes), homes, task_given=self.scenario == "task")
        rows = [np.pad(row, (0, len(self.labels) - len(row))) for row in self.trained]
        return ClassLayout(self.tasks, len(self.labels), None, np.array(rows) if rows else None)

    def sample(self, name: str, given: Any, layers: Sequence[Layer]) -> Sample:
        """Check a sample: `available` needs the current task's classes, and the others all."""
        if not isinstance(given, tuple | list) or len(given) != 2 + self.has_tasks(name):
            form = "a pair: (features, labels)"
            if self.has_tasks(name):
                form = f"(features, labels, tasks) in the {self.scenario} scenario"
            raise DataError(f"{name} must be {form}.")
        stated = labels_of(f"{name}'s labels", given[1])
        features = features_of(name, given[0], len(stated), layers)
        if len(foreign := np.setdiff1d(stated, self.labels)):
            raise DataError(
                f"{name} has the labels {_listed(foreign)}, which are in no task begun so far; "
                "leave those images out, or call begin_task first."
            )
        needed, scope = self.labels, "every task so far"
        if name == "available":
            needed, scope = self.labels[self.of_tasks[-1]], "the current task"
        if len(absent := np.setdiff1d(needed, stated)):
            raise DataError(
                f"{name} has no images of the classes {_listed(absent)}; "
                f"give some of each class of {scope}."
            )
        labels = self._numbers(stated)
        tasks = self._tasks_of(name, given[2], labels) if self.has_tasks(name) else None
        return Sample({"live": features}, labels, tasks)

    def of_current_task(self, sample: Sample) -> NDArray[np.bool_]:
        if sample.tasks is None:
            return np.isin(sample.labels, self.of_tasks[-1])
        return np.equal(sample.tasks, self.tasks - 1)

    def logits(self, given: Any, rows: int) -> Tensor:
        """Check logits, and return the columns of the classes so far, in the order met."""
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
            in_task = labels[tasks == number]
            if name == "test":  # a domain's test set may lack a class
                if not len(in_task):
                    raise DataError(f"test has no images of task {number}; give some of each.")
            elif len(foreign := np.setdiff1d(in_task, classes)):
                raise DataError(
                    f"{name} has the labels {_listed(self.labels[foreign])} in task {number}, "
                    "whose begin_task did not list them; check each image's task."
                )
            elif (name == "seen" or number == self.tasks) and len(
                absent := np.setdiff1d(classes, in_task)
            ):
                raise DataError(
                    f"{name} has no images of the classes {_listed(self.labels[absent])} in task "
                    f"{number}; give some of each class that its begin_task listed."
                )
        return tasks - 1


def require(scorer: Scorer, classes: Classes, **given: object) -> None:
    """Refuse those of these arguments that are None, but that a classifier uses."""
    for fitter in scorer.fitters:
        needed: list[str] = [fitter.source or "logits"]
        if fitter.classifier.follows_drift and classes.tasks > 1:
            needed += ["available", "before"]
        for name in needed:
            if name in given and given[name] is None:
                raise DataError(
                    f"the classifier {fitter.config.label} needs {name}=; give it, or leave "
                    "that classifier out of the Monitor's."
                )


def observation_of(
    scorer: Scorer, at: Moment, classes: Classes, ended: Widths, test: Any, **given: Any
) -> tuple[Observation, Classes]:
    """Check the arguments of `Monitor.observe`. Also returns `classes`, with the task counted.

    `ended` is how wide the features were at the last task's end.
    """
    require(scorer, classes, **given)
    layers = scorer.layers
    tested = classes.sample("test", test, layers("test"))
    widths = widths_of(tested)
    for layer, width in ended.items():
        if widths[layer] < width:
            raise DataError(
                f"test's features are {widths[layer]} wide, but were {width} at the last task's "
                "end; features may be added at the end of each row, but never taken away."
            )

    drifting = layers("drift") if classes.tasks > 1 else []
    available = seen = drift = None
    if wanted := layers("available") + drifting:
        available = classes.sample("available", given["available"], wanted)
        _match("available", available, widths, "test's are")
        _require_old_classes(scorer, classes, available)
    if wanted := layers("seen"):
        seen = classes.sample("seen", given["seen"], wanted)
        _match("seen", seen, widths, "test's are")
    if available and drifting:
        features = features_of("before", given["before"], len(available.labels), drifting)
        before = Sample({"live": features}, available.labels)
        _match("before", before, ended, "those at the last task's end were")
        new = classes.of_current_task(available)
        drift = before.where(new), available.where(new)
    logits = {}
    if scorer.reads_logits:
        logits["live"] = classes.logits(given["logits"], len(tested.labels))
    classes = classes.counting(available or seen)
    return Observation(at, classes.layout(), tested, logits, available, seen, drift), classes


def widths_of(sample: Sample) -> Widths:
    return {layer: h.shape[1] for layer, h in sample.features["live"].items()}


def _match(name: str, sample: Sample, widths: Widths, compared_with: str) -> None:
    for layer, width in widths_of(sample).items():
        if width != widths[layer]:
            raise DataError(
                f"{name}'s features are {width} wide, but {compared_with} {widths[layer]}; "
                "take both from the same layer."
            )


def _require_old_classes(scorer: Scorer, classes: Classes, available: Sample) -> None:
    if not len(absent := np.delete(classes.labels, available.labels)):
        return
    for fitter in scorer.fitters:
        if fitter.config.fit_on == "available" and not fitter.classifier.keeps_classes:
            raise DataError(
                f"available has no images of the classes {some(map(str, absent))}, which the "
                f"classifier {fitter.config.label} needs; add exemplars of them, or set its "
                "fit_on to stored or seen."
            )


def whole_number(name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = -1
    if isinstance(value, bool) or not 0 <= number <= _LARGEST:
        raise DataError(f"{name} is {value!r}; give a whole number from 0 to {_LARGEST:,}.")
    return number


def labels_of(name: str, given: Any) -> Labels:
    if isinstance(given, Tensor):
        given = given.detach().cpu()
        given = given.double() if given.is_floating_point() else given
    try:
        labels = np.asarray(given)
    except (ValueError, TypeError):
        raise DataError(f"{name} must be a flat list of whole numbers.") from None
    if labels.ndim != 1:
        raise DataError(f"{name} have the shape {labels.shape}; give a flat list of whole numbers.")
    if labels.dtype.kind not in "iuf":
        raise DataError(f"{name} are of type {labels.dtype}; give whole numbers of up to 64 bits.")
    with np.errstate(invalid="ignore"):
        whole = labels.astype(np.int64)
    if len(odd := labels[whole != labels]):
        raise DataError(f"{name} hold {odd[0]}; give whole numbers of up to 64 bits.")
    return whole


def matrix_of(name: str, given: Any, rows: int) -> Tensor:
    """Return floats with a row for each label. The result may be the caller's own tensor."""
    try:
        # A copy, since torch takes no array that is read-only or runs backwards.
        matrix = given.detach() if isinstance(given, Tensor) else torch.from_numpy(np.array(given))
    except (ValueError, TypeError, RuntimeError):
        raise DataError(f"{name} must be a tensor or an array of numbers.") from None
    if matrix.is_complex() or matrix.layout != torch.strided:
        raise DataError(f"{name} must be dense and real; convert them.")
    if matrix.ndim != 2 or not matrix.shape[1]:
        raise DataError(f"{name} have the shape {tuple(matrix.shape)}; give a row for each image.")
    if len(matrix) != rows:
        raise DataError(
            f"{name} have {len(matrix)} rows, but there are {rows} labels; give one for each."
        )
    return matrix if matrix.dtype == torch.float64 else matrix.float()


def features_of(name: str, given: Any, rows: int, layers: Iterable[Layer]) -> ByLayer:
    """Check the final features, or a mapping by layer in which None is the final features."""
    by_layer = given if isinstance(given, Mapping) else {None: given}
    checked = {}
    for layer in layers:
        what = f"{name}'s features" + ("" if layer is None else f" at layer {layer}")
        if by_layer.get(layer) is None:
            form = "them" if layer is None else f"{{{layer}: features, None: final_features}}"
            raise DataError(
                f"{what} are missing, and a classifier or metric needs them; give {form}."
            )
        checked[layer] = matrix = matrix_of(what, by_layer[layer], rows).float()
        refuse_rows(what, ~matrix.isfinite())
    return checked


def refuse_rows(what: str, bad: Tensor) -> None:
    if bad.any():
        row = int(bad.any(1).nonzero()[0])
        raise DataError(f"{what} hold NaN or infinity, first in row {row}; has training diverged?")


def _listed(labels: Labels) -> str:
    return some(map(str, labels))
