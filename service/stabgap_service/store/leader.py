"""The lease that lets one dispatcher lead, and what the leader knows of the cluster."""

from typing import Any

from sqlalchemy import ColumnElement, Connection, exists, or_, select, update

from stabgap_service.db.database import clock
from stabgap_service.reasons import Code, Reason
from stabgap_service.tables import service


def hold(conn: Connection, holder: str, seconds: float, *, take_over: bool) -> bool:
    """Renew the lease or, with `take_over`, take one that has run out."""
    mine = service.c.leader == holder
    guard = or_(mine, service.c.lease_ends < clock()) if take_over else mine
    renewal = update(service).where(guard).values(leader=holder, lease_ends=clock() + seconds)
    return conn.execute(renewal.values(nodes=None) if take_over else renewal).rowcount == 1


def release(conn: Connection, holder: str) -> None:
    conn.execute(
        update(service).where(service.c.leader == holder).values(leader=None, lease_ends=0)
    )


def leads(holder: str) -> ColumnElement[bool]:
    return exists().where(service.c.leader == holder)


def is_leader(conn: Connection, holder: str) -> bool:
    return bool(conn.scalar(select(leads(holder))))


def report(
    conn: Connection, holder: str, nodes: list[dict[str, Any]] | None, problem: str | None
) -> None:
    """Store what the leader sees. `nodes` is None without Ray, and empty if Ray has no nodes."""
    mine = update(service).where(service.c.leader == holder)
    conn.execute(mine.values(nodes=nodes, problem=problem))


def survey(conn: Connection) -> tuple[list[dict[str, Any]], Reason | None]:
    """Return the cluster's nodes, and the reason if no run can start."""
    row = conn.execute(select(service, (service.c.lease_ends > clock()).label("led"))).one()
    why = row.problem and Reason(Code.ERROR, row.problem)
    if not row.led or row.nodes is None:
        return [], why or Reason(Code.NO_DISPATCHER, "no dispatcher is running")
    return row.nodes, why
