"""The life of a run or an analysis. Each change is one guarded statement, so the first wins."""

import secrets
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, and_, func, insert, select, update

from stabgap.events import ENDED
from stabgap_service.db.database import clock, now
from stabgap_service.settings import Settings
from stabgap_service.store import files, leader, stream
from stabgap_service.tables import (
    CANCELLED,
    FAILED,
    QUEUED,
    RUNNING,
    SUCCEEDED,
    analyses,
    attempts,
    runs,
)

JOB_TABLES = (runs, analyses)
_LONGEST_BACKOFF = 300


class ClaimLostError(Exception):
    """The job was cancelled, deleted or given to another attempt, or this leader was replaced."""


@dataclass(frozen=True)
class Claim:
    """One attempt's right to write."""

    table: Table
    id: int
    run_id: int
    attempt: int
    fence: str
    actor: str

    def held_by(self, holder: str) -> ColumnElement[bool]:
        own = self.table.c
        return and_(own.id == self.id, own.fence == self.fence, leader.leads(holder))


def run_id_of(table: Table) -> ColumnElement[int]:
    return (table.c.id if table is runs else table.c.run_id).label("of_run")


def claim(
    conn: Connection, holder: str, table: Table, job_id: int, actor: str, threads: int
) -> Claim | None:
    fence, own = secrets.token_hex(8), table.c
    row = conn.execute(
        update(table)
        .where(own.id == job_id, own.status == QUEUED, leader.leads(holder))
        .values(status=RUNNING, reason=None, attempt=own.attempt + 1, fence=fence, actor=actor)
        .values(last_event=0, started_at=func.coalesce(own.started_at, now()))
        .values(threads=func.coalesce(own.threads, threads))
        .returning(own.attempt, run_id_of(table))
    ).first()
    if row is None:
        return None
    if table is runs:
        conn.execute(insert(attempts).values(run_id=job_id, number=row.attempt, started_at=now()))
    _announce(conn, table, job_id, row.of_run, RUNNING, None, row.attempt)
    return Claim(table, job_id, row.of_run, row.attempt, fence, actor)


def running(conn: Connection) -> list[Claim]:
    return [
        Claim(table, *row)
        for table in JOB_TABLES
        for row in conn.execute(
            select(
                table.c.id, run_id_of(table), table.c.attempt, table.c.fence, table.c.actor
            ).where(table.c.status == RUNNING)
        )
    ]


def succeed(conn: Connection, holder: str, held: Claim) -> None:
    _close(conn, holder, held, SUCCEEDED, None, SUCCEEDED)
    if held.table is runs:
        files.keep_only_wanted(conn, held.id)


def fail(conn: Connection, holder: str, held: Claim, reason: str, trace: str | None = None) -> None:
    _close(conn, holder, held, FAILED, reason, FAILED, traceback=trace)


def interrupt(conn: Connection, holder: str, held: Claim) -> None:
    """The service is stopping, which costs the job no retry."""
    reason = "the service stopped; this resumes when it starts again"
    _close(conn, holder, held, QUEUED, reason, "interrupted")


def lose(conn: Connection, holder: str, held: Claim, cause: str, settings: Settings) -> None:
    """The attempt died through no fault of the job: try again later, up to a limit."""
    own = held.table.c
    count = update(held.table).where(held.held_by(holder)).values(failures=own.failures + 1)
    failures = conn.scalar(count.returning(own.failures))
    if failures is None:
        raise ClaimLostError
    if failures > settings.max_retries:
        reason = f"{cause}; gave up after {failures} attempts without progress. `retry` resumes it."
        _close(conn, holder, held, FAILED, reason, "lost")
    else:
        wait = min(settings.retry_seconds * 2 ** min(failures - 1, 30), _LONGEST_BACKOFF)
        reason = f"{cause}; retry {failures} of {settings.max_retries}"
        _close(conn, holder, held, QUEUED, reason, "lost", not_before=clock() + wait)


def cancel(conn: Connection, table: Table, which: ColumnElement[bool]) -> int:
    waiting = and_(which, table.c.status.in_([QUEUED, RUNNING]))
    return _move(conn, table, waiting, CANCELLED, "cancelled on request", CANCELLED)


def retry(conn: Connection, table: Table, which: ColumnElement[bool]) -> int:
    stopped = and_(which, table.c.status.in_([FAILED, CANCELLED]))
    return _move(conn, table, stopped, QUEUED, None, None, failures=0, not_before=0, traceback=None)


def _close(
    conn: Connection,
    holder: str,
    held: Claim,
    status: str,
    reason: str | None,
    outcome: str,
    **values: Any,
) -> None:
    if not _move(conn, held.table, held.held_by(holder), status, reason, outcome, **values):
        raise ClaimLostError


def _move(
    conn: Connection,
    table: Table,
    guard: ColumnElement[bool],
    status: str,
    reason: str | None,
    outcome: str | None,
    **values: Any,
) -> int:
    moved = conn.execute(
        update(table)
        .where(guard)
        .values(status=status, reason=reason, fence=None, actor=None, **values)
        .values(finished_at=now() if status in ENDED else None)
        .returning(table.c.id, run_id_of(table), table.c.attempt)
    ).all()
    for job_id, run_id, attempt in moved:
        if table is runs and attempt and outcome:
            open_attempt = (attempts.c.run_id == run_id, attempts.c.outcome.is_(None))
            ending = {"outcome": outcome, "reason": reason, "finished_at": now()}
            conn.execute(update(attempts).where(*open_attempt).values(ending))
            files.sweep_later(conn, run_id, files.attempt_folder(run_id, attempt))
        _announce(conn, table, job_id, run_id, status, reason, attempt)
        if trace := values.get("traceback"):
            stream.append(conn, run_id, [("log", {"level": "error", "message": trace.rstrip()})])
    return len(moved)


def _announce(
    conn: Connection,
    table: Table,
    job_id: int,
    run_id: int,
    status: str,
    reason: str | None,
    attempt: int,
) -> None:
    if table is runs:
        stream.append(
            conn, run_id, [("status", {"status": status, "reason": reason, "attempt": attempt})]
        )
    else:
        message = f"Analysis {job_id} is {status}" + (f": {reason}" if reason else ".")
        level = "error" if status == FAILED else "info"
        stream.append(conn, run_id, [("log", {"level": level, "message": message})])
