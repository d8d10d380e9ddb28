"""The rows behind figures: chosen by variant, averaged over seeds, thinned without losing dips."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, func, select

from stabgap.errors import SpecError, suggest
from stabgap.events import Row
from stabgap_service.reports.layout import CLASSIFIER_NAMES
from stabgap_service.reports.report import variant_label
from stabgap_service.store import experiments
from stabgap_service.store import runs as run_store
from stabgap_service.tables import RUNNING, SUCCEEDED, runs

MOST_VARIANTS = 10
MOST_POINTS = 600
"""In one curve."""


@dataclass(frozen=True)
class Group:
    """The runs of one variant."""

    label: str
    runs: list[Row]

    @property
    def ids(self) -> list[int]:
        return [run["id"] for run in self.runs]


def groups(
    conn: Connection, experiment_ids: Sequence[int], run_id: int | None, variants: Sequence[str]
) -> list[Group]:
    """Of experiments, succeeded runs; running ones stand in only until a variant has one."""
    if run_id is not None:
        run = run_store.require(conn, run_id)
        return [Group(run["variant"], [run])]
    if not experiment_ids:
        raise SpecError("experiment", "say which experiment or run to draw.")
    names = {number: experiments.require(conn, number)["name"] for number in experiment_ids}
    if len(set(names.values())) < len(names):
        names = {number: f"{name} #{number}" for number, name in names.items()}
    query = select(
        *(runs.c[c] for c in ("id", "experiment_id", "variant", "status", "progress", "split"))
    )
    found: dict[str, list[Row]] = defaultdict(list)
    rows = run_store.rows_of(conn, query.where(runs.c.experiment_id.in_(names)).order_by(runs.c.id))
    for run in rows:
        label = variant_label(
            names[run["experiment_id"]] if len(names) > 1 else None, run["variant"]
        )
        if not variants or label in variants or run["variant"] in variants:
            found[label].append(run)
    known = {run["variant"] for run in rows} | set(found)
    if unknown := [name for name in variants if name not in known]:
        raise SpecError("variant", f"no variant is {unknown[0]!r}; {suggest(unknown[0], known)}")

    def having(status: str, own: list[Row]) -> list[Row]:
        return [run for run in own if run["status"] == status]

    usable = (Group(k, having(SUCCEEDED, own) or having(RUNNING, own)) for k, own in found.items())
    return [group for group in usable if group.runs]


def over_seeds(
    conn: Connection,
    chosen: Sequence[Group],
    table: Table,
    value: ColumnElement[Any],
    keys: Sequence[str],
    *where: ColumnElement[bool],
    scale: float = 100,
) -> list[Row]:
    """For each variant and key: the mean, and a band of one sample standard deviation."""
    points = []
    columns = [table.c[key] for key in keys]
    sums = (func.avg(value), func.avg(value * value), func.count(value))
    for group in chosen:
        query = select(*columns, *sums).where(
            table.c.run_id.in_(group.ids), value.is_not(None), *where
        )
        for *key, mean, square, n in conn.execute(query.group_by(*columns).order_by(*columns)):
            mean = float(mean)
            std = math.sqrt(max(float(square) - mean**2, 0) * n / (n - 1)) if n > 1 else 0
            point = dict(zip(keys, key, strict=True)) | {"variant": group.label, "seeds": n}
            if "classifier" in point:
                point["classifier"] = CLASSIFIER_NAMES[point["classifier"]]
            band = {"mean": mean, "low": mean - std, "high": mean + std}
            points.append(point | {name: round(scale * v, 5) for name, v in band.items()})
    return points


def along_tasks(points: list[Row], chosen: Sequence[Group], series: str) -> list[Row]:
    """Add `x`, on which every task is one unit long, and thin each curve."""
    lengths: dict[tuple[str, int], int] = defaultdict(int)
    for group in chosen:
        for progress in (run["progress"] for run in group.runs if run["progress"]):
            lengths[group.label, progress["task"]] = progress.get("epochs", 0)
    for point in points:
        key = (point["variant"], point["task"])
        lengths[key] = max(lengths[key], point["epoch"])
    curves: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for point in points:
        length = lengths[point["variant"], point["task"]]
        x = point["task"] - 1 + (point["epoch"] / length if length else 1)
        curves[point["variant"], point[series]].append(point | {"x": x})
    return [point for curve in curves.values() for point in thin(curve)]


def thin(curve: list[Row], most: int = MOST_POINTS) -> list[Row]:
    """Keep each stretch's lowest and highest point, since the dips are the subject."""
    if len(curve) <= most:
        return curve
    stretch = math.ceil(len(curve) / (most // 2 - 1))
    kept = {0, len(curve) - 1}
    for start in range(0, len(curve), stretch):
        places = range(start, min(start + stretch, len(curve)))
        kept |= {pick(places, key=lambda n: curve[n]["mean"]) for pick in (min, max)}
    return [curve[n] for n in sorted(kept)]
