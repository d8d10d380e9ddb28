"""What routes are handed: the service, bounded parameters and bodies, and who is calling."""

import secrets
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Path, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.security import APIKeyHeader, HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, Field
from sqlalchemy import Connection, select

from stabgap.spec.parse import MAX_BYTES, Document, read
from stabgap.stored_code import MAX_ARCHIVE
from stabgap_service.artifact_store import Janitor
from stabgap_service.background import Background
from stabgap_service.db.database import Database
from stabgap_service.errors import ForbiddenError
from stabgap_service.store import tokens
from stabgap_service.store.tokens import Holder
from stabgap_service.submission import Submissions
from stabgap_service.tables import runs

MAX_ID = 2**31 - 1
MAX_PAGE = 1000
Id = Annotated[int, Path(ge=1, le=MAX_ID)]
Cursor = Annotated[int | None, Query(ge=0, le=MAX_ID, description="`next` of the page before.")]
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]
Number = Annotated[int | None, Query(ge=1, le=MAX_ID)]
Ids = list[Annotated[int, Field(ge=1, le=MAX_ID)]]
NO_NUL = r"^[^\x00]*$"
DIGEST = "^[0-9a-f]{64}$"


@dataclass(frozen=True)
class Service:
    database: Database
    submissions: Submissions
    janitor: Janitor
    threads: Background
    token: str
    read_token: str | None


def _body_of_at_most(size: int) -> Any:
    async def received(request: Request) -> bytes:
        too_large = HTTPException(413, f"a body may be at most {size:,} bytes; shorten it.")
        if int(request.headers.get("content-length", 0)) > size:
            raise too_large
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > size:
                raise too_large
        return bytes(body)

    return Depends(received)


Received = Annotated[bytes, _body_of_at_most(MAX_BYTES)]
CodeArchive = Annotated[bytes, _body_of_at_most(MAX_ARCHIVE)]


def _document(body: Received) -> Document:
    return read(body)


Body = Annotated[Document, Depends(_document)]
"""The body is JSON or YAML, whatever its content type says, and is read as a spec's file is."""


def takes(body: type[BaseModel] | dict[str, Any]) -> dict[str, Any]:
    """Describe a `Body` in the OpenAPI document."""
    schema = body if isinstance(body, dict) else body.model_json_schema()
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
_TokenHeader = Annotated[str | None, Depends(APIKeyHeader(name="Stabgap-Token", auto_error=False))]
"""This serves behind a proxy that keeps `Authorization` for its own login."""


async def _holder(request: Request, bearer: _Bearer, header: _TokenHeader) -> Holder:
    service: Service = request.app.state.service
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


async def _service(request: Request, caller: Caller) -> Service:
    """Return the service as the caller may use it.

    Behind a proxy, loopback says nothing of who is calling. So a token that has not been trusted
    with the service's rights cannot make it read files outside the data root.
    """
    service: Service = request.app.state.service
    if caller.may_send_code:
        return service
    submissions = copy(service.submissions)
    submissions.confined = True
    return replace(service, submissions=submissions)


CurrentService = Annotated[Service, Depends(_service)]


async def _writer(caller: Caller) -> None:
    if caller.role == "reader":
        raise ForbiddenError("this token may only read; ask an admin for one with the role `user`.")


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

    def on_experiment(service: CurrentService, caller: Caller, id: Id) -> None:
        with service.database.read() as conn:
            check(conn, caller, id)

    def on_run(service: CurrentService, caller: Caller, id: Id) -> None:
        with service.database.read() as conn:
            if experiment_id := conn.scalar(select(runs.c.experiment_id).filter_by(id=id)):
                check(conn, caller, experiment_id)

    return [*WRITER, Depends(on_experiment)], [*WRITER, Depends(on_run)]


EXPERIMENTS_OWNER, RUNS_OWNER = _guards(tokens.check_owner)
# These are for the routes that queue more work, which runs the experiment's stored code.
EXPERIMENTS_TRAINER, RUNS_TRAINER = _guards(tokens.check_may_train)
