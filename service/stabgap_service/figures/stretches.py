"""The step series as arrays, since one run may hold tens of thousands of evaluations."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sqlalchemy import ColumnElement, Table, func, select

from stabgap_service.figures.data import Bounds, Numbers, Point, band, extremes
from stabgap_service.figures.subject import Group, Subject
from stabgap_service.results.classifiers import scored
from stabgap_service.tables import metrics


@dataclass(frozen=True)
class Stretch:
    """One run's values during one task."""

    updates: Numbers
    """Counted from the task's start, since seeds' tasks can differ in length."""
    values: Numbers
    ended: bool

    def at(self, updates: Numbers) -> Numbers:
        """A task that has ended keeps its last value; one under way has none beyond it."""
        right = None if self.ended else np.nan
        return np.interp(updates, self.updates, self.values, right=right)

    def after(self, before: Self) -> "Stretch":
        """With the end of the task before as update 0."""
        return Stretch(np.r_[0, self.updates], np.r_[before.values[-1], self.values], self.ended)

    def until(self, update: float) -> "Stretch":
        kept = self.updates <= update
        return Stretch(self.updates[kept], self.values[kept], self.ended and bool(kept.all()))


Stretches = dict[str, dict[int, dict[int, Stretch]]]
"""By classifier, then task, then run."""


def read_stretches(
    subject: Subject,
    group: Group,
    table: Table,
    value: ColumnElement[Any],
    *where: ColumnElement[bool],
) -> Stretches:
    """The mean of `value` at each evaluation. Classifiers are in order, under their shown names."""
    own, keys = table.c, (table.c.run_id, table.c.classifier, table.c.task)
    ended = select(metrics.c.run_id, metrics.c.task, metrics.c.step).where(
        metrics.c.run_id.in_(group.ids), metrics.c.cadence == "epoch", metrics.c.task_end
    )
    ends = {(run, task): step for run, task, step in subject.conn.execute(ended)}
    moment = (*keys, own.epoch, own.step)
    query = select(*keys, own.step, func.avg(value)).group_by(*moment).order_by(*moment)
    query = query.where(own.run_id.in_(group.ids), own.cadence == "step", value.is_not(None))
    query = query.where(*where, *subject.only_chosen(own.classifier))
    pairs: dict[tuple[int, str, int], list[tuple[int, float]]] = defaultdict(list)
    for run, label, task, step, mean in subject.conn.execute(query).all():
        pairs[run, label, task].append((step, mean))
    found: Stretches = {
        group.name(entry.label): {}
        for entry in scored(group.classifiers, (label for _, label, _ in pairs))
    }
    for run, label, task in sorted(pairs, key=lambda key: key[2]):
        steps, values = np.array(pairs[run, label, task], dtype=float).T
        stretch = Stretch(steps - ends.get((run, task - 1), 0), values, (run, task) in ends)
        found[group.name(label)].setdefault(task, {})[run] = stretch
    return found


def from_switch(group: Group, stretch: Stretch, before: Stretch) -> Stretch:
    """From update 0 for as long as the series has no hole."""
    whole = stretch.after(before)
    return whole if group.setup.every_steps else whole.until(group.setup.first_steps)


def mean_of(stretches: Sequence[Stretch]) -> Stretch:
    updates, values = _aligned(stretches)
    return Stretch(updates, np.nanmean(values, axis=0), all(own.ended for own in stretches))


def averaged(
    seeds: Sequence[Stretch], most: int, bounds: Bounds, *, log: bool = False
) -> list[Point]:
    """The mean and its band at each `update`, thinned. `log` suits a logarithmic axis."""
    updates, values = _aligned(seeds)
    counts, means = np.isfinite(values).sum(axis=0), np.nanmean(values, axis=0)
    stds = np.sqrt(np.nansum((values - means) ** 2, axis=0) / np.maximum(counts - 1, 1))
    x = np.sign(updates) * np.log1p(np.abs(updates)) if log else updates
    return [
        band(float(means[n]), float(stds[n]), bounds)
        | {"update": int(updates[n]), "seeds": int(counts[n])}
        for n in extremes(x, means, most)
    ]


def _aligned(stretches: Sequence[Stretch]) -> tuple[Numbers, Numbers]:
    """Every update at which any was evaluated, and a row of values for each."""
    updates = np.unique(np.concatenate([own.updates for own in stretches]))
    return updates, np.array([own.at(updates) for own in stretches])
