"""The queries that reports and figures share."""

from collections.abc import Iterator
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, Select, func, literal_column, select

from stabgap.rows import Cadence
from stabgap_service.tables import metrics, task_metrics

NEAR_ZERO = 0.10
"""Divided by an accuracy under this, one point of change is over ten points of SG."""
_IDS_AT_ONCE = 5000


def in_batches(ids: list[int]) -> Iterator[list[int]]:
    for start in range(0, len(ids), _IDS_AT_ONCE):
        yield ids[start : start + _IDS_AT_ONCE]


def of_runs(
    conn: Connection, query: Select[*tuple[Any, ...]], run_id: ColumnElement[Any], ids: list[int]
) -> Iterator[Row[*tuple[Any, ...]]]:
    """By primary key, which no planner turns into a join over every run."""
    for batch in in_batches(ids):
        yield from conn.execute(query.where(run_id.in_(batch))).all()


def near_zero_gaps(
    conn: Connection, ids: list[int], cadence: Cadence = "epoch"
) -> set[tuple[int, str, int]]:
    """The runs, classifiers and tasks whose SG divides by some old task's accuracy near 0."""
    ended, before = metrics.alias("ended"), metrics.alias("earlier")
    series = ("run_id", "cadence", "classifier")
    # `task_end` stands bare, since SQLite would not match `task_end = 1` with its partial index.
    lowest = select(func.min(task_metrics.c.acc)).where(
        *(before.c[key] == ended.c[key] for key in series),
        before.c.task == ended.c.task - 1,
        literal_column("earlier.task_end"),
        *(task_metrics.c[key] == before.c[key] for key in (*series, "task", "epoch", "step")),
        task_metrics.c.acc > 0,  # SG leaves out a task at 0
    )
    query = select(ended.c.run_id, ended.c.classifier, ended.c.task).where(
        ended.c.cadence == cadence,
        literal_column("ended.task_end"),
        ended.c.sg.is_not(None),
        lowest.scalar_subquery() < NEAR_ZERO,
    )
    return {(run, label, task) for run, label, task in of_runs(conn, query, ended.c.run_id, ids)}
