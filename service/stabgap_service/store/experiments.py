"""Finding, reading, editing, pruning and deleting experiments."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, cast

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Text,
    case,
    column,
    delete,
    exists,
    func,
    or_,
    select,
    update,
)

from stabgap_service.db.database import rows_of
from stabgap_service.errors import ConflictError, NotFoundError
from stabgap_service.store import code, files, jobs, schemas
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
    artifacts,
    experiments,
    runs,
)

_NAMED = [experiments.c[name] for name in schemas.ExperimentName.__annotations__]
_POSTED = [experiments.c[name] for name in schemas.PostedExperiment.__annotations__]


def is_imported(conn: Connection, experiment_id: int) -> bool:
    imported = exists().where(runs.c.experiment_id == experiment_id, runs.c.imported)
    return bool(conn.scalar(select(imported)))


def lock(conn: Connection, experiment_id: int) -> None:
    """Lock an experiment against others who add runs, until the transaction ends."""
    edit(conn, experiment_id, {"name": experiments.c.name})
    require(conn, experiment_id)


def edit(conn: Connection, experiment_id: int, values: Mapping[str, Any]) -> None:
    if values:
        conn.execute(update(experiments).filter_by(id=experiment_id).values(values))


def remove(conn: Connection, experiment_id: int) -> list[int]:
    """Delete an experiment's rows, and return the runs whose files are marked for deletion."""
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


def usage(conn: Connection) -> list[schemas.Usage]:
    """Return how much of the artifact store each experiment takes, largest first."""

    def total(which: ColumnElement[bool], name: str) -> ColumnElement[int]:
        return func.sum(case((which, artifacts.c.bytes), else_=0)).cast(BigInteger).label(name)

    experiment, resumes = experiments.c, artifacts.c.kind == "checkpoint"
    sizes = total(~resumes, "weights_bytes"), total(resumes, "checkpoint_bytes")
    query = select(experiment.id, experiment.name, experiment.owner, *sizes)
    query = query.select_from(artifacts.join(runs).join(experiments)).group_by(experiment.id)
    return rows_of(conn, query.order_by(func.sum(artifacts.c.bytes).desc(), experiment.id))


def prune(conn: Connection, experiment_id: int, keep: str) -> list[int]:
    """Drop succeeded runs' weights, and return their sizes. Other runs need theirs to resume."""
    require(conn, experiment_id)
    done = (runs.c.experiment_id == experiment_id, runs.c.status == SUCCEEDED)
    # This update changes nothing, but locks them, against an import that replaces one.
    ids = conn.scalars(
        update(runs).where(*done).values(seed=runs.c.seed).returning(runs.c.id)
    ).all()
    pruned = select(runs.c.id).where(*done)
    reads = or_(analyses.c.run_id.in_(pruned), analyses.c.reference_run_id.in_(pruned))
    waiting = select(analyses.c.run_id).where(reads, analyses.c.status.in_([QUEUED, RUNNING]))
    if run_id := conn.scalar(waiting):
        raise ConflictError(
            f"an analysis of run {run_id} needs these weights; wait for it, or cancel it."
        )
    return [size for run in ids for size in files.keep_only(conn, run, keep)]


def require(conn: Connection, experiment_id: int) -> schemas.PostedExperiment:
    query = select(*_POSTED).where(experiments.c.id == experiment_id)
    if not (found := rows_of(conn, query)):
        raise NotFoundError(f"there is no experiment {experiment_id}; `stabgap list` shows them.")
    return cast(schemas.PostedExperiment, found[0])


def get(conn: Connection, experiment_id: int) -> schemas.ExperimentDetails:
    return {**require(conn, experiment_id), **_tallies(conn, [experiment_id])[experiment_id]}


def page(
    conn: Connection,
    before: int | None,
    limit: int,
    conditions: Sequence[ColumnElement[bool]] = (),
) -> list[schemas.ListedExperiment]:
    """List the experiments that meet the conditions, which `filters` makes, newest first."""
    query = select(*_NAMED).where(*conditions).order_by(experiments.c.id.desc()).limit(limit)
    if before is not None:
        query = query.where(experiments.c.id < before)
    named: list[schemas.ExperimentName] = rows_of(conn, query)
    tallies = _tallies(conn, [row["id"] for row in named])
    return [{**row, **tallies[row["id"]]} for row in named]


def _tallies(conn: Connection, ids: Sequence[int]) -> dict[int, schemas.Tally]:
    counts: dict[int, Counter[str]] = defaultdict(Counter)
    wanted, keys = runs.c.experiment_id.in_(ids), (runs.c.experiment_id, runs.c.status)
    counted = select(*keys, func.count()).where(wanted).group_by(*keys)
    for experiment_id, status, count in conn.execute(counted):
        counts[experiment_id][status] = count
    partly_done: dict[int, float] = defaultdict(float)
    begun = select(runs.c.experiment_id, runs.c.progress).where(wanted, runs.c.status == RUNNING)
    for experiment_id, progress in conn.execute(begun):
        partly_done[experiment_id] += progress["fraction"] if progress else 0
    return {number: _tally(counts[number], partly_done[number]) for number in ids}


def _tally(counts: Counter[str], partly_done: float) -> schemas.Tally:
    active = sum(counts[status] for status in ACTIVE)
    if active:
        status = QUEUED if counts[QUEUED] == counts.total() else RUNNING
    else:  # the worst ending of any run; being halved is no failure
        status = next((end for end in (FAILED, CANCELLED, INCOMPLETE) if counts[end]), SUCCEEDED)
    return {
        "counts": cast(schemas.StatusCounts, {name: counts[name] for name in STATUSES}),
        "status": status,
        "fraction": (counts.total() - active + partly_done) / counts.total(),
    }


def filters(
    conn: Connection, search: str | None, owner: str | None, tags: Sequence[str]
) -> list[ColumnElement[bool]]:
    """Return the conditions that select experiments by a search, an owner and tags."""
    found: list[ColumnElement[bool]] = [exists().where(_each_tag(conn) == tag) for tag in tags]
    if search:
        found.append(_matches(conn, search))
    if owner:
        found.append(experiments.c.owner == owner)
    return found


def _each_tag(conn: Connection) -> ColumnElement[str]:
    """Unpack the tags as text, since SQLite's JSON escapes every letter beyond ASCII."""
    items = func.json_each if conn.dialect.name == "sqlite" else func.jsonb_array_elements_text
    return items(experiments.c.tags).table_valued(column("value", Text)).c.value


def _matches(conn: Connection, search: str) -> ColumnElement[bool]:
    def within(*fields: ColumnElement[str]) -> ColumnElement[bool]:
        return or_(*(field.icontains(search, autoescape=True) for field in fields))

    trained = select(runs.c.experiment_id).where(within(runs.c.method, runs.c.dataset))
    named = within(*experiments.c["name", "notes", "owner"])
    tagged = exists().where(within(_each_tag(conn)))
    numbered = experiments.c.id.cast(Text) == search.removeprefix("#")
    return or_(named, tagged, numbered, experiments.c.id.in_(trained))
