"""What routes share: the database, bounded bodies and pages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Path, Query, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from pydantic_core import to_json

from stabgap.spec.parse import MAX_BYTES, Document, read
from stabgap_service.db.database import Database
from stabgap_service.janitor import Janitor
from stabgap_service.submission import Submissions

MAX_ID = 2**31 - 1
MAX_PAGE = 1000
Id = Annotated[int, Path(ge=1, le=MAX_ID)]
Cursor = Annotated[int | None, Query(ge=0, le=MAX_ID, description="`next` of the page before.")]
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]
Number = Annotated[int | None, Query(ge=1, le=MAX_ID)]
Ids = list[Annotated[int, Field(ge=1, le=MAX_ID)]]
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
