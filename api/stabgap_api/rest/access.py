"""Who is calling, and what their token may do."""

import secrets
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.security import APIKeyHeader, HTTPAuthorizationCredentials, HTTPBearer
from sqlalchemy import Connection, select

from stabgap_api.rest.common import Id, Ours
from stabgap_service.errors import ForbiddenError
from stabgap_service.store import tokens
from stabgap_service.store.tokens import Holder
from stabgap_service.tables import runs

_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
_TokenHeader = Annotated[str | None, Depends(APIKeyHeader(name="Stabgap-Token", auto_error=False))]
"""For use behind a proxy that keeps `Authorization` for its own login."""


async def _holder(service: Ours, bearer: _Bearer, header: _TokenHeader) -> Holder:
    given = (header or (bearer.credentials if bearer else "")).encode("latin-1")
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


async def _code_sender(caller: Caller) -> None:
    tokens.check_may_send_code(caller)


async def _submitter(caller: Caller, request: Request) -> None:
    if "code" in request.query_params:
        tokens.check_may_send_code(caller)


READER, WRITER, ADMIN = [Depends(_holder)], [Depends(_writer)], [Depends(_admin)]
CODE_SENDER, SUBMITTER = [*WRITER, Depends(_code_sender)], [*WRITER, Depends(_submitter)]


def _guards(check: Callable[[Connection, Holder, int], None]) -> tuple[list[Any], list[Any]]:
    """Apply a check of an experiment to the routes of an experiment, and to those of a run."""

    def on_experiment(service: Ours, caller: Caller, id: Id) -> None:
        with service.database.read() as conn:
            check(conn, caller, id)

    def on_run(service: Ours, caller: Caller, id: Id) -> None:
        with service.database.read() as conn:
            if experiment_id := conn.scalar(select(runs.c.experiment_id).filter_by(id=id)):
                check(conn, caller, experiment_id)

    return [*WRITER, Depends(on_experiment)], [*WRITER, Depends(on_run)]


EXPERIMENTS_OWNER, RUNS_OWNER = _guards(tokens.check_owner)
# These are for the routes that queue more work, which runs the experiment's stored code.
EXPERIMENTS_TRAINER, RUNS_TRAINER = _guards(tokens.check_may_train)
