"""Figures that follow training through the tasks: after each, or spaced by update."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import ColumnElement, Table, func, select

from stabgap.errors import SpecError, suggest
from stabgap.runs.events import Cadence
from stabgap_service.results.classifiers import scored
from stabgap_service.results.figures.chart import (
    DOT,
    Chart,
    Spec,
    banded,
    by_classifier,
    channel,
    counting_axis,
    distinct,
    pens_by,
    tooltip_fields,
    uprights,
)
from stabgap_service.results.figures.subject import (
    ANY,
    Bounds,
    Point,
    Subject,
    band,
    near_zero_notes,
    over_seeds,
)
from stabgap_service.results.labels import counted
from stabgap_service.results.reading import scalar_names
from stabgap_service.results.variants import Cohort
from stabgap_service.tables import losses, metrics, run_classes, task_metrics
from stabgap_service.tables import scalars as scalar_rows

Floats = NDArray[np.float64]
MOST_POINTS = 600
"""In one curve."""
_MOST_DOTS = 12
_MOST_SCALARS = 12
_LOGGED = "logged by the method"
_BY_CLASSES = (None, "class", "task")
"""The scenarios in which a task is its new classes. A user's own loop names none."""
_LEAD = 5
"""Evaluations shown before a switch."""
_MOST_LINEAR = 50
"""Updates. On a longer linear axis the drop would be one upright stroke."""


@dataclass(frozen=True)
class Stretch:
    """One run's values during one task, as arrays, since there may be tens of thousands."""

    updates: Floats
    """Counted from the task's start, since seeds' tasks can differ in length."""
    values: Floats
    ended: bool

    def at(self, updates: Floats) -> Floats:
        """A task that has ended keeps its last value; one under way has none beyond it."""
        right = None if self.ended else np.nan
        return np.interp(updates, self.updates, self.values, right=right)


Stretches = dict[str, dict[int, dict[int, Stretch]]]
"""By classifier or other name, then task, then run."""


def read_series(
    subject: Subject,
    cohort: Cohort,
    table: Table,
    name: ColumnElement[Any],
    value: ColumnElement[Any],
    *where: ColumnElement[bool],
) -> Stretches:
    """Read the mean of `value` at each evaluation, for each value of the column `name`."""
    row, keys = table.c, (table.c.run_id, name, table.c.task)
    ended = select(metrics.c.run_id, metrics.c.task, metrics.c.step).where(
        metrics.c.run_id.in_(cohort.ids), metrics.c.cadence == "epoch", metrics.c.task_end
    )
    ends = {(run, task): step for run, task, step in subject.conn.execute(ended)}
    moment = (*keys, row.epoch, row.step)
    query = select(*keys, row.step, func.avg(value)).group_by(*moment).order_by(*moment)
    query = query.where(row.run_id.in_(cohort.ids), value.is_not(None), *where)
    pairs: dict[tuple[int, str, int], list[tuple[int, float]]] = defaultdict(list)
    for run, label, task, step, mean in subject.conn.execute(query).all():
        pairs[run, label, task].append((step, mean))
    found: Stretches = {}
    for run, label, task in sorted(pairs, key=lambda key: key[2]):
        steps, values = np.array(pairs[run, label, task], dtype=float).T
        stretch = Stretch(steps - ends.get((run, task - 1), 0), values, (run, task) in ends)
        found.setdefault(label, {}).setdefault(task, {})[run] = stretch
    return found


def read_stretches(
    subject: Subject,
    cohort: Cohort,
    table: Table,
    value: ColumnElement[Any],
    *where: ColumnElement[bool],
) -> Stretches:
    """Read the step series. Classifiers are in the spec's order, and have their shown names."""
    classifier = table.c.classifier
    where = (table.c.cadence == "step", *where, *subject.only_chosen(classifier))
    found = read_series(subject, cohort, table, classifier, value, *where)
    return {subject.name(e.label): found[e.label] for e in scored(cohort.setup.classifiers, found)}


def from_switch(cohort: Cohort, stretch: Stretch, before: Stretch) -> Stretch:
    """Return the values from the end of the task before, as update 0, up to any hole."""
    updates, values = np.r_[0, stretch.updates], np.r_[before.values[-1], stretch.values]
    setup = cohort.setup
    kept = updates <= (setup.first_steps if setup.first_steps and not setup.every_steps else np.inf)
    return Stretch(updates[kept], values[kept], stretch.ended and bool(kept.all()))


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
        | {"update": int(updates[n]), "seeds": int(counts[n]), "alone": len(updates) == 1}
        for n in extremes(x, means, most)
    ]


def _aligned(stretches: Sequence[Stretch]) -> tuple[Floats, Floats]:
    """Return every update at which any was evaluated, and a row of values for each."""
    updates = np.unique(np.concatenate([stretch.updates for stretch in stretches]))
    return updates, np.array([stretch.at(updates) for stretch in stretches])


def thin(curve: list[Point], most: int) -> list[Point]:
    means = np.array([point["mean"] for point in curve])
    return [curve[n] for n in extremes(np.arange(len(curve), dtype=float), means, most)]


def extremes(x: Floats, y: Floats, most: int) -> list[int]:
    """Keep both ends, and the lowest and highest point of each stretch, so no dip is lost."""
    if len(y) <= most:
        return list(range(len(y)))
    edges = np.linspace(x[0], x[-1], max(most // 2, 2))[:-1]
    starts = np.unique(np.searchsorted(x, edges))
    kept = {0, len(y) - 1}
    for start, stretch in zip(starts, np.split(y, starts[1:]), strict=True):
        kept |= {int(start + stretch.argmin()), int(start + stretch.argmax())}
    return sorted(kept)


def accuracy(subject: Subject) -> Chart:
    task = subject.task or 1
    title = subject.titled(f"accuracy on task {task}")
    value, of_task = subject.accuracy(task_metrics), task_metrics.c.eval_task == task
    return _percentages(subject, title, f"{title} (%)", task_metrics, value, of_task)


def average(subject: Subject) -> Chart:
    title = subject.titled("average accuracy over the tasks seen")
    y_title = subject.titled("average accuracy (%)")
    return _percentages(subject, title, y_title, metrics, subject.accuracy(metrics))


def gap(subject: Subject) -> Chart:
    title, sg = "Stability gap so far in each task", metrics.c.sg
    chart = _percentages(subject, title, "SG (%)", metrics, sg, bounds=(ANY[0], 100), restarts=True)
    chart.notes += near_zero_notes(subject, chart.rows, subject.series)
    return chart


def ltb(subject: Subject) -> Chart:
    title = "Latest-task bias"
    return _percentages(subject, title, "LTB (%)", metrics, metrics.c.ltb, restarts=True)


def loss(subject: Subject) -> Chart:
    rows = []
    for cohort in subject.cohorts:
        keys = ("term", "task", "epoch")
        points = over_seeds(subject, cohort, losses, losses.c.value, keys, bounds=ANY)
        for point in points:  # a loss that is never negative has no band there either
            point["low"] = max(point["low"], min(point["mean"], 0))
        rows += _by_epoch(subject, cohort, points, "term")
    layers = _task_layers(subject, rows, "Loss", pens_by(rows, "term"), "term", restarts=True)
    return Chart("Training loss", rows, layers, ("variant",))


def scalars(subject: Subject) -> Chart:
    """Draw a panel for each name, by default in the epoch series if that has it."""
    names = scalar_names(subject.conn, subject.ids)
    if names and subject.key and subject.key not in names:
        raise SpecError("key", f"no scalar is {subject.key!r}; {suggest(subject.key, names)}")
    shown = [subject.key] if subject.key else names[:_MOST_SCALARS]
    rows = [
        point | {"name": name, "panel": name}
        for name in shown
        for cohort in subject.cohorts
        for point in _scalar(subject, cohort, name, subject.cadence or "epoch")
        or _scalar(subject, cohort, name, subject.cadence or "step")
    ]
    alone = shown[0] if len(shown) == 1 else None
    pens, panels = by_classifier(subject, rows)
    if not alone:
        for row in rows:
            if panels and row["classifier"] != _LOGGED:
                row["panel"] += f", {row['classifier']}"
        panels = ("panel",)
    layers = _task_layers(subject, rows, alone, pens, "classifier", restarts=False)
    notes = []
    if 1 < len(shown) < len(names):
        notes.append(f"the first {len(shown)} of {len(names)} scalars")
    title = f"{alone or 'Scalars'} through training"
    by_epoch = {"epoch" in row for row in rows}
    cadence: Cadence | None = (
        None if len(by_epoch) != 1 else "epoch" if True in by_epoch else "step"
    )
    unshared = () if alone else ("y",)
    return Chart(title, rows, layers, panels, notes=notes, unshared=unshared, cadence=cadence)


def _scalar(subject: Subject, cohort: Cohort, name: str, cadence: Cadence) -> list[Point]:
    row = scalar_rows.c
    measured = (row.name == name, row.classifier.is_not(None))
    found = _curves(subject, cohort, cadence, scalar_rows, row.value, *measured, bounds=ANY)
    logged = (row.name == name, row.classifier.is_(None), row.cadence == cadence)
    keys = ("task", "epoch")
    points = over_seeds(subject, cohort, scalar_rows, row.value, keys, *logged, bounds=ANY)
    points = [point | {"classifier": _LOGGED} for point in points]
    return found + _by_epoch(subject, cohort, points, "classifier")


def _percentages(
    subject: Subject,
    title: str,
    y_title: str,
    table: Table,
    value: ColumnElement[Any],
    *where: ColumnElement[bool],
    bounds: Bounds = (0, 100),
    restarts: bool = False,
) -> Chart:
    rows, cadence = [], subject.series
    for cohort in subject.cohorts:
        rows += _curves(subject, cohort, cadence, table, 100 * value, *where, bounds=bounds)
    pens, panels = by_classifier(subject, rows)
    layers = _task_layers(subject, rows, y_title, pens, "classifier", restarts=restarts)
    return Chart(title, rows, layers, panels, cadence=cadence)


def _curves(
    subject: Subject,
    cohort: Cohort,
    cadence: Cadence,
    table: Table,
    value: ColumnElement[Any],
    *where: ColumnElement[bool],
    bounds: Bounds,
) -> list[Point]:
    """Return a thinned curve for each classifier, with an `x` on which a task is one unit long."""
    if cadence == "step":
        stretches = read_stretches(subject, cohort, table, value, *where)
        return list(_by_update(subject, cohort, stretches, bounds))
    keys, where = ("classifier", "task", "epoch"), (table.c.cadence == "epoch", *where)
    points = over_seeds(subject, cohort, table, value, keys, *where, bounds=bounds)
    return _by_epoch(subject, cohort, points, "classifier")


def _by_epoch(subject: Subject, cohort: Cohort, points: list[Point], series: str) -> list[Point]:
    """Place each point by the updates before it, since epochs need not be equally long."""
    last_epochs: dict[int, int] = defaultdict(int)
    for progress in (run.progress for run in cohort.shown if run.progress):
        last_epochs[progress["task"]] = progress.get("epochs", 0)  # of a task that is under way
    for point in points:
        last_epochs[point["task"]] = max(last_epochs[point["task"]], point["epoch"])
    evaluated = _updates_at_epochs(subject, cohort) if points else {}
    updates_at = {}
    for task, last in last_epochs.items():
        known = {0: 0.0} | evaluated.get(task, {})
        # Epochs beyond the last evaluation are taken to be as long as those before it.
        pace = known[newest] / newest if (newest := max(known)) and known[newest] else 1
        known.setdefault(last, pace * last)
        updates_at[task] = np.interp(
            range(last + 1), sorted(known), [known[n] for n in sorted(known)]
        )
    curves: dict[str, list[Point]] = defaultdict(list)
    for point in points:
        updates = updates_at[point["task"]]
        x = _x(point["task"], float(updates[point["epoch"]]), float(updates[-1]))
        curves[point[series]].append(point | {"x": x})
    return [point for curve in curves.values() for point in thin(curve, MOST_POINTS)]


def _updates_at_epochs(subject: Subject, cohort: Cohort) -> dict[int, dict[int, float]]:
    """Return, by task and evaluated epoch, the seeds' mean count of updates since the switch."""
    row, ends = metrics.c, dict[tuple[int, int], int]()
    moment = (row.run_id, row.task, row.epoch)
    query = select(*moment, func.max(row.step)).group_by(*moment).order_by(*moment)
    query = query.where(row.run_id.in_(cohort.ids), row.cadence == "epoch")
    counts = defaultdict[int, dict[int, list[int]]](lambda: defaultdict(list))
    for run, task, epoch, step in subject.conn.execute(query):
        counts[task][epoch].append(step - ends.get((run, task - 1), 0))
        ends[run, task] = step
    return {
        task: {epoch: fmean(seeds) for epoch, seeds in epochs.items()}
        for task, epochs in counts.items()
    }


def _by_update(
    subject: Subject, cohort: Cohort, stretches: Stretches, bounds: Bounds
) -> Iterator[Point]:
    evaluated = _updates_at_epochs(subject, cohort)  # a scalar may have no value at a task's end
    for classifier, tasks in stretches.items():
        length = 0.0
        for task, runs in tasks.items():
            # Task by task, so that each keeps its own lowest point and its end.
            points = averaged(list(runs.values()), MOST_POINTS // len(tasks), bounds)
            # A task that is under way is taken to be as long as the one before.
            under_way = not any(run.ended for run in runs.values())
            length = max(
                points[-1]["update"], length * under_way, *evaluated.get(task, {}).values()
            )
            whose = {"variant": cohort.label, "classifier": classifier, "task": task}
            yield from (whose | p | {"x": _x(task, p["update"], length)} for p in points)


def _x(task: int, done: float, length: float) -> float:
    return round(task - 1 + (done / length if length else 1), 6)


def _task_layers(
    subject: Subject,
    rows: list[Point],
    y_title: str | None,
    pens: Spec,
    series: str,
    *,
    restarts: bool,
) -> list[Spec]:
    """With `restarts` the measure starts anew at each task, so no line crosses a boundary."""
    known = (run.progress for cohort in subject.cohorts for run in cohort.shown)
    tasks = max([1, *(at["tasks"] for at in known if at), *distinct(rows, "task")])
    middles = [task + 0.5 for task in range(0, tasks, -(-tasks // 20))]
    axis = {"values": middles, "labelExpr": "ceil(datum.value)", "grid": False, "ticks": False}
    scale = {"domain": [0, tasks], "nice": False}
    x = channel("x", "quantitative", "Task being trained", axis=axis, scale=scale)
    dots = len(distinct(rows, "x")) <= max(_MOST_DOTS, len(distinct(rows, "task")))
    detail = {"detail": channel("task", "nominal")} if restarts else {}
    within = dict.fromkeys("update" if "update" in row else "epoch" for row in rows)
    told = tooltip_fields(rows, series, "task", *within)
    lines = banded(x, y_title, pens, told, dots=dots, **detail)
    return [uprights(x, f"sequence(1, {tasks})"), *lines]


def seen(subject: Subject) -> Chart:
    """Draw the accuracy over everything seen, after each task: the curve that most papers show."""
    column, rows = metrics.c, []
    value = 100 * (column.acc_task_aware if subject.task_aware else column.acc_pooled)
    ended = (column.cadence == "epoch", column.task_end)
    for cohort in subject.cohorts:
        classes = _classes_so_far(subject, cohort)
        for point in over_seeds(subject, cohort, metrics, value, ("classifier", "task"), *ended):
            if point["task"] in classes:
                point["classes"] = classes[point["task"]]
            rows.append(point)
    if all("classes" in row for row in rows):
        unit, x = "classes", counting_axis("classes", "Classes seen", rows)
    else:
        unit, x = "tasks", counting_axis("task", "After task", rows)
    pens, panels = by_classifier(subject, rows)
    told = tooltip_fields(rows, "classifier", "task")
    title = subject.titled(f"accuracy over the {unit} seen, after each task")
    layers = banded(x, subject.titled("accuracy (%)"), pens, told, dots=True)
    return Chart(title, rows, layers, panels)


def _classes_so_far(subject: Subject, cohort: Cohort) -> dict[int, int]:
    if cohort.setup.scenario not in _BY_CLASSES:
        return {}
    task = run_classes.c.task
    query = select(task, func.count()).where(run_classes.c.run_id == cohort.ids[0])
    new = dict(subject.conn.execute(query.group_by(task).order_by(task)).all())
    return dict(zip(new, accumulate(new.values()), strict=True))


def steps(subject: Subject) -> Chart:
    """Draw an old task's accuracy during each later task. Update 0 is the switch."""
    shown = subject.task or 1
    rows = [point for cohort in subject.cohorts for point in _later(subject, cohort, shown)]
    rows.sort(key=lambda row: row["task"])
    pens, panels = by_classifier(subject, rows)
    x = _update_axis("Updates into the task", rows)
    measure = subject.titled(f"accuracy on task {shown}")
    told = tooltip_fields(rows, "classifier", "task", "update")
    layers = _with_lone_dots(rows, banded(x, f"{measure} (%)", pens, told, dots=False))
    return Chart(f"{measure}, update by update", rows, layers, ("panel", *panels), cadence="step")


def boundary(subject: Subject) -> Chart:
    """Draw all switches aligned. Each run's are averaged first, so the band is over seeds."""
    rows = [point for cohort in subject.cohorts for point in _around(subject, cohort)]
    pens, panels = by_classifier(subject, rows)
    x = switch_axis(subject, rows)
    told = tooltip_fields(rows, "classifier", "update")
    x["scale"]["domain"] = [pick(distinct(rows, "update"), default=0) for pick in (min, max)]
    y_title = subject.titled("change in old tasks' accuracy (points)")
    layers = [
        uprights(x, "[0]"),
        *_with_lone_dots(rows, banded(x, y_title, pens, told, dots=False)),
    ]
    when = f"the switch to task {subject.task}" if subject.task else "a task switch"
    title = subject.titled(f"old tasks' accuracy around {when}")
    most = max(distinct(rows, "switches"), default=1)
    notes = [f"mean of {counted(most, 'switch', 'switches')}"] if most > 1 else []
    return Chart(title, rows, layers, panels, notes=notes, cadence="step")


def _with_lone_dots(rows: list[Point], layers: list[Spec]) -> list[Spec]:
    """Add a dot for each curve of one point, as a method that makes no updates has."""
    if not any(row["alone"] for row in rows):
        return layers
    return [*layers, layers[-1] | {"mark": DOT, "transform": [{"filter": "datum.alone"}]}]


def _later(subject: Subject, cohort: Cohort, shown: int) -> Iterator[Point]:
    value, of_task = 100 * subject.accuracy(task_metrics), task_metrics.c.eval_task == shown
    for classifier, tasks in read_stretches(subject, cohort, task_metrics, value, of_task).items():
        for task, runs in tasks.items():
            before = tasks.get(task - 1, {})
            seeds = [from_switch(cohort, runs[run], before[run]) for run in runs if run in before]
            if any(len(seed.updates) > 1 for seed in seeds):
                where = {"variant": cohort.label, "classifier": classifier, "task": task}
                where["panel"] = f"in task {task}"
                yield from (where | p for p in averaged(seeds, MOST_POINTS, (0, 100), log=True))


def _around(subject: Subject, cohort: Cohort) -> Iterator[Point]:
    row = task_metrics.c
    where = [row.eval_task < row.task, *([row.task == subject.task] if subject.task else [])]
    value = 100 * subject.accuracy(task_metrics)
    old = read_stretches(subject, cohort, task_metrics, value, *where)
    # Until the switch, the tasks that it makes old are all the tasks.
    seen = read_stretches(subject, cohort, metrics, 100 * subject.accuracy(metrics))
    for classifier, tasks in old.items():
        by_run: dict[int, list[Stretch]] = defaultdict(list)
        for task, runs in tasks.items():
            for run, before in seen.get(classifier, {}).get(task - 1, {}).items():
                if run in runs and (switch := _switch(cohort, runs[run], before)):
                    by_run[run].append(switch)
        if by_run:
            most = max(map(len, by_run.values()))
            whose = {"variant": cohort.label, "classifier": classifier, "switches": most}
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


def switch_axis(subject: Subject, rows: list[Point]) -> Spec:
    switch = f"the switch to task {subject.task}" if subject.task else "the switch"
    return _update_axis(f"Updates since {switch}", rows)


def _update_axis(title: str, rows: list[Point]) -> Spec:
    updates = distinct(rows, "update")
    if max(updates, default=0) <= _MOST_LINEAR:
        return counting_axis("update", title, rows)
    # Linear up to the first evaluation, before which there is nothing to spread out.
    spacing = min(update for update in updates if update > 0)
    digits = (1, 3) if max(updates) < 1000 else (1,)
    powers = [digit * 10**n for n in range(len(str(max(updates)))) for digit in digits]
    powers = [tick for tick in powers if spacing <= tick <= max(updates)]
    ticks = [-tick for tick in reversed(powers) if -tick >= min(updates)] + [0, *powers]
    scale = {"type": "symlog", "constant": spacing, "nice": False}
    axis = {"values": ticks, "labelExpr": "datum.value", "grid": False, "labelOverlap": "greedy"}
    return channel("update", "quantitative", f"{title} (log scale)", scale=scale, axis=axis)
