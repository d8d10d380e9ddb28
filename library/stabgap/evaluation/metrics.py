"""The metric columns, from per-task accuracies. docs/metrics.md defines each."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import fsum
from statistics import fmean
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from stabgap.runs.events import Cadence, MetricValues, SwitchRow
from stabgap.runs.switches import switch_row

Array = NDArray[Any]
Columns = dict[str, Array]
"""Each has a row for each evaluation. NaN stands for NULL."""

COLUMNS = tuple(MetricValues.__annotations__)
"""The measures in a row of `metrics`. One that `Series.extend` does not fill is NULL."""


@dataclass(frozen=True)
class Counts:
    """One classifier's outcomes: a row for each evaluation, and a column for each task."""

    correct: Array
    correct_task_aware: Array
    given_latest: Array | None
    """Images that were given a class of the current task; None where that has no meaning."""
    images: Array
    """Of each task."""


@dataclass
class Series:
    """What one classifier at one cadence must remember.

    Every field is plain JSON, and is replaced and never changed in place. So a shallow copy keeps
    a state, where a deep one would take longer than an evaluation of many tasks.
    """

    from_task: int = 1
    windows: list[int] = field(default_factory=lambda: [10, 100])

    # One value for each ended task.
    baseline: list[float] = field(default_factory=list)
    best: list[float] = field(default_factory=list)
    lowest: list[float] = field(default_factory=list)
    lowest_in_task: list[float] = field(default_factory=list)
    learned: list[float] = field(default_factory=list)
    """Each task's accuracy at its own end."""

    # One value for each task begun.
    recent: list[list[float]] = field(default_factory=list)
    """The accuracies that the widest window can still reach."""
    swings: dict[str, list[float]] = field(default_factory=dict)
    """The largest falls and rises, by column."""

    # One value for each task from the second, where a task can be scored before its training.
    untrained: list[float] = field(default_factory=list)
    early: list[float] = field(default_factory=list)
    """Its accuracy at the end of the task before."""

    step: int = 0
    evaluations: int = 0
    area: float = 0.0
    """The sum of the pooled accuracies, each times the updates before it, if there was any."""
    whole: bool = True
    """False if the history that `aaa` and the windowed columns need has been lost."""
    switch_step: int | None = None
    """The last task's last update. None in the first task, or if this switch's history is lost."""
    switch: SwitchRow | None = None
    """What the current task's evaluations so far say of its switch."""

    @property
    def before(self) -> float:
        """Old accuracy at the end of the last task."""
        return fsum(self.baseline) / len(self.baseline)

    @property
    def in_task(self) -> bool:
        """Whether the current task has been evaluated yet."""
        return len(self.recent) > len(self.baseline)

    def follow_switch(
        self, key: tuple[str, Cadence], counts: Counts, steps: Sequence[int], *, task_end: bool
    ) -> SwitchRow | None:
        """Take in evaluations before `extend` does. At a task's end, return the switch's row.

        `key` is the classifier and the cadence, and the rest is as in `extend`.
        """
        if self.switch_step is not None:
            ended = len(self.baseline)
            updates = [step - self.switch_step for step in steps]
            curve = zip(updates, mean_accuracy(counts, ended).tolist(), strict=True)
            self.switch = switch_row(*key, ended + 1, self.before, curve, self.switch)
        if not task_end:
            return None
        row, self.switch, self.switch_step = self.switch, None, steps[-1]
        return row

    def add_later_tasks(self, accuracies: list[float], *, trained: bool) -> None:
        """Take in accuracies on tasks still to come: before any training, or at a task's end."""
        if trained:
            self.early = self.early + accuracies
        else:
            self.untrained = self.untrained + accuracies

    def extend(
        self, counts: Counts, steps: Sequence[int], *, task_end: bool, hole: bool = False
    ) -> tuple[Columns, Columns]:
        """Take in a task's next evaluations; return the columns of `metrics` and `task_metrics`.

        No value depends on how a series is cut into calls. `task_end` is said of the last
        evaluation, and `hole` says that some were skipped before the first.
        """
        acc, aware = counts.correct / counts.images, counts.correct_task_aware / counts.images
        task, old = acc.shape[1], acc[:, :-1]
        watched = self.from_task <= task
        lowest, lately = (
            np.minimum(np.minimum.accumulate(old), so_far)
            for so_far in (self.lowest, self.lowest_in_task)
        )
        self.lowest, self.lowest_in_task = lowest[-1].tolist(), lately[-1].tolist()

        found: Columns = dict.fromkeys(COLUMNS, np.full(len(acc), np.nan))
        found["acc"], found["acc_task_aware"] = _means(acc), _means(aware)
        found["acc_pooled"] = counts.correct.sum(1) / counts.images.sum()
        gaps = np.full_like(acc, np.nan)
        if task > 1:
            found |= self._against_earlier_ends(old)
            if counts.given_latest is not None:
                found["ltb"] = _means((counts.given_latest / counts.images)[:, :-1])
        # Task 1's window opens with task 2, so any later start leaves a hole in it.
        if task > 1 and self.from_task <= 2:
            found["min_acc"], found["wc_acc"] = _worst_case(lowest, acc)
        if task > 1 and watched:
            found["min_acc_in_task"], found["wc_acc_in_task"] = _worst_case(lately, acc)
            drops, alive = self.baseline - lately, np.flatnonzero(self.baseline)
            gaps[:, alive] = drops[:, alive] / np.array(self.baseline)[alive]
            found["sg_points"], found["sg_tasks"] = _means(drops), np.full(len(acc), len(alive))
            if len(alive):
                found["sg"] = _means(gaps[:, alive])
        anytime = self._average(found["acc_pooled"], np.array(steps))
        swings = self._slide(acc, hole=hole or not watched)
        if self.whole:
            found |= {"aaa": anytime} | (swings if watched else {})

        if task_end:
            self.baseline = acc[-1].tolist()
            self.best = np.maximum([*self.best, 0.0], acc[-1]).tolist()
            self.lowest = [*self.lowest, 1.0]
            self.lowest_in_task = [1.0] * task
            self.learned = [*self.learned, self.baseline[-1]]
        return found, {"acc": acc, "acc_task_aware": aware, "sg": gaps}

    def _against_earlier_ends(self, old: Array) -> Columns:
        found, ended = {"forgetting": _means(self.best - old)}, old.shape[1]
        if len(self.learned) == ended:
            found["bwt"] = _means(old - self.learned)
        if len(self.early) >= ended:
            transfers = np.subtract(self.early[:ended], self.untrained[:ended])
            found["fwt"] = np.full(len(old), fmean(transfers))
        return found

    def _average(self, pooled: Array, steps: Array) -> Array:
        """Average so far, weighing by the updates since the last evaluation, once there are any."""
        idle = np.count_nonzero(steps == 0)
        before = _running_sum(self.area, pooled[:idle])
        weighted = (pooled * np.diff(steps, prepend=self.step))[idle:]
        areas = np.concatenate([before, _running_sum(self.area if self.step else 0.0, weighted)])
        weights = np.where(steps, steps, self.evaluations + 1 + np.arange(len(steps)))
        self.area, self.step = float(areas[-1]), int(steps[-1])
        self.evaluations += len(steps)
        means: Array = areas / weights
        return means

    def _slide(self, acc: Array, *, hole: bool) -> Columns:
        """Compute windowed forgetting and plasticity."""
        reach, tasks = max(self.windows), acc.shape[1]
        earlier = [] if hole else self.recent
        # A short history is filled with its first value, which changes no window's extremes.
        earlier = earlier + [[first] for first in acc[0, len(earlier) :].tolist()]
        curves = np.hstack([[past[:1] * (reach - len(past)) + past for past in earlier], acc.T])
        self.recent = curves[:, -reach:].tolist()
        found, swings = {}, {}
        for width in self.windows:
            windows = sliding_window_view(curves, width, axis=1)[:, -len(acc) :]
            falls, rises = windows.max(2).T - acc, acc - windows.min(2).T
            for column, now in ((f"wf{width}", falls), (f"wp{width}", rises)):
                so_far = self.swings.get(column, [])
                so_far = so_far + [0.0] * (tasks - len(so_far))
                largest = np.maximum(np.maximum.accumulate(now), so_far)
                swings[column], found[column] = largest[-1].tolist(), _means(largest)
        self.swings = swings
        return found


def mean_accuracy(counts: Counts, tasks: int) -> Array:
    """Return, for each evaluation, the mean of the accuracies on the first so many tasks."""
    return _means(counts.correct[:, :tasks] / counts.images[:tasks])


def _means(values: Array) -> Array:
    """Average each row. The sums are exact, so they cannot depend on the array's shape."""
    means: Array = np.fromiter(map(fsum, values.tolist()), float) / values.shape[1]
    return means


def _running_sum(start: float, values: Array) -> Array:
    return np.cumsum(np.concatenate([[start], values]))[1:]


def _worst_case(minima: Array, acc: Array) -> tuple[Array, Array]:
    return _means(minima), _means(np.hstack([minima, acc[:, -1:]]))
