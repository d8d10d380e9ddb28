"""The points of a figure: averaged over seeds, and thinned without losing dips."""

import math
from collections.abc import Sequence
from typing import Any, TypedDict, cast

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import ColumnElement, Table, func, select

from stabgap.rows import Cadence
from stabgap_service.figures.subject import Group, Subject
from stabgap_service.reports.reading import NEAR_ZERO, near_zero_gaps
from stabgap_service.results.classifiers import scored

Bounds = tuple[float, float]
Numbers = NDArray[np.float64]
MOST_POINTS = 600
"""In one curve."""
ANY: Bounds = (-math.inf, math.inf)


class Point(TypedDict, total=False):
    """A row of a figure's dataset. Each kind of figure fills the fields that it draws."""

    variant: str
    classifier: str
    panel: str
    series: str
    seeds: int
    mean: float
    low: float
    high: float
    x: float
    y: float
    task: int
    epoch: int
    step: int
    update: int
    switches: int
    classes: int
    term: str
    name: str
    eval_task: int
    true_task: int
    predicted_task: int
    share: float
    value: str | float
    depth: str
    branch: str
    layer: str
    layer_index: int
    run_id: int
    image: int
    class_name: str
    stage: str


def over_seeds(
    subject: Subject,
    group: Group,
    table: Table,
    value: ColumnElement[Any],
    keys: Sequence[str],
    *where: ColumnElement[bool],
    bounds: Bounds = (0, 100),
) -> list[Point]:
    """For each key, in order: the mean of `value` over the variant's runs, with its band.

    Classifiers come in the spec's order, under the names that the figure shows.
    """
    points: list[Point] = []
    columns = [table.c[key] for key in keys]
    query = select(*columns, func.avg(value), func.avg(value * value), func.count(value))
    query = query.where(table.c.run_id.in_(group.ids), value.is_not(None), *where)
    if "classifier" in keys:
        query = query.where(*subject.only_chosen(table.c.classifier))
    for *key, mean, square, n in subject.conn.execute(query.group_by(*columns).order_by(*columns)):
        variance = max(float(square) - float(mean) ** 2, 0) * n / (n - 1) if n > 1 else 0
        point = cast("Point", dict(zip(keys, key, strict=True)))
        point |= {"variant": group.label, "seeds": n}
        points.append(point | band(float(mean), math.sqrt(variance), bounds))
    if "classifier" in keys:
        listed = scored(group.classifiers, (point["classifier"] for point in points))
        places = {entry.label: place for place, entry in enumerate(listed)}
        points.sort(key=lambda point: places[point["classifier"]])
        for point in points:
            point["classifier"] = group.name(point["classifier"])
    return points


def band(mean: float, std: float, bounds: Bounds = (0, 100)) -> Point:
    """One sample standard deviation either way, cut at what the measure cannot pass."""
    low, high = max(mean - std, bounds[0]), min(mean + std, bounds[1])
    return {"mean": round(mean, 5), "low": round(low, 5), "high": round(high, 5)}


def last_task(
    subject: Subject, group: Group, table: Table, *where: ColumnElement[bool]
) -> int | None:
    """The task that was asked for, or else the last that the table has."""
    newest = select(func.max(table.c.task)).where(table.c.run_id.in_(group.ids), *where)
    return subject.task or subject.conn.scalar(newest)


def near_zero_notes(
    subject: Subject, drawn: Sequence[Point], cadence: Cadence = "epoch"
) -> list[str]:
    """A note if any SG among the points is one that the report would mark."""
    shown = {(point["variant"], point["classifier"], point["task"]) for point in drawn}
    doubtful = (
        (group.label, group.name(classifier), task)
        for group in subject.groups
        for _, classifier, task in near_zero_gaps(subject.conn, group.ids, cadence)
    )
    return (
        [] if shown.isdisjoint(doubtful) else [f"some SGs rest on accuracy under {NEAR_ZERO:.0%}"]
    )


def thin(curve: list[Point], most: int) -> list[Point]:
    means = np.array([point["mean"] for point in curve])
    return [curve[n] for n in extremes(np.arange(len(curve), dtype=float), means, most)]


def extremes(x: Numbers, y: Numbers, most: int) -> list[int]:
    """Both ends, and the lowest and highest point of each stretch of `x`: dips are the subject."""
    if len(y) <= most:
        return list(range(len(y)))
    edges = np.linspace(x[0], x[-1], max(most // 2, 2))[:-1]
    starts = np.unique(np.searchsorted(x, edges))
    kept = {0, len(y) - 1}
    for start, stretch in zip(starts, np.split(y, starts[1:]), strict=True):
        kept |= {int(start + stretch.argmin()), int(start + stretch.argmax())}
    return sorted(kept)
