"""Checks of what a user passes to a `Monitor`, which make an `Observation` of it.

`Timeline` checks the order of the calls, and `Classes` the labels. Both are immutable, so that a
call which is refused leaves no trace.
"""

import operator
from collections import Counter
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
from stabgap.runs.events import Cadence

ScenarioName = Literal["class", "task", "domain", "homogeneous"]
Widths = Mapping[Layer, int]

_LARGEST = 2**31 - 1
"""What the tables' integer columns hold."""
_MOST_COLUMNS_PER_CLASS = 16
"""How far the search for a head with several columns for each class goes."""


@dataclass(frozen=True)
class Timeline:
    """Where a user's loop stands, and which call may come next."""

    task: int = 0
    ended: bool = True
    calls: int = 0
    """Evaluations of the epoch series in this task."""
    epoch: int = 0
    step: int = 0
    cadence: Cadence | None = None
    """That of the task's latest evaluation, if it has had one."""
    switch: int = 0
    """The step at which the last task ended."""
    closed: bool = False

    @property
    def moment(self) -> Moment:
        return Moment(self.task, "train", self.epoch, self.step, self.ended)

    def in_next_task(self) -> Self:
        self.require_open()
        if not self.ended:
            raise StabgapError(
                f"task {self.task} has not ended; observe it with task_end=True before "
                "the next begin_task."
            )
        return type(self)(self.task + 1, ended=False, step=self.step, switch=self.step)

    def require_task(self) -> None:
        self.require_open()
        if self.ended:
            state = f"task {self.task} has had its task_end" if self.task else "no task has begun"
            raise StabgapError(f"{state}; call begin_task first.")

    def at(self, step: Any, epoch: Any, task_end: Any, cadence: Any) -> Self:
        """Move on to an evaluation. A task's end always belongs to the epoch series."""
        self.require_task()
        if cadence not in ("epoch", "step"):
            raise DataError(f'cadence is {cadence!r}; give "epoch" or "step".')
        flag = task_end.tolist() if isinstance(task_end, np.generic | Tensor) else task_end
        if not isinstance(flag, int) or flag not in (0, 1):
            raise DataError(f"task_end is {task_end!r}; give True or False.")
        cadence = "epoch" if flag else cadence
        step = self.checked_step(step)
        epoch = whole_number("epoch", self.calls + 1 if epoch is None else epoch)
        if epoch < self.epoch:
            raise DataError(
                f"epoch goes back from {self.epoch} to {epoch} within task {self.task}; count on "
                "through the task, and give epoch in every call or in none."
            )
        repeats = self.cadence is not None and step == self.step
        if repeats and (cadence == "step" or (self.cadence, self.epoch) == ("epoch", epoch)):
            raise DataError(
                f"epoch {epoch} at step {step} has been observed already; observe it once, "
                "with task_end=True if it is the task's last."
            )
        calls = self.calls + (cadence == "epoch")
        return replace(self, ended=bool(flag), calls=calls, epoch=epoch, step=step, cadence=cadence)

    def checked_step(self, given: Any) -> int:
        if (step := whole_number("step", given)) < self.step:
            raise DataError(
                f"step goes back from {self.step} to {step}; count the updates since the run "
                "began, through all tasks."
            )
        return step

    def require_open(self) -> None:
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
    named: Mapping[int, str] = field(default_factory=dict)
    """Each label's name, where there are names."""
    as_text: bool = False
    """The user's labels are text with no `class_names`, and were given numbers as they came."""
    columns_per_class: int | None = None
    """In the logits, if the user said."""
    last_columns: int = 0
    """How wide the logits were at the last task's end."""

    @property
    def shared(self) -> bool:
        return self.scenario in ("domain", "homogeneous")

    @property
    def tasks(self) -> int:
        return len(self.of_tasks)

    @property
    def names(self) -> list[str]:
        return [self.named.get(label, str(label)) for label in self.labels.tolist()]

    def has_tasks(self, name: str) -> bool:
        """Return whether this sample must say each image's task."""
        return self.shared and (name, self.scenario) != ("test", "homogeneous")

    def and_task(self, classes: Any) -> Self:
        if isinstance(classes, Set):
            classes = np.sort(stated_labels("classes", list(classes)))
        elif isinstance(classes, Iterable) and not isinstance(classes, Tensor | np.ndarray | str):
            classes = list(classes)
        stated = stated_labels("classes", classes)
        if not len(stated):
            raise DataError("classes is empty; give the labels that this task brings.")
        if stated.dtype.kind != "U" or not (self.as_text or not (self.named or self.tasks)):
            return self._and_labels(self._labels_of("classes", stated))
        names = dict.fromkeys([*self.named.values(), *stated.tolist()])
        numbered = replace(self, named=dict(enumerate(names)), as_text=True)
        return numbered._and_labels(numbered._labels_of("classes", stated))

    def _and_labels(self, labels: Labels) -> Self:
        if self.named and (nameless := [n for n in labels.tolist() if n not in self.named]):
            raise DataError(
                f"class_names has no name for the labels {some(map(str, nameless))}; "
                "name every class."
            )
        distinct, counts = np.unique(labels, return_counts=True)
        if len(repeated := distinct[counts > 1]):
            raise DataError(f"classes repeats {self.listed(repeated)}; give each label once.")
        met = np.isin(labels, self.labels)
        if met.any() and not self.shared:
            raise DataError(
                f"classes repeats {self.listed(labels[met])} from an earlier task; give each "
                'label in the task that brings it, or give the Monitor scenario="domain".'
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
        old = max((int(classes.max()) + 1 for classes in self.of_tasks[:-1]), default=0)
        if not self.shared:
            homes = np.repeat(np.arange(self.tasks), [*map(len, self.of_tasks)])
            return ClassLayout(self.tasks, len(homes), homes, None, self.scenario == "task", old)
        rows = [np.pad(row, (0, len(self.labels) - len(row))) for row in self.trained]
        counts = np.array(rows) if rows else None
        return ClassLayout(self.tasks, len(self.labels), None, counts, old_classes=old)

    def state_dict(self) -> dict[str, Any]:
        return {
            "labels": self.labels.tolist(),
            "of_tasks": [classes.tolist() for classes in self.of_tasks],
            "trained": [counts.tolist() for counts in self.trained],
            "texts": self.names if self.as_text else None,
            "last_columns": self.last_columns,
        }

    def loaded(self, state: Mapping[str, Any]) -> Self:
        texts = state["texts"]
        return replace(
            self,
            labels=np.array(state["labels"], np.int64),
            of_tasks=tuple(np.array(classes, np.int64) for classes in state["of_tasks"]),
            trained=tuple(np.array(counts, np.int64) for counts in state["trained"]),
            named=dict(enumerate(texts)) if texts else self.named,
            as_text=bool(texts),
            last_columns=state["last_columns"],
        )

    def sample(self, name: str, given: Any, layers: Sequence[Layer]) -> Sample:
        """Check a sample: `available` needs the current task's classes, and the others all."""
        if not isinstance(given, tuple | list) or len(given) != 2 + self.has_tasks(name):
            form = "a pair: (features, labels)"
            if self.has_tasks(name):
                form = f"(features, labels, tasks) in the {self.scenario} scenario"
            raise DataError(f"{name} must be {form}.")
        stated = self._labels_of(f"{name}'s labels", given[1])
        features = features_of(name, given[0], len(stated), layers)
        if len(foreign := np.setdiff1d(stated, self.labels)):
            raise DataError(
                f"{name} has the labels {self.listed(foreign)}, which are in no task begun so far; "
                "leave those images out, or call begin_task first."
            )
        needed, scope = self.labels, "every task so far"
        if name == "available":
            needed, scope = self.labels[self.of_tasks[-1]], "the current task"
        if len(absent := np.setdiff1d(needed, stated)):
            raise DataError(
                f"{name} has no images of the classes {self.listed(absent)}; "
                f"give some of each class of {scope}."
            )
        labels = self._numbers(stated)
        tasks = self._tasks_of(name, given[2], labels) if self.has_tasks(name) else None
        return Sample({"live": features}, labels, tasks)

    def of_current_task(self, sample: Sample) -> NDArray[np.bool_]:
        if sample.tasks is None:
            return np.isin(sample.labels, self.of_tasks[-1])
        return np.equal(sample.tasks, self.tasks - 1)

    def logits(self, given: Any, labels: Labels) -> Tensor:
        """Check the test logits, and return the columns of the classes so far, in the order met."""
        logits = matrix_of("logits", given, len(labels))
        if self.columns_per_class is None:
            self._refuse_several_columns(logits, self.labels[labels])
        logits = logits[:, :: self.columns_per_class or 1]
        columns = logits.shape[1]
        if self.as_text and columns != len(self.labels):
            raise DataError(
                f"logits have {columns} columns for {len(self.labels)} classes whose labels are "
                "text; give the Monitor class_names=, the class of each column."
            )
        if len(absent := self.labels[(self.labels < 0) | (self.labels >= columns)]):
            raise DataError(
                f"logits have {columns} columns, and so none for the labels "
                f"{self.listed(absent)}; column c must score label c."
            )
        logits = logits.index_select(1, torch.as_tensor(self.labels, device=logits.device))
        # A row's highest is NaN if any of it is. Minus infinity is a common mask.
        refuse_rows("logits", ~(logits.amax(1, keepdim=True) < torch.inf))
        return logits

    def predictions(self, given: Any, rows: int) -> Labels:
        """Check predicted labels, and return their classes, with -1 for one not yet begun."""
        stated = self._labels_of("predictions", given, strict=False)
        if len(stated) != rows:
            raise DataError(
                f"there are {len(stated)} predictions, but {rows} labels; give one for each."
            )
        numbers, begun = np.full(rows, -1), np.isin(stated, self.labels)
        numbers[begun] = self._numbers(stated[begun])
        return numbers

    def _refuse_several_columns(self, logits: Tensor, labels: Labels) -> None:
        """Tell a head with k columns for each class from one with room for later classes.

        Either it has grown by k columns for each new class, or most classes raise the column at k
        times their label more than any other.
        """
        columns, needed = logits.shape[1], int(self.labels.max()) + 1
        if self.labels.min() < 0 or columns < 2 * needed:
            return
        found = None
        if self.last_columns and self.last_columns != columns and not columns % needed:
            earlier = int(self.labels[np.concatenate(self.of_tasks[:-1])].max()) + 1
            found = columns // needed if self.last_columns == columns // needed * earlier else None
        if len(classes := self.labels[self.labels > 0]) >= 3:
            plain = logits.nan_to_num(0, 0, 0).cpu()
            means = torch.stack([plain[labels == label].mean(0) for label in classes.tolist()])
            raised = (means - plain.mean(0)).argmax(1).numpy()
            for count in range(2, min(columns // needed, _MOST_COLUMNS_PER_CLASS) + 1):
                if np.count_nonzero(raised == count * classes) >= max(3, len(classes) / 2):
                    found = count
        if found:
            raise DataError(
                f"logits have {columns} columns, and seem to have {found} for each class; give the "
                f"Monitor columns_per_class={found} if column {found} × c scores label c, or "
                "columns_per_class=1 if column c does."
            )

    def _labels_of(self, name: str, given: Any, *, strict: bool = True) -> Labels:
        """Return labels as whole numbers. Unless `strict`, an unknown name becomes -1."""
        stated = stated_labels(name, given)
        if stated.dtype.kind != "U":
            if self.as_text:
                raise DataError(
                    f"{name} are numbers, but begin_task was given text; "
                    "give the Monitor class_names=, the name of each label."
                )
            return stated
        if not self.named:
            raise DataError(
                f"{name} are of type text, but begin_task was given numbers; "
                "give whole numbers, or give the Monitor class_names=."
            )
        label_of = {text: label for label, text in self.named.items()}
        texts, positions = np.unique(stated, return_inverse=True)
        if strict and (unknown := [repr(text) for text in texts.tolist() if text not in label_of]):
            known = "in no task begun so far" if self.as_text else "not in class_names"
            raise DataError(f"{name} hold {some(unknown)}, which are {known}.")
        return np.array([label_of.get(text, -1) for text in texts.tolist()], np.int64)[positions]

    def listed(self, labels: Labels) -> str:
        return some(self.named.get(label, str(label)) for label in labels.tolist())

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
                f"{name} has the tasks {some(map(str, foreign))}, but those begun are 1 to "
                f"{self.tasks}; count tasks from 1, and leave later ones out."
            )
        for number, classes in enumerate(self.of_tasks, 1):
            in_task = labels[tasks == number]
            if name == "test":  # a domain's test set may lack a class
                if not len(in_task):
                    raise DataError(f"test has no images of task {number}; give some of each.")
            elif len(foreign := np.setdiff1d(in_task, classes)):
                raise DataError(
                    f"{name} has the labels {self.listed(self.labels[foreign])} in task {number}, "
                    "whose begin_task did not list them; check each image's task."
                )
            elif (name == "seen" or number == self.tasks) and len(
                absent := np.setdiff1d(classes, in_task)
            ):
                raise DataError(
                    f"{name} has no images of the classes {self.listed(self.labels[absent])} in "
                    f"task {number}; give some of each class that its begin_task listed."
                )
        return tasks - 1


def names_of(class_names: Any) -> dict[int, str]:
    """Check `class_names`. Classes that share a name, as in ImageNet, get their label too."""
    if class_names is None:
        return {}
    if isinstance(class_names, str | Set) or not isinstance(class_names, Iterable):
        raise DataError("class_names must be a list in the labels' order, or {label: name}.")
    by_label = class_names if isinstance(class_names, Mapping) else dict(enumerate(class_names))
    if odd := [name for name in by_label.values() if not isinstance(name, str)]:
        raise DataError(f"class_names has the name {odd[0]!r}; give text, as in {{label: name}}.")
    labels, uses = labels_of("class_names' keys", list(by_label)), Counter(by_label.values())
    return {
        label: str(name) if uses[name] == 1 else f"{name} ({label})"
        for label, name in zip(labels.tolist(), by_label.values(), strict=True)
    }


def require(scorer: Scorer, classes: Classes, **given: object) -> None:
    """Refuse those of these arguments that are None, but that a classifier uses."""
    for fitter in scorer.fitters:
        needed: list[str] = [fitter.source or "logits"]
        if fitter.classifier.follows_drift and classes.tasks > 1:
            needed += ["available", "before"]
        for name in needed:
            if name == "logits" and given.get("predictions") is not None:
                continue
            if name in given and given[name] is None:
                wanted = "logits= or predictions=" if name == "logits" else f"{name}="
                raise DataError(
                    f"the classifier {fitter.config.label} needs {wanted}; give it, or leave "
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
        if widths.get(layer, width) < width:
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
    logits, predictions = {}, None
    if given["logits"] is not None and given["predictions"] is not None:
        raise DataError("logits and predictions are both given; give one.")
    if scorer.reads_logits and given["logits"] is None:
        predictions = torch.from_numpy(
            classes.predictions(given["predictions"], len(tested.labels))
        )
    elif scorer.reads_logits:
        logits["live"] = classes.logits(given["logits"], tested.labels)
        if at.task_end:
            classes = replace(classes, last_columns=np.shape(given["logits"])[1])
    classes = classes.counting(available or seen)
    observation = Observation(at, classes.layout(), tested, logits, available, seen, drift)
    return replace(observation, predictions=predictions), classes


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
                f"available has no images of the classes {classes.listed(absent)}, which the "
                f"classifier {fitter.config.label} needs; add exemplars of them, or set its "
                "fit_on to stored or seen."
            )


def whole_number(name: str, value: Any, least: int = 0) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = -1
    if isinstance(value, bool) or not least <= number <= _LARGEST:
        raise DataError(f"{name} is {value!r}; give a whole number from {least} to {_LARGEST:,}.")
    return number


def stated_labels(name: str, given: Any) -> NDArray[Any]:
    """Return a flat array of text if every label is text, and otherwise of whole numbers."""
    items = given.tolist() if hasattr(given, "tolist") and not isinstance(given, Tensor) else given
    if isinstance(items, list | tuple) and items and all(isinstance(item, str) for item in items):
        return np.array(items, str)
    return labels_of(name, given)


def scores_of(name: str, given: Any, tasks: int) -> list[float]:
    """Check a number for each task so far."""
    try:
        values = None if isinstance(given, Mapping | Set | str) else [float(x) for x in given]
    except (TypeError, ValueError, RuntimeError):
        values = None
    if values is None:
        raise DataError(
            f"{name} must be a list with a number for each task so far, in their order."
        )
    if len(values) != tasks:
        raise DataError(
            f"{name} has {len(values)} numbers, but this is task {tasks}; give one for each task "
            "so far, this one included."
        )
    return values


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
