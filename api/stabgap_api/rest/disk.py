"""What experiments keep in the artifact store, and dropping some of it."""

from contextlib import suppress
from typing import Literal

from fastapi import APIRouter
from typing_extensions import TypedDict

from stabgap.spec.base import Section, build
from stabgap_api.rest import models
from stabgap_api.rest.access import EXPERIMENTS_OWNER, READER
from stabgap_api.rest.common import Body, Id, Json, Ours, takes
from stabgap_service.store import disk

router = APIRouter(tags=["disk"], dependencies=READER)


class Prune(Section):
    keep: Literal["last", "none"]


class Pruned(TypedDict):
    files: int
    bytes: int


@router.get("/v1/disk", response_model=models.Page[disk.Usage])
def usage(service: Ours) -> Json:
    """Each experiment that has files, the largest first."""
    with service.database.read() as conn:
        return Json({"items": disk.usage(conn), "next": None})


@router.post(
    "/v1/experiments/{id}/prune",
    dependencies=EXPERIMENTS_OWNER,
    response_model=Pruned,
    openapi_extra=takes(Prune),
)
def prune(service: Ours, id: Id, body: Body) -> Json:
    """Delete its succeeded runs' weights, or all but their last task's. Rows stay."""
    keep = build(Prune, body).keep
    with service.database.write() as conn:
        sizes = disk.prune(conn, id, keep)
    with suppress(Exception):  # what is missed now stays on the janitor's list
        service.janitor.tidy()
    return Json(Pruned(files=len(sizes), bytes=sum(sizes)))
