"""How far a run has come, where its time goes, and how long the rest should take."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal, Self

import numpy as np
import torch

from stabgap.data.inputs import Indices
from stabgap.data.source import first_of_each_class
from stabgap.data.task_stream import TaskStream
from stabgap.evaluation.classifiers.base import Classifier
from stabgap.evaluation.entries import classifier_entries
from stabgap.evaluation.explainer import passes_to_explain
from stabgap.evaluation.step_schedule import examples_per_class_of, has_step_series, is_step_due
from stabgap.methods.base import Method
from stabgap.methods.memory import quota, reservoir_size
from stabgap.runs.events import Event, ProgressData, log, typed
from stabgap.spec.schema import RunSpec

_REPORT_SECONDS = 2.0
_TRAINING_COST = 3
"""An update costs about three forward passes."""
_NOTABLE_WAIT_SHARE, _NOTABLE_WAIT_SECONDS = 0.3, 10


def task_costs(spec: RunSpec, data: TaskStream, method: Method, tasks: int) -> list[int]:
    """Estimate each task's work, in forward passes of one example."""
    training, evaluation, memory = spec.training, spec.evaluation, spec.memory
    entries, has_steps = classifier_entries(evaluation.classifiers), has_step_series(evaluation)
    whole = _ExampleCounts.of(data, {"train": None, "test": None})
    of_steps = _ExampleCounts.of(data, examples_per_class_of(evaluation, data))
    costs = []
    for task in range(1, tasks + 1):
        earlier = np.bincount(data.train.labels[data.train_through(task - 1)])
        fresh = len(data.train_of(task))
        held = int(earlier.clip(0, quota(memory, max(len(earlier), 1))).sum())
        if memory.streams and method.fills_memory:
            held = min(reservoir_size(memory, sum(data.layout.sizes)), whole.seen[task])
        epochs = (task == 1 and training.first_task_epochs) or training.epochs
        drawn = method.images_drawn(training, fresh, held) * training.updates_per_batch
        evaluations = -(-epochs // evaluation.every_epochs) if task >= evaluation.from_task else 1
        steps = _step_evaluations(spec, task, fresh if memory.streams else fresh + held, epochs)

        cost = _TRAINING_COST * epochs * drawn
        cost += evaluations * whole.embedded(entries, task, held)
        cost += steps * of_steps.embedded(entries, task, held)
        if evaluation.explain and task > 1:
            # Only the default schedule has a point at every evaluated epoch.
            at_epochs = evaluations if evaluation.first_steps == "auto" or not has_steps else 1
            counts = of_steps if has_steps else whole
            old = counts.tested[task - 1], counts.seen[task - 1]
            cost += (steps + at_epochs) * passes_to_explain(method.net, *old, counts.fresh[task])
        costs.append(cost)
    return costs


@dataclass(frozen=True)
class _ExampleCounts:
    """How many examples a series of evaluations reads. Each list's index is the task."""

    fresh: list[int]
    """The task's own training examples."""
    seen: list[int]
    tested: list[int]

    @classmethod
    def of(cls, data: TaskStream, per_class: Mapping[str, int | None]) -> Self:
        def by_task(labels: Indices, tasks: Indices, most: int | None) -> Indices:
            groups = labels * (data.layout.tasks + 1) + tasks
            kept = tasks[first_of_each_class(groups, most)]
            return np.bincount(kept[kept > 0], minlength=data.layout.tasks + 1)

        fresh = by_task(data.train.labels, data.train_tasks, per_class["train"])
        tested = by_task(data.test.labels, data.test_tasks, per_class["test"])
        return cls(fresh.tolist(), fresh.cumsum().tolist(), tested.cumsum().tolist())

    def embedded(self, entries: Sequence[Classifier.Config], task: int, held: int) -> int:
        """Count the examples that one evaluation embeds, with so many exemplars in the memory."""
        seen = self.seen[task]
        fitted_on = {None: 0, "seen": seen}
        fitted_on |= dict.fromkeys(
            ("available", "memory", "stored"), min(self.fresh[task] + held, seen)
        )
        return sum(
            self.tested[task]
            + max(fitted_on[entry.fit_on] for entry in entries if entry.weights == weights)
            for weights in {entry.weights for entry in entries}
        )


def _step_evaluations(spec: RunSpec, task: int, examples: int, epochs: int) -> int:
    """Count a task's step evaluations, if each of its epochs passes over so many examples."""
    training, evaluation = spec.training, spec.evaluation
    per_epoch = -(-examples // training.batch_size) * training.updates_per_batch
    first_scored = per_epoch * evaluation.every_epochs
    # The last update is left to the evaluation at the task's end.
    return sum(
        is_step_due(evaluation, task, n, online=training.online, epoch_scored=n > first_scored)
        for n in range(1, per_epoch * epochs)
    )


@dataclass(frozen=True)
class Place:
    """Where the trainer stands."""

    task: int = 1
    ended: bool = False
    epochs_run: int = 0
    """Within the task, uncounted phases included."""
    epoch: int = 0
    step: int = 0
    steps_in_task: int = 0


class Progress:
    """Counts tasks, epochs and steps, times the work, and reports on both."""

    def __init__(self, costs: list[int], data: TaskStream) -> None:
        self.place = Place()
        self.seconds = {"train": 0.0, "eval": 0.0, "data": 0.0}
        """Spent on the task at hand. The wait for data is part of the other two."""
        self._data = data
        self._booked = time.perf_counter(), self._waited()
        self._work: list[str] = []
        self._costs = costs
        self._reported = 0.0
        self._first: tuple[float, float] | None = None
        """The time and fraction of this attempt's first report."""

    def begin_task(self, number: int) -> None:
        self.place = Place(task=number, step=self.place.step)
        self.seconds = dict.fromkeys(self.seconds, 0.0)

    def begin_epoch(self, *, counted: bool) -> None:
        at = self.place
        self.place = replace(at, epochs_run=at.epochs_run + 1, epoch=at.epoch + counted)

    def count_step(self) -> None:
        at = self.place
        self.place = replace(at, step=at.step + 1, steps_in_task=at.steps_in_task + 1)

    def end_task(self) -> None:
        self.place = replace(self.place, ended=True)

    @contextmanager
    def timing(self, work: Literal["train", "eval"]) -> Iterator[None]:
        """Count the block's time as this work, apart from what a block inside it counts."""
        self._book()
        self._work.append(work)
        yield
        self._book()
        self._work.pop()

    def _waited(self) -> float:
        return self._data.train.waited_seconds + self._data.test.waited_seconds

    def _book(self) -> None:
        (then, before), self._booked = self._booked, (time.perf_counter(), self._waited())
        if self._work:
            self.seconds[self._work[-1]] += self._booked[0] - then
            self.seconds["data"] += self._booked[1] - before

    @property
    def due(self) -> bool:
        return time.monotonic() - self._reported > _REPORT_SECONDS

    def report(self, phase: str, done: float, epochs: int) -> Event:
        """Return a progress event. `done` is how many of the task's `epochs` are behind it."""
        place, costs = self.place, self._costs
        now = self._reported = time.monotonic()
        of_task = costs[place.task - 1] * done / max(epochs, 1)
        fraction = (sum(costs[: place.task - 1]) + of_task) / sum(costs)
        since, then = self._first = self._first or (now, fraction)
        left = (now - since) * (1 - fraction) / (fraction - then) if fraction > then else None
        data = ProgressData(
            task=place.task,
            tasks=len(costs),
            phase=phase,
            epoch=place.epoch,
            epochs=epochs,
            step=place.step,
            fraction=fraction,
            seconds_left=left,
        )
        return typed("progress", data)

    def advice_on_waiting(self) -> Iterator[Event]:
        """Say how to go faster, if the task spent much of its time waiting for its data."""
        waited, whole = self.seconds["data"], self.seconds["train"] + self.seconds["eval"]
        if waited < max(_NOTABLE_WAIT_SECONDS, _NOTABLE_WAIT_SHARE * whole):
            return
        ways = [f"raise resources.cpus from {torch.get_num_threads()}"]
        ways += self._data.train.ways_to_load_faster()
        yield log(
            f"Task {self.place.task} spent {waited / whole:.0%} of its time ({waited:,.0f} s) "
            f"waiting for images. To go faster, {', or '.join(ways)}.",
            "warning",
        )

    def state_dict(self) -> dict[str, Any]:
        self._book()
        return asdict(self.place) | {"seconds": dict(self.seconds)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.place = Place(**{field.name: state[field.name] for field in fields(Place)})
        self.seconds |= state["seconds"]
