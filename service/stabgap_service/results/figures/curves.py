"""Figures that follow training through every task: by task, by epoch or by update."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, Literal

from sqlalchemy import ColumnElement, Table, func, select

from stabgap.errors import SpecError, suggest
from stabgap.runs.events import Cadence
from stabgap_service.results.figures.chart import (
    Chart,
    Spec,
    banded,
    by_classifier,
    channel,
    classifier_pens,
    counting_axis,
    distinct,
    pens_by,
    uprights,
    variant_pens,
)
from stabgap_service.results.figures.subject import (
    ANY,
    MOST_POINTS,
    Bounds,
    Point,
    Subject,
    near_zero_notes,
    over_seeds,
    thin,
)
from stabgap_service.results.figures.updates import averaged, read_stretches
from stabgap_service.results.variants import Cohort
from stabgap_service.tables import losses, metrics, run_classes, task_metrics
from stabgap_service.tables import scalars as scalar_rows

_MOST_DOTS = 12
_MOST_SCALARS = 12
_LOGGED = "logged by the method"
_BY_CLASSES = (None, "class", "task")
"""The scenarios in which a task is its new classes. A user's own loop names none."""


def accuracy(subject: Subject) -> Chart:
    task = subject.task or 1
    title = f"{'Task-aware accuracy' if subject.task_aware else 'Accuracy'} on task {task}"
    value, of_task = subject.accuracy(task_metrics), task_metrics.c.eval_task == task
    return _percentages(subject, title, "Accuracy (%)", task_metrics, value, of_task)


def average(subject: Subject) -> Chart:
    title = f"Average {'task-aware ' * subject.task_aware}accuracy over the tasks seen"
    return _percentages(subject, title, "ACC (%)", metrics, subject.accuracy(metrics))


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
        rows += _by_epoch(points, cohort, "term")
    layers = _task_layers(subject, rows, "Loss", pens_by(rows, "term"), "term", restarts=True)
    return Chart("Training loss", rows, layers, "variant")


def scalars(subject: Subject) -> Chart:
    """Draw a panel for each name. A method logs by epoch alone, so that series is the default."""
    names, cadence = scalar_names(subject), subject.cadence or "epoch"
    if names and subject.key and subject.key not in names:
        raise SpecError("key", f"no scalar is {subject.key!r}; {suggest(subject.key, names)}")
    shown = [subject.key] if subject.key else names[:_MOST_SCALARS]
    rows = [
        point | {"name": name, "panel": name}
        for name in shown
        for cohort in subject.cohorts
        for point in _scalar(subject, cohort, name, cadence)
    ]
    pens = classifier_pens(subject, rows)
    if len(subject.cohorts) > 1:
        pens = variant_pens(subject, rows)
        for row in (row for row in rows if row["classifier"] != _LOGGED):
            row["panel"] += f", {row['classifier']}"
    alone = shown[0] if len(shown) == 1 else None
    layers = _task_layers(subject, rows, alone, pens, "classifier", restarts=False)
    notes = (
        [f"the first {len(shown)} of {len(names)} scalars"] if 1 < len(shown) < len(names) else []
    )
    title = f"{alone or 'Scalars'} through training"
    return Chart(title, rows, layers, "panel", notes=notes, unshared=("y",), cadence=cadence)


def scalar_names(subject: Subject) -> list[str]:
    row, ids = scalar_rows.c, [run for cohort in subject.cohorts for run in cohort.ids]
    return sorted(subject.conn.scalars(select(row.name).distinct().where(row.run_id.in_(ids))))


def _scalar(subject: Subject, cohort: Cohort, name: str, cadence: Cadence) -> list[Point]:
    row = scalar_rows.c
    measured = (row.name == name, row.classifier.is_not(None))
    found = _curves(subject, cohort, cadence, scalar_rows, row.value, *measured, bounds=ANY)
    logged = (row.name == name, row.classifier.is_(None), row.cadence == cadence)
    keys = ("task", "epoch")
    points = over_seeds(subject, cohort, scalar_rows, row.value, keys, *logged, bounds=ANY)
    return found + _by_epoch([p | {"classifier": _LOGGED} for p in points], cohort, "classifier")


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
    pens, panel = by_classifier(subject, rows)
    layers = _task_layers(subject, rows, y_title, pens, "classifier", restarts=restarts)
    return Chart(title, rows, layers, panel, cadence=cadence)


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
        return list(_by_update(subject, cohort, table, value, *where, bounds=bounds))
    keys, where = ("classifier", "task", "epoch"), (table.c.cadence == "epoch", *where)
    points = over_seeds(subject, cohort, table, value, keys, *where, bounds=bounds)
    return _by_epoch(points, cohort, "classifier")


def _by_epoch(
    points: list[Point], cohort: Cohort, series: Literal["classifier", "term"]
) -> list[Point]:
    lengths: dict[int, int] = defaultdict(int)
    for progress in (run.progress for run in cohort.shown if run.progress):
        lengths[progress["task"]] = progress.get("epochs", 0)  # of a task that is under way
    for point in points:
        lengths[point["task"]] = max(lengths[point["task"]], point["epoch"])
    curves: dict[str, list[Point]] = defaultdict(list)
    for point in points:
        x = _x(point["task"], point["epoch"], lengths[point["task"]])
        curves[point[series]].append(point | {"x": x})
    return [point for curve in curves.values() for point in thin(curve, MOST_POINTS)]


def _by_update(
    subject: Subject,
    cohort: Cohort,
    table: Table,
    value: ColumnElement[Any],
    *where: ColumnElement[bool],
    bounds: Bounds,
) -> Iterator[Point]:
    for classifier, tasks in read_stretches(subject, cohort, table, value, *where).items():
        length = 0
        for task, runs in tasks.items():
            # Task by task, so that each keeps its own lowest point and its end.
            points = averaged(list(runs.values()), MOST_POINTS // len(tasks), bounds)
            # A task that is under way is taken to be as long as the one before.
            under_way = not any(run.ended for run in runs.values())
            length = max(points[-1]["update"], length * under_way)
            whose: Point = {"variant": cohort.label, "classifier": classifier, "task": task}
            yield from (whose | p | {"x": _x(task, p["update"], length)} for p in points)


def _x(task: int, done: int, length: int) -> float:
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
    within = "update" if rows and "update" in rows[0] else "epoch"
    told = ("variant",) * (len(subject.cohorts) > 1) + (series, "task", within)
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
    by_classes = all("classes" in row for row in rows)
    x = counting_axis(
        *(("classes", "Classes seen") if by_classes else ("task", "After task")), rows
    )
    pens, panel = by_classifier(subject, rows)
    told = ("variant",) * (len(subject.cohorts) > 1) + ("classifier", "task")
    title = "Task-aware accuracy" if subject.task_aware else "Accuracy"
    title += f" over the {'classes' if by_classes else 'tasks'} seen, after each task"
    return Chart(title, rows, banded(x, "Accuracy (%)", pens, told, dots=True), panel)


def _classes_so_far(subject: Subject, cohort: Cohort) -> dict[int, int]:
    if cohort.setup.scenario not in _BY_CLASSES:
        return {}
    task = run_classes.c.task
    query = select(task, func.count()).where(run_classes.c.run_id == cohort.ids[0])
    new = dict(subject.conn.execute(query.group_by(task).order_by(task)).all())
    return dict(zip(new, accumulate(new.values()), strict=True))
