"""Which artifact files count. A file is kept for as long as `artifacts` names it."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, Connection, delete, func, insert, select

from stabgap.rows import ArtifactData
from stabgap_service.db.database import clock
from stabgap_service.db.rows import rows_of
from stabgap_service.store.shapes import Artifact
from stabgap_service.tables import artifacts, runs, sweeps

SHARED_FOLDER = "first-tasks"
_CHECKPOINTS_KEPT = 2
_GRACE_SECONDS = 5
"""For an actor that is being ended to stop writing."""


def run_folder(run_id: int) -> str:
    return f"run-{run_id}"


def attempt_folder(run_id: int, attempt: int) -> str:
    return f"{run_folder(run_id)}/attempt-{attempt}"


def listed(conn: Connection, run_id: int, kind: str | None = None) -> list[Artifact]:
    """Newest first."""
    query = select(artifacts).where(artifacts.c.run_id == run_id)
    query = query.where(artifacts.c.kind == kind) if kind else query
    return rows_of(conn, query.order_by(artifacts.c.position.desc()))


def weights(conn: Connection, run_id: int) -> dict[int, str]:
    return {row["task"]: row["path"] for row in listed(conn, run_id, "weights")}


def weights_files(conn: Connection, run_id: int) -> list[Artifact]:
    """Oldest first, with the file of frozen weights that they need, if there is one."""
    rows = [row for row in listed(conn, run_id)[::-1] if row["kind"] != "checkpoint"]
    return rows if any(row["kind"] == "weights" for row in rows) else []


def record(conn: Connection, run_id: int, artifact: ArtifactData) -> None:
    own = artifacts.c.run_id == run_id
    position = (conn.scalar(select(func.max(artifacts.c.position)).where(own)) or 0) + 1
    conn.execute(insert(artifacts), {**artifact, "run_id": run_id, "position": position})
    if old := [row["path"] for row in listed(conn, run_id, "checkpoint")[_CHECKPOINTS_KEPT:]]:
        retire(conn, run_id, artifacts.c.path.in_(old))


def retire(conn: Connection, run_id: int, which: ColumnElement[bool]) -> list[int]:
    """The sizes of the files that no longer count."""
    statement = delete(artifacts).where(artifacts.c.run_id == run_id, which)
    gone = conn.execute(statement.returning(artifacts.c.path, artifacts.c.bytes)).all()
    sweep_later(conn, [(run_id, path) for path, _ in gone], seconds=0)
    return [size for _, size in gone]


def keep_only_wanted(conn: Connection, run_id: int) -> None:
    """A finished run needs no checkpoint, and only the weights that its spec keeps."""
    spec = conn.execute(select(runs.c.spec).where(runs.c.id == run_id)).scalar_one()
    keep_only(conn, run_id, spec["keep_weights"])


def keep_only(conn: Connection, run_id: int, keep: str) -> list[int]:
    stored = weights(conn, run_id)
    tasks = {"all": list(stored), "last": sorted(stored)[-1:], "none": []}[keep]
    kept = [stored[task] for task in tasks]
    kept += [row["path"] for row in listed(conn, run_id, "frozen") if kept]
    return retire(conn, run_id, artifacts.c.path.not_in(kept))


def sweep_later(
    conn: Connection, places: Sequence[tuple[int, str]], seconds: float = _GRACE_SECONDS
) -> None:
    """Each place is a run's id, and a file or folder of that run."""
    if places:
        rows = [{"run_id": run_id, "path": path} for run_id, path in places]
        conn.execute(insert(sweeps).values(due=clock() + seconds), rows)
