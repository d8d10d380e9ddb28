"""Which artifact files count. A file is kept for as long as `artifacts` names it."""

from collections.abc import Sequence
from typing import cast

from sqlalchemy import Connection, Integer, bindparam, delete, func, insert, select, update

from stabgap.runs.events import ArtifactData, Event
from stabgap.runs.state import RunState
from stabgap_service.db.database import clock, rows_of
from stabgap_service.store.schemas import Artifact
from stabgap_service.tables import artifacts, runs, sweeps

SHARED_FOLDER = "first-tasks"
_GRACE_SECONDS = 5
"""The time that an actor which is being ended has to stop writing."""

# These run for each checkpoint, and take longer to build than to run.
_RUN = bindparam("run", type_=Integer)
_FILES = select(artifacts).where(artifacts.c.run_id == _RUN).order_by(artifacts.c.position)
_FLAGS = select(runs.c.spec["keep_weights"].as_string(), runs.c.trained).where(runs.c.id == _RUN)
_LAST_POSITION = select(func.max(artifacts.c.position)).where(artifacts.c.run_id == _RUN)
_ADD = insert(artifacts).values(
    run_id=_RUN, position=func.coalesce(_LAST_POSITION.scalar_subquery(), 0) + 1
)


def run_folder(run_id: int) -> str:
    return f"run-{run_id}"


def attempt_folder(run_id: int, attempt: int) -> str:
    return f"{run_folder(run_id)}/attempt-{attempt}"


def listed(conn: Connection, run_id: int, kind: str | None = None) -> list[Artifact]:
    """Return a run's files, newest first."""
    query = select(artifacts).where(artifacts.c.run_id == run_id)
    query = query.where(artifacts.c.kind == kind) if kind else query
    return rows_of(conn, query.order_by(artifacts.c.position.desc()))


def weights(conn: Connection, run_id: int) -> dict[int, str]:
    return {row["task"]: row["path"] for row in listed(conn, run_id, "weights")}


def weights_files(conn: Connection, run_id: int) -> Sequence[ArtifactData]:
    return _load(conn, run_id).weights_files


def apply(conn: Connection, run_id: int, event: Event) -> RunState:
    """Apply an event to a run's stored state, and return the new state.

    The caller holds the run's row lock, and stores the run's status itself.
    """
    before = _load(conn, run_id)
    after = before.apply(event)
    if after.status == "succeeded":  # unlike a folder, the service never resumes such a run
        after = after.pruned("all")
    _save(conn, run_id, before, after)
    return after


def keep_only(conn: Connection, run_id: int, keep: str) -> list[int]:
    """Keep "all", the "last" or "none" of a run's weights. Return the others' sizes."""
    before = _load(conn, run_id)
    return [file["bytes"] for file in _save(conn, run_id, before, before.pruned(keep))]


def sweep_later(
    conn: Connection, places: Sequence[tuple[int, str]], seconds: float = _GRACE_SECONDS
) -> None:
    """Have the janitor delete what does not count in each place: a run's id, and a path."""
    if places:
        rows = [{"run_id": run_id, "path": path} for run_id, path in places]
        conn.execute(insert(sweeps).values(due=clock() + seconds), rows)


def _load(conn: Connection, run_id: int) -> RunState:
    keep_weights, trained = conn.execute(_FLAGS, {"run": run_id}).one()
    rows = conn.execute(_FILES, {"run": run_id})
    return RunState(keep_weights, tuple(cast(ArtifactData, row._asdict()) for row in rows), trained)


def _save(conn: Connection, run_id: int, before: RunState, after: RunState) -> list[ArtifactData]:
    """Store what changed, and return the files that no longer count."""
    if after.trained != before.trained:
        conn.execute(update(runs).where(runs.c.id == run_id).values(trained=after.trained))
    known, kept = ({file["path"] for file in state.files} for state in (before, after))
    for file in after.files:
        if file["path"] not in known:
            conn.execute(_ADD, {**file, "run": run_id})
    gone = [file for file in before.files if file["path"] not in kept]
    if paths := [file["path"] for file in gone]:
        conn.execute(delete(artifacts).filter_by(run_id=run_id).where(artifacts.c.path.in_(paths)))
        sweep_later(conn, [(run_id, path) for path in paths], seconds=0)
    return gone
