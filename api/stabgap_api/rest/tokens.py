"""/v1/me and /v1/tokens"""

import re
from typing import Annotated

from fastapi import APIRouter, Path
from pydantic import field_validator
from typing_extensions import TypedDict

from stabgap.errors import SpecError
from stabgap.spec.base import Section, build
from stabgap_api.rest import models
from stabgap_api.rest.access import ADMIN, Caller
from stabgap_api.rest.common import NO_NUL, Body, Json, Ours, takes
from stabgap_service.store import tokens
from stabgap_service.store.tokens import Role

router = APIRouter(tags=["tokens"])
_NAME = re.compile(r"\w[\w.@-]{0,63}")


class Me(TypedDict):
    name: str | None
    role: Role
    may_send_code: bool


class Created(Me):
    token: str


class NewToken(Section):
    name: str
    role: Role = "user"
    may_send_code: bool = False

    @field_validator("name")
    @classmethod
    def _is_plain(cls, name: str) -> str:
        if not _NAME.fullmatch(name):
            raise ValueError("use up to 64 letters, digits and _ . @ -, with none of . @ - first")
        return name


@router.get("/v1/me", response_model=Me)
async def me(caller: Caller) -> Json:
    """Whose token was sent, and what it may do."""
    return Json(Me(name=caller.name, role=caller.role, may_send_code=caller.may_send_code))


@router.post(
    "/v1/tokens",
    status_code=201,
    dependencies=ADMIN,
    response_model=Created,
    openapi_extra=takes(NewToken),
)
def create_token(service: Ours, caller: Caller, body: Body) -> Json:
    """Make a named token. Only this answer holds it."""
    asked = build(NewToken, body)
    if asked.may_send_code:
        if asked.role == "reader":
            raise SpecError("may_send_code", "a reader sends nothing; choose the role `user`.")
        tokens.check_may_send_code(caller)  # or an admin could grant it to themselves
    with service.database.write() as conn:
        token = tokens.create(conn, asked.name, asked.role, may_send_code=asked.may_send_code)
    return Json(asked.model_dump() | {"token": token}, 201)


@router.get("/v1/tokens", dependencies=ADMIN, response_model=models.Page[tokens.Listed])
def list_tokens(service: Ours) -> Json:
    with service.database.read() as conn:
        return Json({"items": tokens.listed(conn), "next": None})


@router.delete("/v1/tokens/{name}", status_code=204, dependencies=ADMIN)
def revoke_token(service: Ours, name: Annotated[str, Path(pattern=NO_NUL)]) -> None:
    """Its experiments go on, and belong to the next token of that name."""
    with service.database.write() as conn:
        tokens.revoke(conn, name)
