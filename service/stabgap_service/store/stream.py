"""A run's event stream. Ids come from a counter on the run, so they appear in order."""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, insert, select, update

from stabgap.runs.events import Level, LogData
from stabgap_service.db.database import now, rows_of
from stabgap_service.store.schemas import LogLine, StoredEvent
from stabgap_service.tables import events, runs

Item = tuple[str, Mapping[str, Any]]
"""An event's kind and data."""


def append(conn: Connection, run_id: int, items: Sequence[Item]) -> None:
    append_to_many(conn, {run_id: items})


def append_to_many(conn: Connection, items: Mapping[int, Sequence[Item]]) -> None:
    """Append each run's events, with one update for all the runs that get equally many."""
    position, rows = runs.c.stream_position, []
    for count in set(map(len, items.values())) - {0}:
        alike = runs.c.id.in_([run_id for run_id, new in items.items() if len(new) == count])
        advance = update(runs).where(alike).values(stream_position=position + count)
        rows += [
            {"run_id": run_id, "id": number, "kind": kind, "data": data}
            for run_id, last in conn.execute(advance.returning(runs.c.id, position))
            for number, (kind, data) in enumerate(items[run_id], last - count + 1)
        ]
    if rows:
        conn.execute(insert(events).values(created_at=now()), rows)


def after(
    conn: Connection, run_id: int, cursor: int, limit: int, kinds: Sequence[str] = ()
) -> list[StoredEvent]:
    query = select(events).where(events.c.run_id == run_id, events.c.id > cursor)
    query = query.where(events.c.kind.in_(kinds)) if kinds else query
    return rows_of(conn, query.order_by(events.c.id).limit(limit))


def log_lines(conn: Connection, run_id: int, cursor: int, limit: int) -> list[LogLine]:
    """Return the events that are meant for people, as lines of a log."""
    return [
        {"id": row["id"], "run_id": run_id, "time": row["created_at"], **_line(row)}
        for row in after(conn, run_id, cursor, limit, ("log", "status", "waiting", "stage"))
    ]


def _line(event: StoredEvent) -> LogData:
    data, reason = event["data"], event["data"].get("reason")
    level: Level = "info"
    match event["kind"]:
        case "log":
            level, message = data["level"], data["message"]
        case "waiting":
            level, message = ("warning", reason) if reason else ("info", "Going on.")
        case "stage":
            stage = data["stages"][0]
            spent = {"training": stage["train_seconds"], "evaluation": stage["eval_seconds"]}
            known = " and ".join(f"{s:.1f} s of {w}" for w, s in spent.items() if s is not None)
            message = f"Task {stage['task']} ended{known and ' after '}{known}."
        case _ if data["status"] == "running":
            message = f"Attempt {data['attempt']} started."
        case _:
            level = "error" if data["status"] == "failed" else "warning" if reason else "info"
            message = data["status"].capitalize() + (f": {reason}" if reason else ".")
    return {"level": level, "message": message}
