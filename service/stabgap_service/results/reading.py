"""The queries that reports and figures share."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, Select, exists, func, literal_column, select

from stabgap.runs.events import Cadence
from stabgap_service.results.measures import NEAR_ZERO
from stabgap_service.tables import metrics, run_params, scalars, task_metrics

SettingValue = str | float | None
TASK_END: ColumnElement[bool] = literal_column("task_end")
"""It stands bare, since SQLite would not match `task_end = 1` with its partial index."""
MOMENT = ("run_id", "cadence", "classifier", "task", "epoch", "step")
"""The columns that name one evaluation."""
AT_A_TASK_END = exists().where(TASK_END, *(metrics.c[key] == task_metrics.c[key] for key in MOMENT))
"""A condition on the rows of `task_metrics`."""
_IDS_AT_ONCE = 5000


def in_batches(ids: list[int]) -> Iterator[list[int]]:
    for start in range(0, len(ids), _IDS_AT_ONCE):
        yield ids[start : start + _IDS_AT_ONCE]


def of_runs(
    conn: Connection, query: Select[*tuple[Any, ...]], run_id: ColumnElement[Any], ids: list[int]
) -> Iterator[Row[*tuple[Any, ...]]]:
    """Run a query for some runs by their ids, which no planner turns into a join over all runs."""
    for batch in in_batches(ids):
        yield from conn.execute(query.where(run_id.in_(batch))).all()


def read_settings(
    conn: Connection, ids: list[int], keys: Sequence[str]
) -> dict[int, dict[str, SettingValue]]:
    """Return each run's values of some settings, by their dotted keys."""
    param, found = run_params.c, defaultdict[int, dict[str, SettingValue]](dict)
    query = select(param.run_id, param.key, param.value, param.number).where(param.key.in_(keys))
    for run, key, text, number in of_runs(conn, query, param.run_id, ids):
        found[run][key] = text if number is None else number
    return found


def setting_values(conn: Connection, ids: list[int]) -> dict[str, set[SettingValue]]:
    """Return every setting that some of the runs have, with all of its values."""
    param, found = run_params.c, defaultdict(set)
    query = select(param.key, param.value, param.number).distinct()
    for key, text, number in of_runs(conn, query, param.run_id, ids):
        found[key].add(text if number is None else number)
    return found


def scalar_names(conn: Connection, ids: list[int]) -> list[str]:
    query = select(scalars.c.name).distinct()
    return sorted({name for (name,) in of_runs(conn, query, scalars.c.run_id, ids)})


def near_zero_gaps(
    conn: Connection, ids: list[int], cadence: Cadence = "epoch"
) -> set[tuple[int, str, int]]:
    """Return the runs, classifiers and tasks whose SG divides by an accuracy near 0."""
    ended, before = metrics.alias("ended"), metrics.alias("earlier")
    lowest = select(func.min(task_metrics.c.acc)).where(
        *(before.c[key] == ended.c[key] for key in ("run_id", "cadence", "classifier")),
        before.c.task == ended.c.task - 1,
        literal_column("earlier.task_end"),
        *(task_metrics.c[key] == before.c[key] for key in MOMENT),
        task_metrics.c.acc > 0,  # SG leaves out a task at 0
    )
    query = select(ended.c.run_id, ended.c.classifier, ended.c.task).where(
        ended.c.cadence == cadence,
        literal_column("ended.task_end"),
        ended.c.sg.is_not(None),
        lowest.scalar_subquery() < NEAR_ZERO,
    )
    return {(run, label, task) for run, label, task in of_runs(conn, query, ended.c.run_id, ids)}
