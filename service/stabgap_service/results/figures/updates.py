"""The step series, and figures of what old tasks go through when a new one starts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sqlalchemy import ColumnElement, Table, func, select

from stabgap_service.results.classifiers import scored
from stabgap_service.results.figures.chart import (
    Chart,
    Spec,
    banded,
    by_classifier,
    channel,
    classifier_pens,
    counting_axis,
    distinct,
    has_too_many_classifiers,
    uprights,
    variant_pens,
)
from stabgap_service.results.figures.subject import (
    ANY,
    MOST_POINTS,
    Bounds,
    Numbers,
    Point,
    Subject,
    band,
    extremes,
)
from stabgap_service.results.labels import counted
from stabgap_service.results.variants import Cohort
from stabgap_service.tables import metrics, task_metrics

_LEAD = 5
"""Evaluations shown before a switch."""
_MOST_LINEAR = 50
"""Updates. On a longer linear axis the drop would be one upright stroke."""


@dataclass(frozen=True)
class Stretch:
    """One run's values during one task, as arrays, since there may be tens of thousands."""

    updates: Numbers
    """Counted from the task's start, since seeds' tasks can differ in length."""
    values: Numbers
    ended: bool

    def at(self, updates: Numbers) -> Numbers:
        """A task that has ended keeps its last value; one under way has none beyond it."""
        right = None if self.ended else np.nan
        return np.interp(updates, self.updates, self.values, right=right)

    def after(self, before: Self) -> "Stretch":
        """Add the end of the task before as update 0."""
        return Stretch(np.r_[0, self.updates], np.r_[before.values[-1], self.values], self.ended)

    def until(self, update: float) -> "Stretch":
        kept = self.updates <= update
        return Stretch(self.updates[kept], self.values[kept], self.ended and bool(kept.all()))


Stretches = dict[str, dict[int, dict[int, Stretch]]]
"""By classifier, then task, then run."""


def read_stretches(
    subject: Subject,
    cohort: Cohort,
    table: Table,
    value: ColumnElement[Any],
    *where: ColumnElement[bool],
) -> Stretches:
    """Read the mean of `value` at each evaluation. Classifiers have their shown names."""
    row, keys = table.c, (table.c.run_id, table.c.classifier, table.c.task)
    ended = select(metrics.c.run_id, metrics.c.task, metrics.c.step).where(
        metrics.c.run_id.in_(cohort.ids), metrics.c.cadence == "epoch", metrics.c.task_end
    )
    ends = {(run, task): step for run, task, step in subject.conn.execute(ended)}
    moment = (*keys, row.epoch, row.step)
    query = select(*keys, row.step, func.avg(value)).group_by(*moment).order_by(*moment)
    query = query.where(row.run_id.in_(cohort.ids), row.cadence == "step", value.is_not(None))
    query = query.where(*where, *subject.only_chosen(row.classifier))
    pairs: dict[tuple[int, str, int], list[tuple[int, float]]] = defaultdict(list)
    for run, label, task, step, mean in subject.conn.execute(query).all():
        pairs[run, label, task].append((step, mean))
    found: Stretches = {
        subject.name(entry.label): {}
        for entry in scored(cohort.setup.classifiers, (label for _, label, _ in pairs))
    }
    for run, label, task in sorted(pairs, key=lambda key: key[2]):
        steps, values = np.array(pairs[run, label, task], dtype=float).T
        stretch = Stretch(steps - ends.get((run, task - 1), 0), values, (run, task) in ends)
        found[subject.name(label)].setdefault(task, {})[run] = stretch
    return found


def from_switch(cohort: Cohort, stretch: Stretch, before: Stretch) -> Stretch:
    """Return the values from update 0, for as long as the series has no hole."""
    whole = stretch.after(before)
    return whole if cohort.setup.every_steps else whole.until(cohort.setup.first_steps)


def mean_of(stretches: Sequence[Stretch]) -> Stretch:
    updates, values = _aligned(stretches)
    return Stretch(updates, np.nanmean(values, axis=0), all(stretch.ended for stretch in stretches))


def averaged(
    seeds: Sequence[Stretch], most: int, bounds: Bounds, *, log: bool = False
) -> list[Point]:
    """Return the mean and its band at each `update`, thinned. `log` suits a logarithmic axis."""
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
    """Return every update at which any was evaluated, and a row of values for each."""
    updates = np.unique(np.concatenate([stretch.updates for stretch in stretches]))
    return updates, np.array([stretch.at(updates) for stretch in stretches])


def steps(subject: Subject) -> Chart:
    """Draw an old task's accuracy during each later task. Update 0 is the switch."""
    shown = subject.task or 1
    rows = [point for cohort in subject.cohorts for point in _later(subject, cohort, shown)]
    pens = classifier_pens(subject, rows)
    columns = len(distinct(rows, "task")) if len(subject.cohorts) > 1 else None
    rows.sort(key=lambda row: (subject.variants.index(row["variant"]), row["task"]))
    if has_too_many_classifiers(rows):
        rows.sort(key=lambda row: row["task"])
        for row in rows:
            row["panel"] = f"{row['classifier']}, task {row['task']}"
        pens, columns = variant_pens(subject, rows), None
    x = _update_axis("Updates into the task", rows)
    layers = banded(x, "Accuracy (%)", pens, ("classifier", "task", "update"), dots=False)
    title = f"{'Task-aware accuracy' if subject.task_aware else 'Accuracy'} on task {shown}"
    return Chart(f"{title}, update by update", rows, layers, "panel", columns, cadence="step")


def boundary(subject: Subject) -> Chart:
    """Draw all switches aligned. Each run's are averaged first, so the band is over seeds."""
    rows = [point for cohort in subject.cohorts for point in _around(subject, cohort)]
    pens, panel = by_classifier(subject, rows)
    x = _update_axis("Updates since the switch", rows)
    told = ("variant",) * (len(subject.cohorts) > 1) + ("classifier", "update")
    x["scale"]["domain"] = [pick(distinct(rows, "update"), default=0) for pick in (min, max)]
    layers = [uprights(x, "[0]"), *banded(x, "Change (points)", pens, told, dots=False)]
    when = f"the switch to task {subject.task}" if subject.task else "a task switch"
    title = f"Old tasks' {'task-aware ' * subject.task_aware}accuracy around {when}"
    most = max(distinct(rows, "switches"), default=1)
    notes = [f"mean of {counted(most, 'switch', 'switches')}"] if most > 1 else []
    return Chart(title, rows, layers, panel, notes=notes, cadence="step")


def _later(subject: Subject, cohort: Cohort, shown: int) -> Iterator[Point]:
    value, of_task = 100 * subject.accuracy(task_metrics), task_metrics.c.eval_task == shown
    for classifier, tasks in read_stretches(subject, cohort, task_metrics, value, of_task).items():
        for task, runs in tasks.items():
            before = tasks.get(task - 1, {})
            seeds = [from_switch(cohort, runs[run], before[run]) for run in runs if run in before]
            if any(len(seed.updates) > 1 for seed in seeds):
                where: Point = {"variant": cohort.label, "classifier": classifier, "task": task}
                where["panel"] = subject.panel(cohort, f"during task {task}")
                yield from (where | p for p in averaged(seeds, MOST_POINTS, (0, 100), log=True))


def _around(subject: Subject, cohort: Cohort) -> Iterator[Point]:
    row = task_metrics.c
    where = [row.eval_task < row.task, *([row.task == subject.task] if subject.task else [])]
    old = read_stretches(
        subject, cohort, task_metrics, 100 * subject.accuracy(task_metrics), *where
    )
    # Until the switch, the tasks that it makes old are all the tasks.
    seen = read_stretches(subject, cohort, metrics, 100 * subject.accuracy(metrics))
    for classifier, tasks in old.items():
        by_run: dict[int, list[Stretch]] = defaultdict(list)
        for task, runs in tasks.items():
            for run, before in seen.get(classifier, {}).get(task - 1, {}).items():
                if run in runs and (switch := _switch(cohort, runs[run], before)):
                    by_run[run].append(switch)
        if by_run:
            whose: Point = {"variant": cohort.label, "classifier": classifier}
            whose["switches"] = max(map(len, by_run.values()))
            seeds = [mean_of(switches) for switches in by_run.values()]
            yield from (whose | point for point in averaged(seeds, MOST_POINTS, ANY, log=True))


def _switch(cohort: Cohort, during: Stretch, before: Stretch) -> Stretch | None:
    """Return the change from the switch, or None if no update after it was evaluated."""
    after = from_switch(cohort, during, before)
    if len(after.updates) < 2:
        return None
    lead = slice(-_LEAD - 1, -1) if cohort.setup.every_steps else slice(0)
    updates = np.r_[before.updates[lead] - before.updates[-1], after.updates]
    values = np.r_[before.values[lead], after.values] - before.values[-1]
    return Stretch(updates, values, after.ended)


def _update_axis(title: str, rows: list[Point]) -> Spec:
    updates = distinct(rows, "update")
    if max(updates, default=0) <= _MOST_LINEAR:
        return counting_axis("update", title, rows)
    # Linear up to the first evaluation, before which there is nothing to spread out.
    spacing = min(update for update in updates if update > 0)
    powers = [10**n for n in range(len(str(max(updates)))) if 10**n >= spacing]
    ticks = [-tick for tick in reversed(powers) if -tick >= min(updates)] + [0, *powers]
    scale = {"type": "symlog", "constant": spacing, "nice": False}
    axis = {"values": ticks, "labelExpr": "datum.value", "grid": False, "labelOverlap": "greedy"}
    return channel("update", "quantitative", f"{title} (log scale)", scale=scale, axis=axis)
