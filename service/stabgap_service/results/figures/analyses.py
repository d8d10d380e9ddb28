"""Figures of the analyses: probes, CKA and t-SNE."""

from dataclasses import replace
from typing import Any

from sqlalchemy import ColumnElement, Select, func, select

from stabgap_service import tables
from stabgap_service.results.figures.chart import (
    Chart,
    Spec,
    banded,
    channel,
    counting_axis,
    distinct,
    pens_by,
    tips,
    tooltip_fields,
    variant_pens,
)
from stabgap_service.results.figures.subject import (
    Point,
    Subject,
    last_task,
    over_seeds,
    which_task,
)
from stabgap_service.results.variants import Cohort
from stabgap_service.tables import probes

_X_MARK = "M-0.9,-0.9L0.9,0.9M-0.9,0.9L0.9,-0.9"


def probe(subject: Subject) -> Chart:
    return _probe(subject, "Probe accuracy on all classes, Acc(M′)", probes.c.eval_task == 0)


def probe_tasks(subject: Subject) -> Chart:
    chart = _probe(subject, "Probe accuracy on each task's classes", probes.c.eval_task > 0)
    rows = [row | {"panel": f"on task {row['eval_task']}"} for row in chart.rows]
    return replace(chart, rows=rows, panels=("panel",))


def stored_cka(subject: Subject, cohort: Cohort) -> Select[Any]:
    row = tables.cka.c
    return select(row.task).where(row.run_id.in_(cohort.ids), *_against(subject))


def _against(subject: Subject) -> list[ColumnElement[bool]]:
    row = tables.cka.c
    if subject.reference_run is None:
        return [row.reference_run_id == row.run_id, row.reference_task == 1]
    return [row.reference_run_id == subject.reference_run]


def cka(subject: Subject) -> Chart:
    table, row, rows = tables.cka, tables.cka.c, []
    against, keys = "the first task's", ("task", "branch", "layer_index", "layer")
    for cohort in subject.cohorts:
        where = _against(subject)
        if subject.reference_run is not None:
            newest = select(func.max(row.reference_task)).where(row.run_id.in_(cohort.ids), *where)
            if task := subject.conn.scalar(newest):
                against = f"those of task {task} in run {subject.reference_run}"
            where.append(row.reference_task == task)
        where.append(row.task == last_task(subject, cohort, table))
        points = over_seeds(subject, cohort, table, row.cka, keys, *where, bounds=(-1, 1))
        points.sort(key=lambda point: (len(point["branch"]), point["branch"]))  # 2 before 10
        branches = distinct(points, "branch")
        if len(branches) > 1 and len(subject.cohorts) > 1:  # a comparison has a curve a variant
            last = "fused" if "fused" in branches else branches[-1]
            points = [point for point in points if point["branch"] == last]
        for point in points:
            branch = f"branch {point['branch']}" if point["branch"].isdigit() else point["branch"]
            series = cohort.label
            if len(branches) > 1:
                series = f"{cohort.label}, {branch}" if len(subject.cohorts) > 1 else branch
            rows.append(point | {"series": series})
    x = counting_axis("layer_index", "Layer, from input to output", rows)
    when, pens = which_task(rows), variant_pens(subject, rows, "series")
    layers = banded(x, f"CKA after {when}", pens, ("series", "layer"), dots=True)
    return Chart(f"CKA of {when}'s weights with {against}", rows, layers)


def tsne(subject: Subject) -> Chart:
    table = tables.tsne
    rows: list[Point] = []
    for cohort in subject.cohorts:  # embeddings cannot be averaged, so one run stands for each
        first = select(func.min(table.c.run_id)).where(table.c.run_id.in_(cohort.ids))
        query = select(table).where(table.c.run_id == first.scalar_subquery())
        for row in subject.conn.execute(query.order_by(table.c.task, table.c.class_name)):
            rows.append(dict(row._asdict(), variant=cohort.label, stage=f"after task {row.task}"))
    place: Spec = {"axis": None, "scale": {"zero": False, "nice": False, "padding": 12}}
    shapes = {"domain": distinct(rows, "stage"), "range": ["circle", _X_MARK]}
    grey = {"symbolStrokeColor": "#7f8a99", "symbolStrokeWidth": 1.4}
    dots: Spec = {
        "mark": {"type": "point", "size": 40, "strokeWidth": 1.4, "opacity": 0.9},
        "encoding": {
            "x": channel("x", "quantitative", **place),
            "y": channel("y", "quantitative", **place),
            "color": pens_by(rows, "class_name")["color"] | {"title": "Class", "legend": {}},
            "shape": channel("stage", "nominal", "Extractor", scale=shapes, legend=grey),
            # A tooltip would load a value that is titled "image" as a picture.
            "tooltip": [*tips("class_name", "stage"), channel("image", "nominal", "image number")],
        },
    }
    title = "t-SNE of the last task's classes, before and after"
    notes = ["one seed"] if any(len(cohort.shown) > 1 for cohort in subject.cohorts) else []
    return Chart(
        title,
        rows,
        [dots],
        ("variant",),
        square=True,
        notes=notes,
        unshared=("x", "y"),
        framed=True,
    )


def _probe(subject: Subject, title: str, which: ColumnElement[bool]) -> Chart:
    keys = ("eval_task", "task")
    rows = [
        point
        for cohort in subject.cohorts
        for point in over_seeds(subject, cohort, probes, 100 * probes.c.acc, keys, which)
    ]
    x = counting_axis("task", "Extractor after task", rows)
    pens, told = variant_pens(subject, rows), tooltip_fields(rows, "task")
    return Chart(title, rows, banded(x, "Probe accuracy (%)", pens, told, dots=True))
