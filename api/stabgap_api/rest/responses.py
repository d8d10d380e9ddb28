"""What routes answer: JSON, pages, errors as RFC 9457 problems, and shapes for /openapi.json."""

import logging
from collections.abc import Mapping, Sequence
from datetime import datetime
from http import HTTPStatus
from typing import Any, Generic, Literal, NotRequired, TypeVar

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import ConfigDict, with_config
from pydantic_core import to_json
from sqlalchemy.exc import SQLAlchemyError
from starlette.exceptions import HTTPException
from typing_extensions import TypedDict

from stabgap.errors import SpecError, StabgapError
from stabgap_service.db.database import describe_fault, is_lasting, is_outage
from stabgap_service.errors import ConflictError, ForbiddenError, NotFoundError, SetupError
from stabgap_service.estimate import Estimate
from stabgap_service.reasons import Code
from stabgap_service.store import schemas
from stabgap_workers.text import storable

log = logging.getLogger("stabgap.api")
MEDIA_TYPE = "application/problem+json"
_STATUS = {ForbiddenError: 403, NotFoundError: 404, ConflictError: 409, SetupError: 503}


def files_of(*media_types: str) -> dict[int | str, dict[str, Any]]:
    """Describe what a route can answer in place of JSON."""
    return {200: {"content": {kind: {"schema": {"type": "string"}} for kind in media_types}}}


class JsonResponse(JSONResponse):
    """A response that sends rows as the store gives them, without FastAPI's slow walk over them."""

    def render(self, content: Any) -> bytes:
        return to_json(content, inf_nan_mode="null")


def page(rows: Sequence[Mapping[str, Any]], limit: int, offset: int | None = None) -> JsonResponse:
    """Answer with one page of a list.

    `rows` holds one more than `limit` if a page follows. Rows with no id need their `offset`.
    """
    cursor = None
    if len(rows) > limit:
        cursor = rows[limit - 1]["id"] if offset is None else offset + limit
    return JsonResponse({"items": rows[:limit], "next": cursor})


_TEXT = {"type": "string"}
_FIELD = {"type": "object", "properties": {"field": _TEXT, "message": _TEXT}}
_SCHEMA = {
    "type": "object",
    "required": ["type", "title", "status", "detail"],
    "properties": dict.fromkeys(("type", "title", "detail"), _TEXT)
    | {"status": {"type": "integer"}, "errors": {"type": "array", "items": _FIELD}},
}

DOCUMENTED: dict[int | str, dict[str, Any]] = {
    status: {"description": text, "content": {MEDIA_TYPE: {"schema": _SCHEMA}}}
    for status, text in {
        "4XX": "The request was refused.",
        "422": "A field breaks a rule.",
        "429": "Too many expensive requests at once; try again after Retry-After.",
        "503": "With Retry-After, try again; without, a setting or the database needs mending.",
    }.items()
}


def problem(
    status: int,
    detail: str,
    fields: Sequence[tuple[str, str]] = (),
    headers: Mapping[str, str] | None = None,
) -> JSONResponse:
    errors = [{"field": storable(field), "message": storable(text)} for field, text in fields]
    body = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status}
    body |= {"detail": storable(detail), "errors": errors}
    return JSONResponse(body, status, headers, MEDIA_TYPE)


def _handle(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        found = [(str(e["loc"][min(1, len(e["loc"]) - 1)]), f"{e['msg']}.") for e in error.errors()]
        error = SpecError(*found[0], *found[1:])
    if isinstance(error, SpecError):
        return problem(422, str(error), error.problems)
    if isinstance(error, HTTPException):
        return problem(error.status_code, error.detail, headers=error.headers)
    if isinstance(error, StabgapError):
        return problem(_STATUS.get(type(error), 422), str(error))
    if is_outage(error):
        detail = f"{describe_fault(error)}; try again shortly."
        return problem(503, detail, headers={"Retry-After": "2"})
    log.error("%s %s failed", request.method, request.url.path, exc_info=error)
    if is_lasting(error):  # no Retry-After, since waiting will not mend it
        return problem(503, f"{describe_fault(error)}; it needs an administrator.")
    return problem(500, "the service failed on this request; its log has the traceback.")


def handle_errors(app: FastAPI) -> None:
    for kind in (RequestValidationError, HTTPException, StabgapError, SQLAlchemyError, Exception):
        app.add_exception_handler(kind, _handle)


# Routes declare these shapes, and answer with a plain `JsonResponse`.
T = TypeVar("T")


class Page(TypedDict, Generic[T]):
    items: list[T]
    next: int | None


class ExperimentWithRuns(schemas.ExperimentDetails):
    runs: NotRequired[list[schemas.ListedRun]]


class Submitted(schemas.ExperimentDetails):
    runs: list[schemas.ListedRun]


class CheckedRun(TypedDict):
    variant: str
    seed: int
    spec: dict[str, Any]


class DryRun(TypedDict):
    id: None
    status: Literal["valid"]
    runs: list[CheckedRun]
    estimate: Estimate
    warnings: list[str]
    """Why runs would wait, such as for a GPU that the cluster lacks."""


class Artifacts(Page[schemas.Artifact]):
    root: str


class Pruned(TypedDict):
    files: int
    bytes: int


class CacheUsage(TypedDict):
    budget_bytes: int
    bytes: dict[str, int]


class DiskReport(Page[schemas.Usage]):
    cache: CacheUsage


class SqlAnswer(TypedDict):
    columns: list[str]
    rows: list[list[bool | int | float | str | None]]
    truncated: bool


@with_config(ConfigDict(extra="allow"))
class VegaLiteSpec(TypedDict):
    """A Vega-Lite spec, whose other keys are Vega-Lite's to define."""

    datasets: dict[str, list[dict[str, Any]]]
    usermeta: dict[str, Any]


@with_config(ConfigDict(extra="allow"))
class PostedSpec(TypedDict):
    """A spec, whose other keys are as they were posted."""

    name: str
    tags: list[str]
    seeds: list[int]


class CatalogEntry(TypedDict):
    name: str
    summary: str
    options: dict[str, dict[str, Any]]
    defaults: dict[str, Any]
    plugin: str | None
    checked: str | None
    """For a built-in method, the outside code or figures that it was compared with."""


class Catalog(TypedDict):
    datasets: list[CatalogEntry]
    backbones: list[CatalogEntry]
    methods: list[CatalogEntry]
    scenarios: list[CatalogEntry]
    classifiers: list[CatalogEntry]
    metrics: list[CatalogEntry]
    optimizers: list[CatalogEntry]


class Capacity(TypedDict):
    cpus: int
    gpus: int
    cpus_used: int
    gpus_used: float


class HeldOutGpu(TypedDict):
    gpu: str
    """Its number or UUID, as in CUDA_VISIBLE_DEVICES."""
    reason: str
    found_at: datetime


class NodeCapacity(Capacity):
    id: str
    host: str
    held_out: list[HeldOutGpu]


class Cluster(TypedDict):
    ready: bool
    reason: str | None
    reason_code: Code | None
    address: str | None
    nodes: list[NodeCapacity]
    resources: Capacity
    counts: dict[str, dict[str, int]]
    running: list[schemas.ListedRun]
    queue: list[schemas.ListedRun]
