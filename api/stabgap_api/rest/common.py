"""What routes share: the token check, the database, bounded bodies and pages."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Path, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from fastapi.security import APIKeyHeader, HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel
from pydantic_core import to_json
from sqlalchemy import select

from stabgap.spec.parse import MAX_BYTES, Document, read
from stabgap_service.db.database import Database
from stabgap_service.errors import ForbiddenError
from stabgap_service.janitor import Janitor
from stabgap_service.store import tokens
from stabgap_service.store.tokens import Holder
from stabgap_service.submission import Submissions
from stabgap_service.tables import runs

MAX_ID = 2**31 - 1
MAX_PAGE = 1000
Id = Annotated[int, Path(ge=1, le=MAX_ID)]
Cursor = Annotated[int | None, Query(ge=0, le=MAX_ID, description="`next` of the page before.")]
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]
NO_NUL = r"^[^\x00]*$"


@dataclass(frozen=True)
class Service:
    database: Database
    submissions: Submissions
    janitor: Janitor
    token: str
    read_token: str | None


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Ours = Annotated[Service, Depends(_service)]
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


async def _received(request: Request) -> bytes:
    too_large = HTTPException(413, f"a body may be at most {MAX_BYTES:,} bytes; shorten it.")
    if int(request.headers.get("content-length", 0)) > MAX_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BYTES:
            raise too_large
    return bytes(body)


Received = Annotated[bytes, Depends(_received)]


def _document(body: Received) -> Document:
    return read(body)


Body = Annotated[Document, Depends(_document)]
"""JSON or YAML, whatever the content type says, read as the command line reads a file."""


def takes(body: type[BaseModel] | dict[str, Any]) -> dict[str, Any]:
    """Describe a `Body` in the OpenAPI document."""
    schema = body if isinstance(body, dict) else body.model_json_schema()
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def files_of(*media_types: str) -> dict[int | str, dict[str, Any]]:
    """Describe what a route can answer in place of JSON."""
    return {200: {"content": {kind: {"schema": {"type": "string"}} for kind in media_types}}}


class Json(JSONResponse):
    """Rows as they come from the store, without FastAPI's slow walk over them."""

    def render(self, content: Any) -> bytes:
        return to_json(content, inf_nan_mode="null")


def page(rows: Sequence[Mapping[str, Any]], limit: int, offset: int | None = None) -> Json:
    """`rows` holds one more than `limit` if a page follows. Rows with no id need `offset`."""
    cursor = None
    if len(rows) > limit:
        cursor = rows[limit - 1]["id"] if offset is None else offset + limit
    return Json({"items": rows[:limit], "next": cursor})
