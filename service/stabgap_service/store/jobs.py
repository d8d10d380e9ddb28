"""The life of a job, which is a run or an analysis: claiming it, describing it and ending it.

Each change of state is one guarded statement, so the first of two that race wins.
"""

import secrets
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, and_, case, func, insert, select, update

from stabgap.runs.events import Event, Precision
from stabgap.training.job import Job
from stabgap_service.db.database import Database, clock, now
from stabgap_service.reasons import Code, Reason, columns
from stabgap_service.settings import Settings
from stabgap_service.store import code, files, leader, stream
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
    attempts,
    experiments,
    runs,
)

JOB_TABLES = (runs, analyses)
_LONGEST_BACKOFF = 300


class ClaimLostError(Exception):
    """The job was cancelled, deleted or given to another attempt, or this leader was replaced."""


@dataclass(frozen=True)
class ResourceRequest:
    """What a job asks for. `threads` is what its first attempt got, and None before that."""

    cpus: int
    cpus_auto: bool
    gpus: float | None
    threads: int | None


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
        """Return the condition that this attempt, and the dispatcher `holder`, are current."""
        job = self.table.c
        return and_(job.id == self.id, job.fence == self.fence, leader.leads(holder))


def run_id_of(table: Table) -> ColumnElement[int]:
    return (table.c.id if table is runs else table.c.run_id).label("of_run")


def of_its_experiment(table: Table, name: str) -> ColumnElement[Any]:
    """Select a column of `experiments`, within a query of `runs` or `analyses`."""
    query = select(experiments.c[name]).where(experiments.c.id == runs.c.experiment_id)
    query = query if table is runs else query.where(runs.c.id == table.c.run_id)
    return query.correlate(table).label(name)


def claim(
    conn: Connection, holder: str, table: Table, job_id: int, actor: str, threads: int
) -> Claim | None:
    """Start the next attempt of a queued job. Return None if another was quicker."""
    fence, job = secrets.token_hex(8), table.c
    row = conn.execute(
        update(table)
        .where(job.id == job_id, job.status == QUEUED, leader.leads(holder))
        .values(status=RUNNING, attempt=job.attempt + 1, fence=fence, actor=actor, **columns(None))
        .values(last_event=0, started_at=func.coalesce(job.started_at, now()))
        .values(threads=func.coalesce(job.threads, threads))
        .returning(job.attempt, run_id_of(table))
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


def position(conn: Connection, held: Claim) -> tuple[ResourceRequest, int] | None:
    """Return a running job's resources and its last stored event, or None if it has just ended."""
    job = held.table.c
    query = select(job.cpus, job.cpus_auto, job.gpus, job.threads, job.last_event)
    row = conn.execute(query.where(job.id == held.id, job.fence == held.fence)).first()
    return row and (ResourceRequest(*row[:4]), row.last_event)


def code_of(conn: Connection, held: Claim) -> str | None:
    """Return the digest of the stored code that the job runs."""
    query = select(of_its_experiment(runs, "code")).where(runs.c.id == held.run_id)
    digest: str | None = conn.scalar(query)
    return digest


def kept_precision(conn: Connection, run_id: int) -> Precision | None:
    """Return the precision of the run's first attempt, or else of another seed of its variant.

    It is None if none of them has started, or if the spec leaves the machine no choice.
    """
    run = conn.execute(
        select(*runs.c["experiment_id", "variant", "spec"]).filter_by(id=run_id)
    ).one()
    if run.spec.get("training", {}).get("precision") not in ("auto", "tf32"):
        return None
    # The first release recorded no precision, and chose fp32 on every CPU.
    used = func.coalesce(attempts.c.precision, case((attempts.c.device == "cpu", "fp32")))
    precision: Precision | None = conn.scalar(
        select(used)
        .join_from(attempts, runs)
        .where(runs.c.experiment_id == run.experiment_id, runs.c.variant == run.variant)
        .where(used.is_not(None))
        .order_by(runs.c.id != run_id, runs.c.id, attempts.c.number)
        .limit(1)
    )
    return precision


def describe(conn: Connection, database: Database, held: Claim) -> Job:
    """Return what an actor must know to start the job."""
    settings = database.settings
    spec = conn.execute(select(runs.c.spec).where(runs.c.id == held.run_id)).scalar_one()
    row = conn.execute(select(held.table).filter_by(id=held.id)).one()
    analysis = None
    if held.table is analyses:
        spec = spec | {"analysis_options": row.options}
        analysis = {"kinds": row.kinds, "reference": None}
        if other := row.reference_run_id:
            path = files.weights(conn, other)[row.reference_task]
            analysis["reference"] = {"run_id": other, "task": row.reference_task, "path": path}
    return Job(
        spec,
        data_root=str(settings.data_root),
        artifacts=database.artifact_root,
        folder=database.own_folder + files.attempt_folder(held.run_id, held.attempt),
        checkpoints=[row["path"] for row in files.listed(conn, held.run_id, "checkpoint")],
        weights=files.weights(conn, held.run_id),
        analysis=analysis,
        until_task=row.until_task if held.table is runs else None,
        plugins=settings.plugin_names,
        code=code.archive(conn, digest) if (digest := code_of(conn, held)) else None,
        threads=row.threads,
        precision=kept_precision(conn, held.run_id),
        patient=True,
        shared=database.own_folder + files.SHARED_FOLDER if settings.share_first_task else None,
    )


def succeed(conn: Connection, holder: str, held: Claim) -> None:
    _close(conn, holder, held, SUCCEEDED, None, SUCCEEDED)
    if held.table is runs:
        files.apply(conn, held.id, Event("finished", {}))


def fail(conn: Connection, holder: str, held: Claim, cause: str, trace: str | None = None) -> None:
    _give_up(conn, holder, held, Reason(Code.ERROR, cause), FAILED, trace)


def interrupt(
    conn: Connection,
    holder: str,
    held: Claim,
    why: str = "the service stopped; this is queued for its next start",
) -> None:
    """Queue a job again after a stop that was no fault of its own, at no cost in retries."""
    _close(conn, holder, held, QUEUED, Reason(Code.INTERRUPTED, why), "interrupted")


def pause(conn: Connection, holder: str, held: Claim) -> None:
    """Pause a run that has reached its `until_task`, until `go_on` or `halve` is called."""
    reason = Reason(Code.COMPARING, "waiting to be compared with the other variants of its group")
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
    """Queue a job again whose attempt died but might succeed if repeated, up to a limit."""
    job = held.table.c
    count = update(held.table).where(held.held_by(holder)).values(failures=job.failures + 1)
    failures = conn.scalar(count.returning(job.failures))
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
    """Queue an analysis, with its run's priority and resources."""
    inherited = select(*runs.c["priority", "cpus", "cpus_auto", "gpus", "threads"])
    values = conn.execute(inherited.where(runs.c.id == run_id)).one()._asdict() | dict(asked)
    queued = insert(analyses).values(run_id=run_id, status=QUEUED, created_at=now(), **values)
    analysis_id: int = conn.execute(queued.returning(analyses.c.id)).scalar_one()
    return analysis_id


def record_failed_analysis(
    conn: Connection, run_id: int, reason: Reason, trace: str | None
) -> None:
    """Record that the analyses in a run's spec failed."""
    spec = conn.execute(select(runs.c.spec).where(runs.c.id == run_id)).scalar_one()
    asked = {"kinds": spec["analysis"], "options": spec["analysis_options"]}
    made = analyses.c.id == add_analysis(conn, run_id, asked)
    _move(conn, analyses, made, FAILED, reason, None, traceback=trace, attempt=1)


def _give_up(
    conn: Connection, holder: str, held: Claim, reason: Reason, outcome: str, trace: str | None
) -> None:
    still_held = held.table is runs and conn.scalar(select(runs.c.id).where(held.held_by(holder)))
    if still_held and files.apply(conn, held.id, Event("failed", {})).status == SUCCEEDED:
        # Before the status, at which a follower of the stream stops. If the claim is lost
        # meanwhile, closing raises and undoes this too.
        record_failed_analysis(conn, held.id, reason, trace)
        _close(conn, holder, held, SUCCEEDED, None, SUCCEEDED)
        return
    if held.table is runs and reason.code is Code.GAVE_UP:
        reason = Reason(reason.code, f"{reason.text} `retry` queues it again.")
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
    """End a claimed attempt, or raise ClaimLostError."""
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
    """Give the matching jobs a status, in a few statements however many they are."""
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
