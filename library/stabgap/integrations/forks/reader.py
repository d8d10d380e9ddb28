"""From the messages of one measured run to its events, through a `Monitor`."""

import math
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stabgap.errors import StabgapError
from stabgap.evaluation.entries import as_stored
from stabgap.evaluation.monitor import Monitor
from stabgap.evaluation.monitor_folder import started_data
from stabgap.evaluation.step_schedule import examples_per_class, is_step_due
from stabgap.integrations.forks.plan import check_evaluation
from stabgap.runs.events import ClassRow, Event, LossRow, MetricsRow, ProgressData, log, typed
from stabgap.runs.schema import MAX_TASK
from stabgap.spec.schema import Evaluation, NameOrOptions

Message = Mapping[str, Any]

_PARTS = {"available": ("memory", "task"), "seen": ("earlier", "task")}
"""The roles of the examples that a classifier is fitted on, by its source."""
_MID_TASK_COLUMNS = {
    *("min_acc", "wc_acc", "min_acc_in_task", "wc_acc_in_task", "sg", "sg_tasks", "sg_points"),
    *("aaa", "wf10", "wf100", "wp10", "wp100"),
}
_STRETCH = 1000
"""Updates in one answer about the schedule."""
_USUAL_CLASSES = 100
"""Stands for the number of classes, where an adapter does not give it."""
_ROUNDING = 0.005001
"""PyCIL rounds a percentage to two decimals."""
_DATA_NAMES = {
    "cifar10": ("cifar10_aa", "seq-cifar10", "seq-cifar10-224"),
    "cifar100": ("cifar224", "cifar100_aa", "seq-cifar100", "seq-cifar100-224"),
    "cub200": ("cub", "seq-cub200"),
    "imagenet": ("imagenet1000", "seq-imagenet1k"),
    "imagenet_a": ("imageneta",),
    "imagenet_r": ("imagenetr", "seq-imagenet-r"),
    "mnist": ("seq-mnist",),
    "tiny_imagenet": ("tinyimagenet200", "seq-tinyimg"),
}
"""stabgap's names of data sets, with those that the code bases give them."""
_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
"""Mammoth's names of MNIST's classes, which stabgap calls 0 to 9."""
_MISSING = {
    "head": "The head is not scored in mid-task, where the method has no usable predictor",
    "mid-task": "There are rows at task ends only",
    "features": "Only the head is scored, since the features cannot be read",
    "memory": "Classifiers that are fitted on the memory are left out",
    "earlier": "Classifiers that are fitted on all images so far are left out",
    "refused": "Only the head is scored, since the other classifiers cannot use the features",
}


@dataclass(frozen=True, eq=False)
class MeasuredRun:
    """A run that a command has begun."""

    seed: int | None
    variant: str
    """The method's name in its code base."""
    spec: dict[str, Any]
    """As much of a spec as is known. The code base's own settings are under `method`."""


class RunReader:
    """Reads one run's messages. Whatever goes wrong ends the run with a `failed` event."""

    def __init__(self, command: Sequence[str], evaluation: Evaluation) -> None:
        self._command, self._evaluation = list(command), evaluation
        self.run: MeasuredRun | None = None
        self.is_open = False
        """Whether the run has begun and not ended."""
        self._events: list[Event] = []
        self._names: list[str] = []
        """Of the classes so far, by label."""
        self._task = self._tasks_ended = 0
        self._said: set[str] = set()
        self._unwatched: set[str] = set()
        """The classifiers that an evaluation in mid-task has left out, after a switch."""
        self._monitor: Monitor | None = None

    def read(self, message: Message) -> list[Event]:
        """Return the events that a message gives."""
        try:
            if self.run is None:
                self._begin(message)
            self._say_missing(message["missing"])
            match message["kind"]:
                case "task":
                    self._begin_task(message)
                case "epoch":
                    self._end_epoch(message)
                case "evaluation":
                    self._evaluate(message)
                case "fault":
                    self._fail(f"measuring stopped: {message['reason']}", message["traceback"])
                case "end" if message["in_task"]:
                    self._fail("the run ended in the middle of a task")
                case "end":
                    self._end(typed("finished", {}))
        except Exception as error:
            reason = str(error) if isinstance(error, StabgapError) else repr(error)
            self._fail(f"measuring stopped: {reason}", traceback.format_exc())
        events, self._events = self._events, []
        return events

    def schedule(self, first: int, epoch_scored: bool) -> dict[str, Any]:
        """Return the task's next updates, from `first`, after which the step series is scored."""
        due = [
            updates
            for updates in range(first, first + _STRETCH)
            if is_step_due(self._evaluation, self._task, updates, epoch_scored=epoch_scored)
        ]
        return {"due": due, "until": first + _STRETCH - 1, **self._sizes}

    def cut_short(self, failure: str | None, interrupted: bool) -> list[Event]:
        """Return the last events of a run whose process went without ending it.

        Args:
            failure: How the command ended, if it did not succeed.
            interrupted: Whether the user or a scheduler stopped it. The run has then not failed.
        """
        if interrupted:
            self._end(None)
        elif failure is None and self._tasks is None and self._tasks_ended == self._task:
            self._end(typed("finished", {}))
        else:
            ended = f"{self._tasks_ended} of {self._tasks or 'its'} tasks"
            self._fail(f"{failure or 'the command ended'} after {ended}")
        return self._events

    def _begin(self, message: Message) -> None:
        described, missing = message["run"], message["missing"]
        spec = {"command": self._command, **_sections(described)}
        self.run = MeasuredRun(described["seed"], str(described["method"]), spec)
        self.is_open = True
        self._tasks: int | None = described["tasks"]
        self._is_domain = described["scenario"] == "domain"
        self._is_mnist = spec.get("data") == {"name": "mnist"}

        fitters = check_evaluation(self._evaluation).fitters
        started = started_data([("classifier", fitter.config.name) for fitter in fitters])
        started["versions"] |= described["versions"]
        started["device"], started["threads"] = described["device"], described["threads"]
        started["data_notes"] = [_note(what, why) for what, why in missing.items()] or None
        self._events.append(typed("started", started))

        if "features" in missing:
            fitters = [fitter for fitter in fitters if fitter.source is None]
        if not fitters:
            raise StabgapError("the features cannot be read, and `head` is not a listed classifier")
        self._sources = {fitter.config.label: fitter.source for fitter in fitters}
        spec["evaluation"] = self._make_monitor(described, [as_stored(f.config) for f in fitters])

    def _make_monitor(self, described: Message, classifiers: list[NameOrOptions]) -> dict[str, Any]:
        """Make the run's Monitor, and return the `evaluation` section that describes it."""
        evaluation, tasks = self._evaluation, self._tasks or 1
        groups = (described["classes"] or _USUAL_CLASSES) * (tasks if self._is_domain else 1)
        self._sizes = {
            "step_test_per_class": examples_per_class(evaluation, "test", groups, tasks),
            "step_train_per_class": examples_per_class(evaluation, "train", groups, tasks),
        }
        steps = evaluation.model_dump(include={"first_steps", "every_steps", "from_task"})
        self._monitor = Monitor(
            None,
            seed=described["seed"] or 0,
            classifiers=classifiers,
            metrics=evaluation.metrics,
            scenario=described["scenario"],
            step_series=steps | self._sizes,
            on_event=self._add_scored,
        )
        section = evaluation.model_dump(mode="json")
        section["classifiers"] = classifiers
        section["metrics"] = self._monitor.spec["evaluation"]["metrics"]
        if not described["classes"]:  # `auto` would claim as many examples as in stabgap's own loop
            section |= self._sizes
        if evaluation.from_task >= MAX_TASK:  # reports then read from the rows when it was scored
            del section["every_epochs"]
        return section

    def _say_missing(self, missing: Mapping[str, str]) -> None:
        for what in missing.keys() - self._said:
            self._said.add(what)
            self._events.append(log(_note(what, missing[what]), "warning"))

    def _begin_task(self, message: Message) -> None:
        assert self._monitor
        self._task += 1
        names, first = message["names"], 0 if self._is_domain else len(self._names)
        self._monitor.begin_task(range(first, first + len(names)))
        rows = []
        for place, name in enumerate(names):
            if first + place < len(self._names):
                continue
            if self._is_mnist and name in _DIGITS:
                name = str(_DIGITS.index(name))
            if name in self._names:  # ImageNet has two classes called crane
                name = f"{name} ({first + place})"
            self._names.append(name)
            row = ClassRow(task=self._task, name=name)
            if not self._is_domain:
                row["test_images"] = message["test_images"][place]
                row["train_images"] = message["train_images"] and message["train_images"][place]
            rows.append(row)
        self._events.append(Event("classes", {"classes": rows}))
        self._add_progress()

    def _end_epoch(self, message: Message) -> None:
        if (loss := message["loss"]) is not None:
            value = loss if math.isfinite(loss) else None
            row = LossRow(task=self._task, epoch=message["epoch"], term="total", value=value)
            self._events.append(typed("losses", {"losses": [row]}))
        self._add_progress(message["step"])

    def _add_progress(self, step: int | None = None) -> None:
        tasks = self._tasks or self._task
        progress = ProgressData(
            task=self._task, tasks=tasks, phase="train", fraction=self._tasks_ended / tasks
        )
        if step is not None:
            progress["step"] = step
        self._events.append(typed("progress", progress))

    def _evaluate(self, message: Message) -> None:
        assert self._monitor
        arrays = message["arrays"]
        given = {name: arrays[name] for name in ("logits", "predictions") if name in arrays}
        heads = [label for label, source in self._sources.items() if given and not source]
        for source, roles in _PARTS.items():
            if all(f"{role}/features" in arrays for role in ("test", *roles)):
                given[source] = self._sample(arrays, roles)
        fitted = [label for label, source in self._sources.items() if source in given]
        if "refused" in self._said:
            fitted = []
        if self._task > 1 and not message["task_end"]:
            self._unwatched |= self._sources.keys() - {*heads, *fitted}
        given["test"] = self._sample(arrays, ["test"])
        given |= {key: message[key] for key in ("step", "epoch", "cadence", "task_end")}
        if not (heads or fitted):
            if message["task_end"]:
                raise StabgapError("no listed classifier can be scored; add `head`")
            return
        before = len(self._events)
        try:
            rows = self._monitor.observe(**given, only=heads + fitted)
        except StabgapError as error:
            if not fitted:
                raise
            self._say_missing({"refused": str(error)})
            self._evaluate(message)  # with the head alone
            return
        if message["task_end"]:
            try:
                _require_printed(message["printed"], [r for r in rows if r["classifier"] in heads])
            except StabgapError:
                del self._events[before:]
                raise
            self._tasks_ended += 1

    def _sample(self, arrays: Mapping[str, Any], roles: Sequence[str]) -> tuple[Any, ...]:
        """Join the examples of some roles, as a Monitor takes them."""
        roles = [role for role in roles if len(arrays[f"{role}/labels"])]
        labels = np.concatenate([arrays[f"{role}/labels"] for role in roles])
        features = None
        if f"{roles[0]}/features" in arrays:
            features = np.concatenate([arrays[f"{role}/features"] for role in roles])
        if not self._is_domain:
            return features, labels
        firsts = [self._task if role == "task" else 1 for role in roles]
        tasks = [arrays[f"{role}/places"] + n for role, n in zip(roles, firsts, strict=True)]
        return features, labels, np.concatenate(tasks)

    def _add_scored(self, event: Event) -> None:
        for row in event.data.get("class_metrics", ()):  # the Monitor knows classes by their labels
            row["class_name"] = self._names[int(row["class_name"])]
        # From the tasks' ends alone, a gap would look smaller than those beside it.
        for table in ("metrics", "task_metrics"):
            for row in event.data.get(table, ()):
                if row["classifier"] in self._unwatched:
                    row |= dict.fromkeys(row.keys() & _MID_TASK_COLUMNS)
        self._events.append(event)

    def _fail(self, reason: str, trace: str = "") -> None:
        self._end(typed("failed", {"reason": f"{reason.rstrip('.')}.", "traceback": trace}))

    def _end(self, last: Event | None) -> None:
        if self._monitor:
            self._monitor.close()
        self.is_open = False
        if last:
            self._events.append(last)


def _sections(described: Message) -> dict[str, Any]:
    """Return what a spec can say of a run that an adapter has described."""
    name = f"{described['code_base']}/{described['method']}"
    sections = {
        "method": {"name": name, "settings": described["settings"]},
        "scenario": {"name": described["scenario"]},
    }
    if data := described["data"]:
        plain = str(data).lower().removesuffix("-rs")  # which is Mammoth's choice of a ResNet
        known = (ours for ours, theirs in _DATA_NAMES.items() if plain in theirs)
        sections["data"] = {"name": next(known, data)}
    return sections


def _note(what: str, reason: str) -> str:
    return f"{_MISSING[what]}: {reason.rstrip('.')}."


def _require_printed(printed: float | None, head_rows: Sequence[MetricsRow]) -> None:
    """Code bases print the accuracy over all images, or the mean of the tasks' accuracies."""
    for row in head_rows:
        figures = 100 * row["acc"], 100 * row["acc_pooled"]
        if printed is not None and all(abs(figure - printed) > _ROUNDING for figure in figures):
            raise StabgapError(
                f"the code base's accuracy after task {row['task']} is {printed:.2f}, but the "
                f"predictions that stabgap saw give {figures[1]:.2f}, so they are not the "
                "method's; write an adapter for this code base"
            )
