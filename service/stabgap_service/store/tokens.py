"""Named tokens, and what the holder of one may change."""

import hashlib
import secrets
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from sqlalchemy import Connection, delete, exc, insert, select
from typing_extensions import TypedDict

from stabgap_service.db.database import now, rows_of
from stabgap_service.errors import ConflictError, ForbiddenError, NotFoundError
from stabgap_service.tables import experiments, tokens

TokenRole = Literal["admin", "user", "reader"]
PREFIX = "sg_"


@dataclass(frozen=True)
class Holder:
    role: TokenRole
    name: str | None = None
    """None for the service's own two tokens."""
    may_send_code: bool = False


ADMIN, READER = Holder("admin", may_send_code=True), Holder("reader")


class Listed(TypedDict):
    name: str
    role: TokenRole
    may_send_code: bool
    created_at: datetime


def _digest(token: bytes) -> str:
    # The token is random and long, so a slow or salted hash would add nothing.
    return hashlib.sha256(token).hexdigest()


def create(conn: Connection, name: str, role: TokenRole, *, may_send_code: bool = False) -> str:
    """Make a named token and return it. Only its hash is stored, so it cannot be shown again."""
    token = PREFIX + secrets.token_hex(24)
    row = {
        "name": name,
        "role": role,
        "may_send_code": may_send_code,
        "digest": _digest(token.encode()),
    }
    try:
        conn.execute(insert(tokens).values(created_at=now(), **row))
    except exc.IntegrityError:
        raise ConflictError(f"{name} has a token already; revoke it to make another.") from None
    return token


def listed(conn: Connection) -> list[Listed]:
    columns = (tokens.c[name] for name in Listed.__annotations__)
    return rows_of(conn, select(*columns).order_by(tokens.c.name))


def revoke(conn: Connection, name: str) -> None:
    if not conn.execute(delete(tokens).where(tokens.c.name == name)).rowcount:
        raise NotFoundError(f"no token is named {name}; `stabgap token list` shows them.")


def holder_of(conn: Connection, token: bytes) -> Holder | None:
    query = select(tokens.c.role, tokens.c.name, tokens.c.may_send_code)
    row = conn.execute(query.where(tokens.c.digest == _digest(token))).first()
    return Holder(*row) if row else None


def check_owner(conn: Connection, holder: Holder, experiment_id: int) -> None:
    """Refuse all but the experiment's owner and admins. The caller reports a missing one."""
    row = conn.execute(select(experiments.c.owner).filter_by(id=experiment_id)).first()
    if row and holder.role != "admin" and row.owner != holder.name:
        who = f"its owner, {row.owner}, or an admin" if row.owner else "an admin"
        raise ForbiddenError(f"only {who} may change experiment {experiment_id}.")


def check_may_send_code(holder: Holder) -> None:
    if not holder.may_send_code:
        raise ForbiddenError(
            "this token may not send code, or start runs of stored code, which would have all the "
            "rights of the service. Ask its administrator for a token that was made with "
            "`stabgap token create NAME --may-send-code`."
        )


def check_may_train(conn: Connection, holder: Holder, experiment_id: int) -> None:
    """Refuse new work on an experiment unless the holder may change it, and run its code."""
    check_owner(conn, holder, experiment_id)
    if conn.scalar(select(experiments.c.code).filter_by(id=experiment_id)):
        check_may_send_code(holder)
