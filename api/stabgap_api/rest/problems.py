"""Every error as an RFC 9457 problem document."""

import logging
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from sqlalchemy.exc import SQLAlchemyError
from starlette.exceptions import HTTPException

from stabgap.errors import SpecError, StabgapError
from stabgap_service.db.faults import describe_fault, is_lasting, is_outage
from stabgap_service.errors import ConflictError, ForbiddenError, NotFoundError, SetupError
from stabgap_workers.text import storable

log = logging.getLogger("stabgap.api")
MEDIA_TYPE = "application/problem+json"
_STATUS = {ForbiddenError: 403, NotFoundError: 404, ConflictError: 409, SetupError: 503}


_TEXT = {"type": "string"}
_FIELD = {"type": "object", "properties": {"field": _TEXT, "message": _TEXT}}
_SCHEMA = {
    "type": "object",
    "required": ["type", "title", "status", "detail"],
    "properties": dict.fromkeys(("type", "title", "detail"), _TEXT)
    | {"status": {"type": "integer"}, "errors": {"type": "array", "items": _FIELD}},
}

DOCUMENTED: dict[int | str, dict[str, Any]] = {
    status: {
        "description": text,
        "content": {MEDIA_TYPE: {"schema": _SCHEMA}},
    }
    for status, text in {
        "4XX": "The request was refused.",
        "422": "A field breaks a rule.",
        "429": "Too many dear requests at once; try again after Retry-After.",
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
