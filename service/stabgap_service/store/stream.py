"""A run's event stream. Ids come from a counter on the run, so they appear in order."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, insert, select, update

from stabgap.events import Row
from stabgap_service.db.database import now
from stabgap_service.db.rows import rows_of
from stabgap_service.tables import events, runs


def append(conn: Connection, run_id: int, items: Sequence[tuple[str, dict[str, Any]]]) -> None:
    if not items:
        return
    position = runs.c.stream_position
    advance = update(runs).where(runs.c.id == run_id).values(stream_position=position + len(items))
    first = conn.execute(advance.returning(position)).scalar_one() - len(items) + 1
    conn.execute(
        insert(events).values(created_at=now()),
        [
            {"run_id": run_id, "id": n, "kind": k, "data": d}
            for n, (k, d) in enumerate(items, first)
        ],
    )


def after(
    conn: Connection, run_id: int, cursor: int, limit: int, kinds: Sequence[str] = ()
) -> list[Row]:
    query = select(events).where(events.c.run_id == run_id, events.c.id > cursor)
    query = query.where(events.c.kind.in_(kinds)) if kinds else query
    return rows_of(conn, query.order_by(events.c.id).limit(limit))


def log_lines(conn: Connection, run_id: int, cursor: int, limit: int) -> list[Row]:
    """The events that are meant for people."""
    return [
        {"id": row["id"], "run_id": run_id, "time": row["created_at"]}
        | _line(row["kind"], row["data"])
        for row in after(conn, run_id, cursor, limit, ("log", "status", "waiting", "stage"))
    ]


def _line(kind: str, data: Row) -> Row:
    level, reason = "info", data.get("reason")
    match kind:
        case "log":
            return data
        case "waiting":
            level, message = ("warning", reason) if reason else ("info", "Going on.")
        case "stage":
            stage = data["stages"][0]
            message = (
                f"Task {stage['task']} ended after {stage['train_seconds']:.1f} s of training and "
                f"{stage['eval_seconds']:.1f} s of evaluation."
            )
        case _ if data["status"] == "running":
            message = f"Attempt {data['attempt']} started."
        case _:
            level = "error" if data["status"] == "failed" else "warning" if reason else "info"
            message = data["status"].capitalize() + (f": {reason}" if reason else ".")
    return {"level": level, "message": message}
