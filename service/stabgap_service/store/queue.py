"""What waits, and why."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

from sqlalchemy import Connection, Select, Table, and_, bindparam, func, or_, select, update

from stabgap_service.db.database import clock
from stabgap_service.reasons import Reason, columns
from stabgap_service.store import turns
from stabgap_service.store.jobs import JOB_TABLES, of_its_experiment
from stabgap_service.tables import QUEUED


@dataclass(frozen=True)
class Request:
    cpus: int
    cpus_auto: bool
    gpus: float | None
    threads: int | None


@dataclass(frozen=True)
class Waiting:
    table: Table
    id: int
    request: Request
    reason: str | None
    last_seen: bool = False
    """More of its kind may wait behind it."""
    owner: turns.Owner = None
    code: str | None = None


def waiting(conn: Connection, most: int) -> list[Waiting]:
    """Those past their backoff: owners in turn, and each one's by priority, then oldest first.

    `most` counts each owner and kind of request apart, so that no crowd can hide the rest.
    """
    # Runs of one submission differ in id alone; created_at orders them against analyses.
    found = [
        (
            (-row.priority, row.created_at, row.id),
            Waiting(
                table, row.id, Request(*row[4:8]), row.reason, row.rank == most, row.owner, row.code
            ),
        )
        for table in JOB_TABLES
        for row in conn.execute(_front(table), {"most": most})
    ]
    found.sort(key=lambda pair: pair[0])
    return turns.in_turn(conn, [(job.owner, job) for _, job in found])


@cache  # asked several times a second, and dearer to build than to run
def _front(table: Table) -> Select[*tuple[Any, ...]]:
    own, owner = table.c, turns.owner_of(table)
    request = (own.cpus, own.cpus_auto, own.gpus, own.threads)
    order = (own.priority.desc(), own.id)
    rank = func.row_number().over(partition_by=(*request, owner), order_by=order)
    ranked = (
        select(
            own.id, own.priority, own.created_at, own.reason, *request, owner, rank.label("rank")
        )
        .add_columns(of_its_experiment(table, "code"))
        .where(own.status == QUEUED, own.not_before <= clock())
        .subquery()
    )
    return select(ranked).where(ranked.c.rank <= bindparam("most"))


def explain(conn: Connection, reasons: Iterable[tuple[Waiting, Reason]]) -> None:
    for job, reason in reasons:
        own = job.table.c
        queued = update(job.table).where(own.id == job.id, own.status == QUEUED)
        conn.execute(queued.values(columns(reason)))


def explain_behind(conn: Connection, reasons: Iterable[tuple[Waiting, Reason]]) -> None:
    """Give each job's reason to all of its owner and kind that wait behind it."""
    for job, reason in reasons:
        own = job.table.c
        priority = select(own.priority).where(own.id == job.id).correlate(None).scalar_subquery()
        conn.execute(
            update(job.table)
            .where(own.status == QUEUED, own.not_before <= clock())
            .where(*(own[k].is_not_distinct_from(v) for k, v in asdict(job.request).items()))
            .where(turns.owner_of(job.table).is_not_distinct_from(job.owner))
            .where(or_(own.priority < priority, and_(own.priority == priority, own.id > job.id)))
            .where(own.reason.is_distinct_from(reason.text))
            .values(columns(reason))
        )
