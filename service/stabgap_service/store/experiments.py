"""Reading, editing and deleting experiments."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, cast

from sqlalchemy import (
    ColumnElement,
    Connection,
    delete,
    func,
    select,
    update,
)

from stabgap_service.db.rows import rows_of
from stabgap_service.errors import NotFoundError
from stabgap_service.store import code, files, jobs, shapes
from stabgap_service.tables import (
    ACTIVE,
    CANCELLED,
    FAILED,
    INCOMPLETE,
    QUEUED,
    RUNNING,
    STATUSES,
    SUCCEEDED,
    analyses,
    experiments,
    runs,
)

_NAMED = [experiments.c[name] for name in shapes.ExperimentName.__annotations__]
_POSTED = [experiments.c[name] for name in shapes.PostedExperiment.__annotations__]


def is_imported(conn: Connection, experiment_id: int) -> bool:
    own = select(runs.c.id).where(runs.c.experiment_id == experiment_id, runs.c.imported)
    return bool(conn.scalar(select(own.exists())))


def lock(conn: Connection, experiment_id: int) -> None:
    """Hold its row against others who add runs, until the transaction ends."""
    edit(conn, experiment_id, {"name": experiments.c.name})


def edit(conn: Connection, experiment_id: int, values: Mapping[str, Any]) -> None:
    if values:
        conn.execute(update(experiments).filter_by(id=experiment_id).values(values))


def remove(conn: Connection, experiment_id: int) -> list[int]:
    """Delete its rows. Returns the runs that may have files, now marked for sweeping."""
    require(conn, experiment_id)
    gone = delete(runs).where(runs.c.experiment_id == experiment_id)
    rows = conn.execute(gone.returning(runs.c.id, runs.c.attempt, runs.c.imported)).all()
    # What others have computed against these runs stays; what is still to be computed cannot be.
    against = analyses.c.reference_run_id.in_([run.id for run in rows])
    jobs.cancel(conn, analyses, against, "the run that it compares against was deleted")
    run_ids = [run.id for run in rows if run.attempt or run.imported]
    conn.execute(delete(experiments).where(experiments.c.id == experiment_id))
    code.drop_unused(conn)
    files.sweep_later(conn, [(run_id, files.run_folder(run_id)) for run_id in run_ids])
    return run_ids


def require(conn: Connection, experiment_id: int) -> shapes.PostedExperiment:
    query = select(*_POSTED).where(experiments.c.id == experiment_id)
    if not (found := rows_of(conn, query)):
        raise NotFoundError(f"there is no experiment {experiment_id}; `stabgap list` shows them.")
    return cast(shapes.PostedExperiment, found[0])


def get(conn: Connection, experiment_id: int) -> shapes.Experiment:
    return {**require(conn, experiment_id), **_standings(conn, [experiment_id])[experiment_id]}


def page(
    conn: Connection,
    before: int | None,
    limit: int,
    filters: Sequence[ColumnElement[bool]] = (),
) -> list[shapes.ListedExperiment]:
    """Newest first."""
    query = select(*_NAMED).where(*filters).order_by(experiments.c.id.desc()).limit(limit)
    if before is not None:
        query = query.where(experiments.c.id < before)
    named: list[shapes.ExperimentName] = rows_of(conn, query)
    standings = _standings(conn, [row["id"] for row in named])
    return [{**row, **standings[row["id"]]} for row in named]


def _standings(conn: Connection, ids: Sequence[int]) -> dict[int, shapes.Standing]:
    counts: dict[int, Counter[str]] = defaultdict(Counter)
    wanted, keys = runs.c.experiment_id.in_(ids), (runs.c.experiment_id, runs.c.status)
    counted = select(*keys, func.count()).where(wanted).group_by(*keys)
    for experiment_id, status, count in conn.execute(counted):
        counts[experiment_id][status] = count
    partly_done: dict[int, float] = defaultdict(float)
    begun = select(runs.c.experiment_id, runs.c.progress).where(wanted, runs.c.status == RUNNING)
    for experiment_id, progress in conn.execute(begun):
        partly_done[experiment_id] += progress["fraction"] if progress else 0
    return {number: _standing(counts[number], partly_done[number]) for number in ids}


def _standing(counts: Counter[str], partly_done: float) -> shapes.Standing:
    active = sum(counts[status] for status in ACTIVE)
    if active:
        status = QUEUED if counts[QUEUED] == counts.total() else RUNNING
    else:  # the worst ending of any run; being halved is no failure
        status = next((end for end in (FAILED, CANCELLED, INCOMPLETE) if counts[end]), SUCCEEDED)
    return {
        "counts": cast(shapes.Counts, {name: counts[name] for name in STATUSES}),
        "status": status,
        "fraction": (counts.total() - active + partly_done) / counts.total(),
    }
