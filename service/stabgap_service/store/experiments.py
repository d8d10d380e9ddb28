"""Finding, reading, editing, pruning and deleting experiments."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, cast

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    case,
    delete,
    exists,
    func,
    or_,
    select,
    update,
)

from stabgap.errors import SpecError
from stabgap.spec.expand import tuning_of
from stabgap.spec.parse import Document
from stabgap_service.db.database import rows_of
from stabgap_service.errors import ConflictError, NotFoundError
from stabgap_service.store import code, files, jobs, schemas
from stabgap_service.tables import (
    ACTIVE,
    CANCELLED,
    FAILED,
    INCOMPLETE,
    PAUSED,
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


def tuning_classifier(posted: Document) -> str | None:
    """Return a posted spec's `tuning.classifier`."""
    with suppress(SpecError):  # an imported experiment's spec need not be a whole one
        return tuning_of(posted).classifier
    return None


def lock(conn: Connection, experiment_id: int) -> None:
    """Lock an experiment against others who add runs, until the transaction ends."""
    edit(conn, experiment_id, {"name": experiments.c.name})
    require(conn, experiment_id)


def edit(conn: Connection, experiment_id: int, values: Mapping[str, Any]) -> None:
    if values:
        conn.execute(update(experiments).filter_by(id=experiment_id).values(values))


def edit_unless_changed(
    conn: Connection, experiment_id: int, values: Mapping[str, Any], seen: Mapping[str, Any]
) -> None:
    """Edit an experiment, unless that would overwrite a value other than the one in `seen`."""
    lock(conn, experiment_id)
    present: Mapping[str, Any] = require(conn, experiment_id)
    compared = [field for field in values if field in seen]
    # A field that has its new value already may have got it from this request, sent twice.
    if changed := [name for name in compared if present[name] not in (seen[name], values[name])]:
        raise ConflictError(
            f"the {' and '.join(changed)} of experiment {experiment_id} changed meanwhile, so "
            "nothing was saved."
        )
    edit(conn, experiment_id, values)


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
    *,
    search: str | None = None,
    owner: str | None = None,
    tags: Sequence[str] = (),
) -> list[schemas.ListedExperiment]:
    """List the experiments that match a search, an owner and every tag, newest first."""
    query = select(*_NAMED).order_by(experiments.c.id.desc())
    if before is not None:
        query = query.where(experiments.c.id < before)
    if owner:
        query = query.where(experiments.c.owner == owner)
    named: list[schemas.ExperimentName] = rows_of(
        conn, query if search or tags else query.limit(limit)
    )
    matches = _matcher(conn, search or "")
    wanted = (row for row in named if set(tags) <= set(row["tags"]) and matches(row))
    found = list(islice(wanted, limit))
    tallies = _tallies(conn, [row["id"] for row in found])
    return [{**row, **tallies[row["id"]]} for row in found]


def _matcher(conn: Connection, search: str) -> Callable[[schemas.ExperimentName], bool]:
    """Return a test of whether an experiment matches a search.

    It is not SQL, since SQLite folds the case of ASCII alone, and PostgreSQL that of its locale.
    """
    if not search:
        return lambda _: True
    sought = _folded(search)
    used = conn.execute(select(*runs.c["experiment_id", "method", "dataset"]).distinct())
    trained = {number for number, *names in used if any(sought in _folded(n) for n in names)}

    def matches(experiment: schemas.ExperimentName) -> bool:
        if experiment["id"] in trained or str(experiment["id"]) == search.removeprefix("#"):
            return True
        texts = [experiment["name"], experiment["notes"], experiment["owner"], *experiment["tags"]]
        return any(sought in _folded(text) for text in texts if text)

    return matches


def _folded(text: str) -> str:
    """Make texts equal that differ only in case, or in how their letters are composed."""
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    # Turkish pairs i with a dotted capital, and I with a dotless i.
    return folded.replace("i\u0307", "i").replace("\u0131", "i")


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
    # What is under way comes first, and then the worst ending. Being halved is no failure.
    telling = (RUNNING, QUEUED, PAUSED, FAILED, CANCELLED, INCOMPLETE)
    status = next((name for name in telling if counts[name]), SUCCEEDED)
    return {
        "counts": cast(schemas.StatusCounts, {name: counts[name] for name in STATUSES}),
        "status": status,
        "fraction": (counts.total() - active + partly_done) / counts.total(),
    }
