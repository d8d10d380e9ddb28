"""What the artifact store and the cache take on disk, and deleting an experiment's weights."""

from contextlib import suppress
from typing import Literal

from fastapi import APIRouter
from typing_extensions import TypedDict

from stabgap.data import cache
from stabgap.spec.schema import Section, build
from stabgap_api.rest.dependencies import EXPERIMENTS_OWNER, READER, Body, CurrentService, Id, takes
from stabgap_api.rest.responses import JsonResponse
from stabgap_service.store import disk

router = APIRouter(tags=["disk"], dependencies=READER)


class Prune(Section):
    keep: Literal["last", "none"]


class Pruned(TypedDict):
    files: int
    bytes: int


class CacheUsage(TypedDict):
    budget_bytes: int
    bytes: dict[str, int]


class DiskReport(TypedDict):
    items: list[disk.Usage]
    next: None
    cache: CacheUsage


@router.get("/v1/disk", response_model=DiskReport)
def usage(service: CurrentService) -> JsonResponse:
    """List each experiment that has files, the largest first, and this machine's cache."""
    with service.database.read() as conn:
        items = disk.usage(conn)
    cached = CacheUsage(budget_bytes=cache.budget(), bytes=cache.usage())
    return JsonResponse(DiskReport(items=items, next=None, cache=cached))


@router.post(
    "/v1/experiments/{id}/prune",
    dependencies=EXPERIMENTS_OWNER,
    response_model=Pruned,
    openapi_extra=takes(Prune),
)
def prune(service: CurrentService, id: Id, body: Body) -> JsonResponse:
    """Delete the weights of an experiment's succeeded runs, or all but the last. Rows stay."""
    keep = build(Prune, body).keep
    with service.database.write() as conn:
        sizes = disk.prune(conn, id, keep)
    with suppress(Exception):  # what is missed now stays on the janitor's list
        service.janitor.tidy()
    return JsonResponse(Pruned(files=len(sizes), bytes=sum(sizes)))
