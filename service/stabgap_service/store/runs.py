"""Reading runs, and queueing analyses of them."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, cast

from sqlalchemy import Connection, Select, Table, case, func, select

from stabgap.errors import SpecError
from stabgap.spec.command import is_command
from stabgap.spec.schema import AnalysisOptions
from stabgap.spec.section import build
from stabgap_service.db.database import rows_of
from stabgap_service.errors import ConflictError, NotFoundError
from stabgap_service.store import files, queue, schemas
from stabgap_service.store.jobs import JOB_TABLES, add_analysis, of_its_experiment
from stabgap_service.store.run_scores import with_scores
from stabgap_service.tables import (
    FAILED,
    QUEUED,
    STATUSES,
    SUCCEEDED,
    analyses,
    attempts,
    class_metrics,
    drop_parts,
    metrics,
    results,
    runs,
    scalars,
    stages,
    switches,
)

T = TypeVar("T")

_ANALYSIS_ERROR = (
    select(case((analyses.c.status == FAILED, analyses.c.reason)))
    .where(analyses.c.run_id == runs.c.id)
    .order_by(analyses.c.id.desc())
    .limit(1)
    .label("analysis_error")
)
_WORK_SECONDS = (
    select(func.sum(stages.c.train_seconds + stages.c.eval_seconds))
    .where(stages.c.run_id == runs.c.id)
    .label("work_seconds")
)
_DERIVED = {
    "analysis_error": _ANALYSIS_ERROR,
    "work_seconds": _WORK_SECONDS,
    "experiment": of_its_experiment(runs, "name").label("experiment"),
    "owner": of_its_experiment(runs, "owner"),
}
_PAGED: dict[type, tuple[Table, tuple[str, ...]]] = {
    schemas.Metrics: (metrics, ("step", "task", "epoch", "cadence", "classifier")),
    schemas.Scalar: (scalars, ("task", "epoch", "step", "cadence", "name", "classifier")),
    schemas.ClassMetrics: (class_metrics, ("task", "classifier", "class_name")),
    schemas.Switch: (switches, ("task", "cadence", "classifier")),
    schemas.DropPart: (drop_parts, ("task", "step", "epoch", "cadence", "view", "part")),
}
"""Each table's order puts new rows last, so that a run can be paged while it trains."""


def _select(table: Table, shape: type) -> Select[*tuple[Any, ...]]:
    known = {**table.c, **_DERIVED}
    return select(*(known[name] for name in shape.__annotations__))


_LISTED = _select(runs, schemas.RunRow)


def _one(conn: Connection, shape: type[T], run_id: int) -> T:
    found: list[T] = rows_of(conn, _select(runs, shape).where(runs.c.id == run_id))
    if not found:
        raise NotFoundError(f"there is no run {run_id}; `stabgap show EXPERIMENT` lists them.")
    return found[0]


def require(conn: Connection, run_id: int) -> schemas.RunRow:
    return _one(conn, schemas.RunRow, run_id)


def get(conn: Connection, run_id: int) -> schemas.RunDetails:
    def rows_in(table: Table, shape: type[T]) -> list[T]:
        query = _select(table, shape).where(table.c.run_id == run_id)
        return rows_of(conn, query.order_by(*table.primary_key))

    stored = _one(conn, schemas.StoredRun, run_id)
    return {
        **stored,
        **with_scores(conn, [stored])[0],
        "weights": sorted(files.weights(conn, run_id)),
        "attempts": rows_in(attempts, schemas.AttemptRow),
        "stages": rows_in(stages, schemas.TaskEnd),
        "analyses": rows_in(analyses, schemas.AnalysisRow),
    }


def page(
    conn: Connection,
    after: int = 0,
    limit: int | None = None,
    experiment_id: int | None = None,
    status: str | None = None,
) -> list[schemas.ListedRun]:
    query = _LISTED.where(runs.c.id > after).order_by(runs.c.id).limit(limit)
    if experiment_id is not None:
        query = query.where(runs.c.experiment_id == experiment_id)
    if status:
        query = query.where(runs.c.status == status)
    return with_scores(conn, rows_of(conn, query))


def measured_page(
    conn: Connection,
    shape: type[T],
    run_id: int,
    offset: int,
    limit: int,
    filters: Mapping[str, str | int | None],
) -> list[T]:
    """Return a run's rows of the table that has this shape. A filter of None is unset."""
    require(conn, run_id)
    table, names = _PAGED[shape]
    wanted = (table.c[key] == value for key, value in filters.items() if value is not None)
    # The two databases disagree on where NULL goes.
    order = [c.nulls_first() if c.nullable else c for c in map(table.c.__getitem__, names)]
    query = select(table).where(table.c.run_id == run_id, *wanted).order_by(*order)
    return rows_of(conn, query.offset(offset).limit(limit))


def result_rows(conn: Connection, experiment_id: int) -> list[schemas.Result]:
    query = select(results).where(results.c.experiment_id == experiment_id)
    return rows_of(conn, query.order_by(results.c.run_id, results.c.classifier))


def counts(conn: Connection) -> dict[str, dict[str, int]]:
    """Count the runs and the analyses in each status."""
    return {
        table.name: dict.fromkeys(STATUSES, 0)
        | dict(conn.execute(select(table.c.status, func.count()).group_by(table.c.status)).all())
        for table in JOB_TABLES
    }


def outcomes(conn: Connection) -> dict[str, int]:
    outcome = attempts.c.outcome
    query = select(outcome, func.count()).where(outcome.is_not(None)).group_by(outcome)
    return dict(conn.execute(query).all())


def next_in_line(conn: Connection, limit: int) -> list[schemas.ListedRun]:
    """Return the first queued runs, in the order in which they should start."""
    owner = queue.owner_of(runs)
    rank = func.row_number().over(partition_by=owner, order_by=(runs.c.priority.desc(), runs.c.id))
    ranked = select(runs.c.id, runs.c.priority, owner, rank.label("rank")).where(
        runs.c.status == QUEUED
    )
    line = ranked.subquery().c
    front = select(line.owner, line.id).where(line.rank <= limit)
    ids = queue.in_turn(conn, conn.execute(front.order_by(line.priority.desc(), line.id)).all())
    found = with_scores(conn, rows_of(conn, _LISTED.where(runs.c.id.in_(ids[:limit]))))
    return sorted(found, key=lambda run: ids.index(run["id"]))


def stored_weights(conn: Connection, run_id: int, task: int | None) -> tuple[int, str]:
    """Return a task, by default the last with weights, and the path of its weights."""
    run, stored = require(conn, run_id), files.weights(conn, run_id)
    if not stored:
        if is_command(conn.execute(select(runs.c.spec).filter_by(id=run_id)).scalar_one()):
            raise ConflictError(f"run {run_id} has no stored weights: a command keeps its own.")
        why = "it was imported without any" if run["imported"] else "its keep_weights was none"
        ended = run["imported"] or run["status"] == SUCCEEDED
        why = f"{why}, or they were pruned" if ended else "no task has ended"
        raise ConflictError(f"run {run_id} has no stored weights: {why}.")
    task = task or max(stored)
    if task not in stored:
        raise ConflictError(f"run {run_id} has weights for tasks {sorted(stored)}, not for {task}.")
    return task, stored[task]


def queue_analysis(
    conn: Connection,
    run_id: int,
    kinds: Sequence[str],
    options: Mapping[str, Any],
    reference_run_id: int | None,
    reference_task: int | None,
) -> schemas.AnalysisRow:
    """Queue analyses of a succeeded run, once the weights that they need are known to be there."""
    # Locked against a prune or a deletion, which would not yet see this analysis.
    read = select(runs.c.id).where(runs.c.id.in_([run_id, reference_run_id or run_id]))
    conn.execute(read.order_by(runs.c.id).with_for_update(read=True))
    require(conn, run_id)
    if reference_task and not reference_run_id:
        reference_run_id = run_id
    if reference_run_id and list(kinds) != ["cka"]:
        raise SpecError("reference_run_id", "only cka compares runs; ask for it alone.")
    for involved in dict.fromkeys([run_id, reference_run_id or run_id]):
        if (status := require(conn, involved)["status"]) != SUCCEEDED:
            raise ConflictError(f"run {involved} is {status}; analyse it once it has succeeded.")
    # Against another run any task's weights will do; alone, everything starts from the first's.
    stored_weights(conn, run_id, None)
    if reference_run_id:
        reference_task, _ = stored_weights(conn, reference_run_id, reference_task)
    elif 1 not in files.weights(conn, run_id):
        raise ConflictError(
            f"run {run_id} kept only its last weights; use keep_weights: all, and no prune."
        )
    spec = conn.execute(select(runs.c.spec).where(runs.c.id == run_id)).scalar_one()
    merged = build(AnalysisOptions, {**spec.get("analysis_options", {}), **options}, "options")
    asked = {"kinds": list(kinds), "options": merged.model_dump(mode="json")}
    reference = {"reference_run_id": reference_run_id, "reference_task": reference_task}
    made = analyses.c.id == add_analysis(conn, run_id, asked | reference)
    queued = rows_of(conn, _select(analyses, schemas.AnalysisRow).where(made))
    return cast(schemas.AnalysisRow, queued[0])
