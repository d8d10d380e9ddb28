"""The jobs that wait: in which order they start, and why each has not yet.

Owners take turns. Each owner's jobs go by priority, and then oldest first.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import cache
from typing import Any, TypeVar

from sqlalchemy import (
    ColumnElement,
    Connection,
    Select,
    Table,
    and_,
    bindparam,
    func,
    or_,
    select,
    update,
)

from stabgap_service.db.database import clock
from stabgap_service.reasons import Reason, columns
from stabgap_service.store.jobs import JOB_TABLES, ResourceRequest, of_its_experiment
from stabgap_service.tables import QUEUED, RUNNING

T = TypeVar("T")
Owner = str | None
"""A token's name. None stands for the service's own token, which is one more owner."""
_NEVER = datetime.min.replace(tzinfo=UTC)


@dataclass(frozen=True)
class Waiting:
    """A queued job, as the plan sees it."""

    table: Table
    id: int
    request: ResourceRequest
    reason: str | None
    last_seen: bool = False
    """Whether more jobs of this owner and request may wait behind it."""
    owner: Owner = None
    code: str | None = None


def owner_of(table: Table) -> ColumnElement[Owner]:
    return of_its_experiment(table, "owner")


def waiting(conn: Connection, most: int) -> list[Waiting]:
    """Return the queued jobs that are past their backoff, in the order in which they should start.

    `most` counts each owner and kind of request apart, so that no crowd can hide the rest.
    """
    found = [
        (table, row) for table in JOB_TABLES for row in conn.execute(_front(table), {"most": most})
    ]
    # Runs of one submission differ in id alone; created_at orders them against analyses.
    found.sort(key=lambda pair: (-pair[1].priority, pair[1].created_at, pair[1].id))
    line = []
    for table, row in found:
        request = ResourceRequest(row.cpus, row.cpus_auto, row.gpus, row.threads)
        job = Waiting(table, row.id, request, row.reason, row.rank == most, row.owner, row.code)
        line.append((job.owner, job))
    return in_turn(conn, line)


@cache  # asked several times a second, and slower to build than to run
def _front(table: Table) -> Select[*tuple[Any, ...]]:
    job, owner = table.c, owner_of(table)
    request = (job.cpus, job.cpus_auto, job.gpus, job.threads)
    order = (job.priority.desc(), job.id)
    rank = func.row_number().over(partition_by=(*request, owner), order_by=order)
    ranked = (
        select(job.id, job.priority, job.created_at, job.reason, *request)
        .add_columns(owner, rank.label("rank"), of_its_experiment(table, "code"))
        .where(job.status == QUEUED, job.not_before <= clock())
        .subquery()
    )
    return select(ranked).where(ranked.c.rank <= bindparam("most"))


def in_turn(conn: Connection, line: Sequence[tuple[Owner, T]]) -> list[T]:
    """Interleave the owners' jobs, keeping the order of each owner's.

    Next is the owner with the fewest running, and among equals the one who was served longest ago.
    """
    if len({owner for owner, _ in line}) < 2:
        return [job for _, job in line]
    held, served = _shares(conn)
    places = []
    for position, (owner, _) in enumerate(line):
        places.append((held[owner], served.get(owner, _NEVER), position))
        held[owner] += 1
    return [line[position][1] for *_, position in sorted(places)]


def _shares(conn: Connection) -> tuple[Counter[Owner], dict[Owner, datetime]]:
    """Return how many jobs each owner has running, and when the last one began."""
    held, served = Counter[Owner](), dict[Owner, datetime]()
    for table in JOB_TABLES:
        jobs = select(owner_of(table), table.c.status, table.c.started_at)
        begun = jobs.where(table.c.attempt > 0).subquery()
        running = func.count().filter(begun.c.status == RUNNING)
        query = select(begun.c.owner, running, func.max(begun.c.started_at))
        for owner, count, last in conn.execute(query.group_by(begun.c.owner)):
            held[owner] += count
            served[owner] = max(last or _NEVER, served.get(owner, _NEVER))
    return held, served


def explain(conn: Connection, reasons: Iterable[tuple[Waiting, Reason]]) -> None:
    """Store why each job waits, unless it has started meanwhile."""
    for job, reason in reasons:
        queued = update(job.table).filter_by(id=job.id, status=QUEUED)
        conn.execute(queued.values(columns(reason)))


def explain_behind(conn: Connection, reasons: Iterable[tuple[Waiting, Reason]]) -> None:
    """Give each job's reason to all of its owner and kind that wait behind it."""
    for job, reason in reasons:
        other = job.table.c
        priority = (
            select(other.priority).where(other.id == job.id).correlate(None).scalar_subquery()
        )
        behind = or_(other.priority < priority, and_(other.priority == priority, other.id > job.id))
        conn.execute(
            update(job.table)
            .where(other.status == QUEUED, other.not_before <= clock(), behind)
            .where(*(other[k].is_not_distinct_from(v) for k, v in asdict(job.request).items()))
            .where(owner_of(job.table).is_not_distinct_from(job.owner))
            .where(other.reason.is_distinct_from(reason.text))
            .values(columns(reason))
        )
