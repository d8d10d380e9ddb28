"""The rows behind figures: chosen by variant, averaged over seeds, thinned without losing dips."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, func, select

from stabgap.errors import SpecError, suggest
from stabgap.events import Row
from stabgap_service.db.rows import rows_of
from stabgap_service.reports.layout import CLASSIFIER_NAMES
from stabgap_service.reports.report import experiment_names, variant_label
from stabgap_service.store import runs as run_store
from stabgap_service.tables import RUNNING, SUCCEEDED, runs

MOST_VARIANTS = 10
"""As many as can be told apart by colour."""
Bounds = tuple[float, float]
ANY: Bounds = (-math.inf, math.inf)


@dataclass(frozen=True)
class Group:
    """The runs of one variant."""

    label: str
    runs: list[Row]

    @property
    def ids(self) -> list[int]:
        return [run["id"] for run in self.runs]


@dataclass(frozen=True)
class Subject:
    """What a figure is asked to show."""

    conn: Connection
    everything: list[Group]
    variants: list[str]
    """Every label, chosen or not."""
    task: int | None = None
    task_aware: bool = False
    key: str | None = None
    reference_run: int | None = None

    @property
    def groups(self) -> list[Group]:
        return self.everything[:MOST_VARIANTS]

    def accuracy(self, table: Table) -> ColumnElement[Any]:
        return table.c.acc_task_aware if self.task_aware else table.c.acc

    def panel(self, group: Group, name: str) -> str:
        return f"{group.label}, {name}" if len(self.groups) > 1 else name


def choose(
    conn: Connection, experiment_ids: Sequence[int], run_id: int | None, variants: Sequence[str]
) -> tuple[list[Group], list[str]]:
    """The groups to draw, and every variant's label.

    Of experiments, succeeded runs are drawn; others stand in only until a variant has one.
    """
    if (run_id is None) == (not experiment_ids):
        raise SpecError("experiment", "say which experiments to draw, or else which run.")
    if run_id is not None:
        run = run_store.require(conn, run_id)
        return [Group(run["variant"], [run])], [run["variant"]]
    names = experiment_names(conn, experiment_ids)
    wanted = ("id", "experiment_id", "variant", "status", "attempt", "progress", "split")
    query = select(*(runs.c[name] for name in wanted)).where(runs.c.experiment_id.in_(names))
    rows = rows_of(conn, query)
    rows.sort(key=lambda run: (experiment_ids.index(run["experiment_id"]), run["id"]))
    found: dict[str, list[Row]] = defaultdict(list)
    for run in rows:
        found[variant_label(names, run["experiment_id"], run["variant"])].append(run)
    known = {*found, *(run["variant"] for run in rows)}
    if unknown := [name for name in variants if name not in known]:
        raise SpecError("variant", f"no variant is {unknown[0]!r}; {suggest(unknown[0], known)}")

    def best(own: list[Row]) -> list[Row]:
        by_status = ([run for run in own if run["status"] == s] for s in (SUCCEEDED, RUNNING))
        return next(filter(None, by_status), [run for run in own if run["attempt"]])

    chosen = [
        Group(label, usable)
        for label, own in found.items()
        if (not variants or {label, own[0]["variant"]} & set(variants)) and (usable := best(own))
    ]
    return chosen, list(found)


def over_seeds(
    conn: Connection,
    group: Group,
    table: Table,
    value: ColumnElement[Any],
    keys: Sequence[str],
    *where: ColumnElement[bool],
    bounds: Bounds = (0, 100),
) -> list[Row]:
    """For each key, in order: the mean of `value` over the variant's runs, with its band."""
    points = []
    columns = [table.c[key] for key in keys]
    query = select(*columns, func.avg(value), func.avg(value * value), func.count(value))
    query = query.where(table.c.run_id.in_(group.ids), value.is_not(None), *where)
    for *key, mean, square, n in conn.execute(query.group_by(*columns).order_by(*columns)):
        variance = max(float(square) - float(mean) ** 2, 0) * n / (n - 1) if n > 1 else 0
        point = dict(zip(keys, key, strict=True)) | {"variant": group.label, "seeds": n}
        if "classifier" in point:
            point["classifier"] = CLASSIFIER_NAMES[point["classifier"]]
        points.append(point | band(float(mean), math.sqrt(variance), bounds))
    return points


def band(mean: float, std: float, bounds: Bounds = (0, 100)) -> Row:
    """One sample standard deviation either way, cut at what the measure cannot pass."""
    low, high = max(mean - std, bounds[0]), min(mean + std, bounds[1])
    return {"mean": round(mean, 5), "low": round(low, 5), "high": round(high, 5)}


def last_task(subject: Subject, group: Group, table: Table) -> int | None:
    """The task that was asked for, or else the last that the table has."""
    newest = select(func.max(table.c.task)).where(table.c.run_id.in_(group.ids))
    return subject.task or subject.conn.scalar(newest)


def thin(curve: list[Row], most: int) -> list[Row]:
    """Keep each stretch's lowest and highest point, since the dips are the subject."""
    if len(curve) <= most:
        return curve
    stretch = math.ceil(len(curve) / max(most // 2 - 1, 1))
    kept = {0, len(curve) - 1}
    for start in range(0, len(curve), stretch):
        places = range(start, min(start + stretch, len(curve)))
        kept |= {pick(places, key=lambda n: curve[n]["mean"]) for pick in (min, max)}
    return [curve[n] for n in sorted(kept)]
