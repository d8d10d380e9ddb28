"""Stored code, kept once for each content and for as long as an experiment names it."""

from contextlib import suppress
from dataclasses import dataclass

from sqlalchemy import Connection, delete, exc, insert, select, update

from stabgap import stored_code
from stabgap_service.db.database import clock
from stabgap_service.errors import NotFoundError
from stabgap_service.tables import code, experiments

_UNCLAIMED_SECONDS = 3600
"""How long an upload waits for the spec that names it."""


@dataclass(frozen=True)
class CodeOrigin:
    """An experiment's columns that say what code it runs."""

    code: str | None = None
    git_commit: str | None = None
    git_dirty: bool | None = None


NONE = CodeOrigin()


def store(conn: Connection, files: stored_code.Files) -> str:
    drop_unused(conn)
    row = {"digest": (digest := stored_code.digest(files)), "archive": stored_code.pack(files)}
    with suppress(exc.IntegrityError), conn.begin_nested():  # it is here already
        conn.execute(insert(code).values(sent=clock(), **row))
    hold(conn, digest)
    return digest


def hold(conn: Connection, digest: str) -> None:
    """Keep stored code from `drop_unused` for a while, or raise if it is gone."""
    if not conn.execute(update(code).filter_by(digest=digest).values(sent=clock())).rowcount:
        raise _missing(digest)


def archive(conn: Connection, digest: str) -> bytes:
    if (found := conn.scalar(select(code.c.archive).filter_by(digest=digest))) is None:
        raise _missing(digest)
    return bytes(found)


def drop_unused(conn: Connection) -> None:
    named = select(experiments.c.code).where(experiments.c.code.is_not(None))
    old = code.c.sent < clock() - _UNCLAIMED_SECONDS
    conn.execute(delete(code).where(old, code.c.digest.not_in(named)))


def _missing(digest: str) -> NotFoundError:
    return NotFoundError(f"no code {digest[:12]} is stored; send it to POST /v1/code.")
