"""Figures of the analyses: probes, CKA and t-SNE."""

from sqlalchemy import ColumnElement, func, select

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
    variant_pens,
)
from stabgap_service.results.figures.subject import Point, Subject, last_task, over_seeds
from stabgap_service.tables import probes

_X_MARK = "M-0.9,-0.9L0.9,0.9M-0.9,0.9L0.9,-0.9"


def probe(subject: Subject) -> Chart:
    return _probe(subject, "Probe accuracy on all classes, Acc(M′)", probes.c.eval_task == 0)


def probe_tasks(subject: Subject) -> Chart:
    return _probe(subject, "Probe accuracy on each task's classes", probes.c.eval_task > 0)


def cka(subject: Subject) -> Chart:
    table, row, rows = tables.cka, tables.cka.c, []
    against, keys = "the first task's", ("branch", "layer_index", "layer")
    for cohort in subject.cohorts:
        where = [row.reference_run_id == row.run_id, row.reference_task == 1]
        if subject.reference_run is not None:
            where = [row.reference_run_id == subject.reference_run]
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
            series = subject.panel(cohort, branch) if len(branches) > 1 else cohort.label
            rows.append(point | {"series": series})
    x = counting_axis("layer_index", "Layer, from input to output", rows)
    layers = banded(x, "CKA", variant_pens(subject, rows, "series"), ("series", "layer"), dots=True)
    when = f"task {subject.task}" if subject.task else "the last task"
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
        title, rows, [dots], "variant", square=True, notes=notes, unshared=("x", "y"), framed=True
    )


def _probe(subject: Subject, title: str, which: ColumnElement[bool]) -> Chart:
    keys = ("eval_task", "task")
    rows = [
        point | {"panel": f"task {point['eval_task']}"}
        for cohort in subject.cohorts
        for point in over_seeds(subject, cohort, probes, 100 * probes.c.acc, keys, which)
    ]
    x = counting_axis("task", "Extractor after task", rows)
    layers = banded(x, "Accuracy (%)", variant_pens(subject, rows), ("variant", "task"), dots=True)
    return Chart(title, rows, layers, "panel")
