"""Whose turn it is, where several owners wait."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import TypeVar

from sqlalchemy import ColumnElement, Connection, Table, func, select

from stabgap_service.store.jobs import JOB_TABLES, of_its_experiment
from stabgap_service.tables import RUNNING

Job = TypeVar("Job")
Owner = str | None
"""None stands for the service's own token, which is one more owner."""
_NEVER = datetime.min.replace(tzinfo=UTC)


def owner_of(table: Table) -> ColumnElement[Owner]:
    return of_its_experiment(table, "owner")


def in_turn(conn: Connection, line: Sequence[tuple[Owner, Job]]) -> list[Job]:
    """Each owner's jobs keep their order.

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
    """How many jobs each owner has running, and when the last one began."""
    held, served = Counter[Owner](), dict[Owner, datetime]()
    for table in JOB_TABLES:
        own = table.c
        begun = (
            select(owner_of(table), own.status, own.started_at).where(own.attempt > 0).subquery()
        )
        running = func.count().filter(begun.c.status == RUNNING)
        query = select(begun.c.owner, running, func.max(begun.c.started_at))
        for owner, count, last in conn.execute(query.group_by(begun.c.owner)):
            held[owner] += count
            served[owner] = max(last or _NEVER, served.get(owner, _NEVER))
    return held, served
