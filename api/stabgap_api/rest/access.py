"""Who is calling, and what their token may do."""

import secrets
from typing import Annotated

from fastapi import Depends, HTTPException
from fastapi.concurrency import run_in_threadpool
from fastapi.security import APIKeyHeader, HTTPAuthorizationCredentials, HTTPBearer
from sqlalchemy import select

from stabgap_api.rest.common import Id, Ours
from stabgap_service.errors import ForbiddenError
from stabgap_service.store import tokens
from stabgap_service.store.tokens import Holder
from stabgap_service.tables import runs

_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
_OwnHeader = Annotated[str | None, Depends(APIKeyHeader(name="Stabgap-Token", auto_error=False))]
"""For use behind a proxy that keeps `Authorization` for its own login."""


async def _holder(service: Ours, bearer: _Bearer, own: _OwnHeader) -> Holder:
    given = (own or (bearer.credentials if bearer else "")).encode("latin-1")
    for token, holder in ((service.token, tokens.ADMIN), (service.read_token, tokens.READER)):
        if token and secrets.compare_digest(given, token.encode()):
            return holder

    def look_up() -> Holder | None:
        with service.database.read() as conn:
            return tokens.holder_of(conn, given)

    if given.startswith(tokens.PREFIX.encode()) and (named := await run_in_threadpool(look_up)):
        return named
    detail = "send `Authorization: Bearer TOKEN` with the token that `stabgap token` prints."
    raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


Caller = Annotated[Holder, Depends(_holder)]


async def _writer(caller: Caller) -> None:
    if caller.role == "reader":
        raise ForbiddenError("this token only reads; use the one that `stabgap token` prints.")


async def _admin(caller: Caller) -> None:
    if caller.role != "admin":
        raise ForbiddenError("only an admin's token may do this.")


def _experiments_owner(service: Ours, caller: Caller, id: Id) -> None:
    with service.database.read() as conn:
        tokens.check_owner(conn, caller, id)


def _runs_owner(service: Ours, caller: Caller, id: Id) -> None:
    with service.database.read() as conn:
        if experiment_id := conn.scalar(select(runs.c.experiment_id).filter_by(id=id)):
            tokens.check_owner(conn, caller, experiment_id)


READER, WRITER, ADMIN = [Depends(_holder)], [Depends(_writer)], [Depends(_admin)]
EXPERIMENTS_OWNER = [*WRITER, Depends(_experiments_owner)]
RUNS_OWNER = [*WRITER, Depends(_runs_owner)]
