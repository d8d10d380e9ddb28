"""Reading runs, and queueing analyses of them."""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Select, Table, func, insert, select

from stabgap.errors import SpecError
from stabgap.events import Row
from stabgap.spec.base import build
from stabgap.spec.sections import AnalysisOptions
from stabgap_service.db.database import now
from stabgap_service.db.rows import rows_of
from stabgap_service.errors import ConflictError, NotFoundError
from stabgap_service.store import files
from stabgap_service.store.jobs import JOB_TABLES
from stabgap_service.tables import (
    QUEUED,
    STATUSES,
    SUCCEEDED,
    analyses,
    attempts,
    metrics,
    results,
    runs,
    stages,
)

_JOB = (
    "id",
    "status",
    "reason",
    "attempt",
    "progress",
    "priority",
    "created_at",
    "started_at",
    "finished_at",
)
_RUN = (
    *_JOB,
    "experiment_id",
    "variant",
    "seed",
    "method",
    "dataset",
    "backbone",
    "split",
    "latest",
)
_ANALYSIS = (*_JOB, "run_id", "kinds", "reference_run_id", "reference_task")
_METRIC_ORDER = ("step", "task", "epoch", "cadence", "classifier")


def _columns(table: Table, names: Sequence[str]) -> Select[*tuple[Any, ...]]:
    return select(*(table.c[name] for name in names))


def require(conn: Connection, run_id: int, *more: str) -> Row:
    if not (found := rows_of(conn, _columns(runs, (*_RUN, *more)).where(runs.c.id == run_id))):
        raise NotFoundError(f"there is no run {run_id}; `stabgap show EXPERIMENT` lists them.")
    return found[0]


def get(conn: Connection, run_id: int) -> Row:
    def own(query: Select[*tuple[Any, ...]], table: Table) -> list[Row]:
        return rows_of(conn, query.where(table.c.run_id == run_id).order_by(*table.primary_key))

    return require(conn, run_id, "spec", "traceback") | {
        "attempts": own(select(attempts), attempts),
        "stages": own(select(stages), stages),
        "analyses": own(_columns(analyses, _ANALYSIS), analyses),
    }


def page(
    conn: Connection,
    after: int = 0,
    limit: int | None = None,
    experiment_id: int | None = None,
    status: str | None = None,
) -> list[Row]:
    query = _columns(runs, _RUN).where(runs.c.id > after).order_by(runs.c.id).limit(limit)
    if experiment_id is not None:
        query = query.where(runs.c.experiment_id == experiment_id)
    return rows_of(conn, query.where(runs.c.status == status) if status else query)


def metric_page(
    conn: Connection, run_id: int, offset: int, limit: int, filters: Mapping[str, str | None]
) -> list[Row]:
    require(conn, run_id)
    wanted = (metrics.c[key] == value for key, value in filters.items() if value)
    query = select(metrics).where(metrics.c.run_id == run_id, *wanted)
    order = [metrics.c[name] for name in _METRIC_ORDER]
    return rows_of(conn, query.order_by(*order).offset(offset).limit(limit))


def result_rows(conn: Connection, experiment_ids: Sequence[int]) -> list[Row]:
    query = select(results).where(results.c.experiment_id.in_(experiment_ids))
    return rows_of(conn, query.order_by(results.c.run_id, results.c.classifier))


def counts(conn: Connection) -> dict[str, dict[str, int]]:
    """Jobs of each table in each status."""
    return {
        table.name: dict.fromkeys(STATUSES, 0)
        | dict(conn.execute(select(table.c.status, func.count()).group_by(table.c.status)).all())
        for table in JOB_TABLES
    }


def outcomes(conn: Connection) -> dict[str, int]:
    outcome = attempts.c.outcome
    query = select(outcome, func.count()).where(outcome.is_not(None)).group_by(outcome)
    return dict(conn.execute(query).all())


def next_in_line(conn: Connection, limit: int) -> list[Row]:
    query = _columns(runs, _RUN).where(runs.c.status == QUEUED)
    return rows_of(conn, query.order_by(runs.c.priority.desc(), runs.c.id).limit(limit))


def stored_weights(conn: Connection, run_id: int, task: int | None) -> tuple[int, str]:
    """A task's weights, by default the newest."""
    run, stored = require(conn, run_id), files.weights(conn, run_id)
    if not stored:
        why = "its keep_weights was none" if run["status"] == SUCCEEDED else "no task has ended"
        raise ConflictError(f"run {run_id} has no stored weights: {why}.")
    task = task or max(stored)
    if task not in stored:
        raise ConflictError(f"run {run_id} has weights for tasks {sorted(stored)}, not for {task}.")
    return task, stored[task]


def queue_analysis(
    conn: Connection,
    run_id: int,
    kinds: Sequence[str],
    options: Row,
    reference_run_id: int | None,
    reference_task: int | None,
) -> Row:
    run = require(conn, run_id, "spec", "cpus", "cpus_auto", "gpus", "threads")
    if reference_task and not reference_run_id:
        reference_run_id = run_id
    if reference_run_id and list(kinds) != ["cka"]:
        raise SpecError("reference_run_id", "only cka compares runs; ask for it alone.")
    for involved in dict.fromkeys([run_id, reference_run_id or run_id]):
        if (status := require(conn, involved)["status"]) != SUCCEEDED:
            raise ConflictError(f"run {involved} is {status}; analyse it once it has succeeded.")
    # Against another run any stored stage will do; alone, everything starts from the first.
    stored_weights(conn, run_id, None)
    if reference_run_id:
        reference_task, _ = stored_weights(conn, reference_run_id, reference_task)
    elif 1 not in files.weights(conn, run_id):
        raise ConflictError(f"run {run_id} kept only its last weights; use keep_weights: all.")
    merged = build(AnalysisOptions, run["spec"]["analysis_options"] | options, "options")
    values = {key: run[key] for key in ("priority", "cpus", "cpus_auto", "gpus", "threads")}
    values |= {"run_id": run_id, "kinds": list(kinds), "options": merged.model_dump(mode="json")}
    values |= {"reference_run_id": reference_run_id, "reference_task": reference_task}
    statement = insert(analyses).values(status=QUEUED, created_at=now(), **values)
    shown = (analyses.c[name] for name in _ANALYSIS)
    return rows_of(conn, statement.returning(*shown))[0]
