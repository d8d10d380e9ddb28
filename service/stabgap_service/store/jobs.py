"""The life of a run or an analysis. Each change is one guarded statement, so the first wins."""

import secrets
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, and_, func, insert, select, update

from stabgap_service.db.database import clock, now
from stabgap_service.reasons import Code, Reason, columns
from stabgap_service.settings import Settings
from stabgap_service.store import files, leader, stream
from stabgap_service.tables import (
    ACTIVE,
    CANCELLED,
    FAILED,
    HALVED,
    PAUSED,
    QUEUED,
    RUNNING,
    SUCCEEDED,
    analyses,
    artifacts,
    attempts,
    experiments,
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


def of_its_experiment(table: Table, name: str) -> ColumnElement[Any]:
    """A column of `experiments`, for a query of `runs` or of `analyses`."""
    query = select(experiments.c[name]).where(experiments.c.id == runs.c.experiment_id)
    query = query if table is runs else query.where(runs.c.id == table.c.run_id)
    return query.correlate(table).label(name)


def claim(
    conn: Connection, holder: str, table: Table, job_id: int, actor: str, threads: int
) -> Claim | None:
    fence, own = secrets.token_hex(8), table.c
    row = conn.execute(
        update(table)
        .where(own.id == job_id, own.status == QUEUED, leader.leads(holder))
        .values(status=RUNNING, attempt=own.attempt + 1, fence=fence, actor=actor, **columns(None))
        .values(last_event=0, started_at=func.coalesce(own.started_at, now()))
        .values(threads=func.coalesce(own.threads, threads))
        .returning(own.attempt, run_id_of(table))
    ).first()
    if row is None:
        return None
    if table is runs:
        conn.execute(insert(attempts).values(run_id=job_id, number=row.attempt, started_at=now()))
    stream.append(conn, row.of_run, [_news(table, job_id, RUNNING, None, row.attempt)])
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


def fail(conn: Connection, holder: str, held: Claim, cause: str, trace: str | None = None) -> None:
    _give_up(conn, holder, held, Reason(Code.ERROR, cause), FAILED, trace)


def interrupt(
    conn: Connection,
    holder: str,
    held: Claim,
    why: str = "the service stopped; this resumes when it starts again",
) -> None:
    """An end that was to be expected, which costs the job no retry."""
    _close(conn, holder, held, QUEUED, Reason(Code.INTERRUPTED, why), "interrupted")


def pause(conn: Connection, holder: str, held: Claim) -> None:
    """It has reached its `until_task`, and waits for `go_on` or `halve`."""
    reason = Reason(Code.COMPARING, "waiting for the rest of its sweep, to be compared with them")
    _close(conn, holder, held, PAUSED, reason, PAUSED)


def go_on(conn: Connection, ids: list[int], until_task: int | None) -> None:
    paused = and_(runs.c.id.in_(ids), runs.c.status == PAUSED)
    _move(conn, runs, paused, QUEUED, None, None, until_task=until_task)
    # A failed seed counts against its variant at the next comparison too.
    failed = update(runs).where(runs.c.id.in_(ids), runs.c.status == FAILED)
    conn.execute(failed.values(until_task=until_task))


def halve(conn: Connection, ids: list[int], why: str) -> None:
    paused = and_(runs.c.id.in_(ids), runs.c.status == PAUSED)
    _move(conn, runs, paused, HALVED, Reason(Code.HALVED, why), None, until_task=None)


def lose(conn: Connection, holder: str, held: Claim, cause: str, settings: Settings) -> None:
    """The attempt died through no fault of the job: try again later, up to a limit."""
    own = held.table.c
    count = update(held.table).where(held.held_by(holder)).values(failures=own.failures + 1)
    failures = conn.scalar(count.returning(own.failures))
    if failures is None:
        raise ClaimLostError
    if failures > settings.max_retries:
        text = f"{cause}; gave up after {failures} attempts without progress."
        _give_up(conn, holder, held, Reason(Code.GAVE_UP, text), "lost", None)
    else:
        wait = min(settings.retry_seconds * 2 ** min(failures - 1, 30), _LONGEST_BACKOFF)
        reason = Reason(Code.RETRYING, f"{cause}; retry {failures} of {settings.max_retries}")
        _close(conn, holder, held, QUEUED, reason, "lost", not_before=clock() + wait)


def cancel(
    conn: Connection, table: Table, which: ColumnElement[bool], why: str = "cancelled on request"
) -> int:
    waiting = and_(which, table.c.status.in_(ACTIVE))
    reason = Reason(Code.CANCELLED, why)
    return _move(conn, table, waiting, CANCELLED, reason, CANCELLED)


def retry(conn: Connection, which: ColumnElement[bool]) -> int:
    stopped = and_(which, ~runs.c.imported, runs.c.status.in_([FAILED, CANCELLED, HALVED]))
    return _move(conn, runs, stopped, QUEUED, None, None, failures=0, not_before=0, traceback=None)


def add_analysis(conn: Connection, run_id: int, asked: Mapping[str, Any]) -> int:
    """Queue one, with its run's priority and resources."""
    inherited = select(*runs.c["priority", "cpus", "cpus_auto", "gpus", "threads"])
    values = conn.execute(inherited.where(runs.c.id == run_id)).one()._asdict() | dict(asked)
    queued = insert(analyses).values(run_id=run_id, status=QUEUED, created_at=now(), **values)
    analysis_id: int = conn.execute(queued.returning(analyses.c.id)).scalar_one()
    return analysis_id


def record_failed_analysis(
    conn: Connection, run_id: int, reason: Reason, trace: str | None
) -> None:
    """The spec's own analyses failed. Every weights file stays, so that they can run again."""
    spec = conn.execute(select(runs.c.spec).where(runs.c.id == run_id)).scalar_one()
    asked = {"kinds": spec["analysis"], "options": spec["analysis_options"]}
    made = analyses.c.id == add_analysis(conn, run_id, asked)
    _move(conn, analyses, made, FAILED, reason, None, traceback=trace, attempt=1)
    files.retire(conn, run_id, artifacts.c.kind == "checkpoint")


def _give_up(
    conn: Connection, holder: str, held: Claim, reason: Reason, outcome: str, trace: str | None
) -> None:
    if held.table is runs and conn.scalar(select(runs.c.trained).where(held.held_by(holder))):
        # Before the status, at which a follower of the stream stops. If the claim is lost
        # meanwhile, closing raises and undoes this too.
        record_failed_analysis(conn, held.id, reason, trace)
        _close(conn, holder, held, SUCCEEDED, None, SUCCEEDED)
        return
    if held.table is runs and reason.code is Code.GAVE_UP:
        reason = Reason(reason.code, f"{reason.text} `retry` resumes it.")
    _close(conn, holder, held, FAILED, reason, outcome, traceback=trace)


def _close(
    conn: Connection,
    holder: str,
    held: Claim,
    status: str,
    reason: Reason | None,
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
    reason: Reason | None,
    outcome: str | None,
    **values: Any,
) -> int:
    """In a few statements, however many jobs match."""
    moved = conn.execute(
        update(table)
        .where(guard)
        .values(status=status, fence=None, actor=None, **columns(reason), **values)
        .values(finished_at=None if status in ACTIVE else now())
        .returning(table.c.id, run_id_of(table), table.c.attempt)
    ).all()
    if table is runs and outcome:
        tried = {run_id: attempt for _, run_id, attempt in moved if attempt}
        _end_attempts(conn, tried, outcome, reason)
    news: dict[int, list[stream.Item]] = defaultdict(list)
    for job_id, run_id, attempt in moved:
        news[run_id].append(_news(table, job_id, status, reason, attempt))
        if trace := values.get("traceback"):
            news[run_id].append(("log", {"level": "error", "message": trace.rstrip()}))
    stream.append_to_many(conn, news)
    return len(moved)


def _end_attempts(
    conn: Connection, numbers: dict[int, int], outcome: str, reason: Reason | None
) -> None:
    if numbers:
        still_open = (attempts.c.run_id.in_(numbers), attempts.c.outcome.is_(None))
        ending = {"outcome": outcome, "reason": reason and reason.text, "finished_at": now()}
        conn.execute(update(attempts).where(*still_open).values(ending))
        files.sweep_later(conn, [(run, files.attempt_folder(run, n)) for run, n in numbers.items()])


def _news(
    table: Table, job_id: int, status: str, reason: Reason | None, attempt: int
) -> stream.Item:
    if table is runs:
        return "status", {"status": status, **columns(reason), "attempt": attempt}
    message = f"Analysis {job_id} is {status}" + (f": {reason.text}" if reason else ".")
    return "log", {"level": "error" if status == FAILED else "info", "message": message}
