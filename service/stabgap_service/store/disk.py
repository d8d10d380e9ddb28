"""How much of the artifact store each experiment takes, and giving some of it back."""

from sqlalchemy import BigInteger, ColumnElement, Connection, case, func, or_, select, update
from typing_extensions import TypedDict

from stabgap_service.db.database import rows_of
from stabgap_service.errors import ConflictError
from stabgap_service.store import experiments as experiment_store
from stabgap_service.store import files
from stabgap_service.tables import (
    QUEUED,
    RUNNING,
    SUCCEEDED,
    analyses,
    artifacts,
    experiments,
    runs,
)


class Usage(TypedDict):
    id: int
    name: str
    owner: str | None
    weights_bytes: int
    checkpoint_bytes: int


def usage(conn: Connection) -> list[Usage]:
    def total(which: ColumnElement[bool], name: str) -> ColumnElement[int]:
        return func.sum(case((which, artifacts.c.bytes), else_=0)).cast(BigInteger).label(name)

    experiment, resumes = experiments.c, artifacts.c.kind == "checkpoint"
    sizes = total(~resumes, "weights_bytes"), total(resumes, "checkpoint_bytes")
    query = select(experiment.id, experiment.name, experiment.owner, *sizes)
    query = query.select_from(artifacts.join(runs).join(experiments)).group_by(experiment.id)
    return rows_of(conn, query.order_by(func.sum(artifacts.c.bytes).desc(), experiment.id))


def prune(conn: Connection, experiment_id: int, keep: str) -> list[int]:
    """Drop succeeded runs' weights, and return their sizes. Other runs need theirs to resume."""
    experiment_store.require(conn, experiment_id)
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
