"""The routes about the service itself: catalog, cluster, disk, health, tokens and stored code."""

import re
from typing import Annotated, Literal, cast

from fastapi import APIRouter, Path, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client import generate_latest as exposition
from pydantic import field_validator
from typing_extensions import TypedDict

from stabgap import __version__, stored_code
from stabgap.data import cache
from stabgap.errors import SpecError
from stabgap.recipes import Recipe, recipes
from stabgap.spec.section import Section, build
from stabgap_api.rest import responses
from stabgap_api.rest.concurrency import SPECS_LIMIT
from stabgap_api.rest.dependencies import (
    ADMIN,
    CODE_SENDER,
    DIGEST,
    NO_NUL,
    READER,
    Body,
    Caller,
    CodeArchive,
    CurrentService,
    takes,
)
from stabgap_api.rest.responses import JsonResponse, files_of, problem
from stabgap_service.store import code, experiments, leader, runs, tokens
from stabgap_service.store.tokens import TokenRole
from stabgap_service.tables import RUNNING

router = APIRouter(tags=["service"])
_PROCESS = CollectorRegistry()
REQUESTS = Counter(
    "stabgap_requests", "HTTP requests.", ["method", "route", "status"], registry=_PROCESS
)
LATENCY = Histogram(
    "stabgap_request_seconds", "Until the answer starts.", ["route"], registry=_PROCESS
)
_QUEUE_SHOWN = 100


@router.get("/v1/catalog", dependencies=READER + SPECS_LIMIT, response_model=responses.Catalog)
def catalog(service: CurrentService) -> JsonResponse:
    """List all that a spec can name, each with its options and defaults."""
    return JsonResponse(service.submissions.catalog())


@router.get("/v1/recipes", dependencies=READER, response_model=responses.Page[Recipe])
def list_recipes() -> JsonResponse:
    """List the ready specs that come with stabgap."""
    return JsonResponse({"items": list(recipes().values()), "next": None})


@router.get("/v1/disk", dependencies=READER, response_model=responses.DiskReport)
def disk_usage(service: CurrentService) -> JsonResponse:
    """List each experiment that has files, the largest first, and this machine's cache."""
    cached = responses.CacheUsage(budget_bytes=cache.budget(), bytes=cache.usage())
    with service.database.read() as conn:
        return JsonResponse({"items": experiments.usage(conn), "next": None, "cache": cached})


def _cluster(service: CurrentService) -> responses.Cluster:
    with service.database.read() as conn:
        nodes, why = leader.survey(conn)
        totals = {key: sum(n[key] for n in nodes) for key in responses.Capacity.__annotations__}
        return {
            "ready": why is None,
            "reason": why.text if why else None,
            "reason_code": why.code if why else None,
            "address": service.database.settings.ray_address,
            "nodes": cast(list[responses.NodeCapacity], nodes),
            "resources": cast(responses.Capacity, totals),
            "counts": runs.counts(conn),
            "running": runs.page(conn, limit=_QUEUE_SHOWN, status=RUNNING),
            "queue": runs.next_in_line(conn, _QUEUE_SHOWN),
        }


@router.get("/v1/cluster", dependencies=READER, response_model=responses.Cluster)
def cluster(service: CurrentService) -> JsonResponse:
    """Show the nodes, resources and the front of the queue. `reason` says why no run can start."""
    return JsonResponse(_cluster(service))


@router.get("/metrics", dependencies=READER, response_class=PlainTextResponse)
def prometheus(service: CurrentService) -> Response:
    stored, state = CollectorRegistry(), _cluster(service)
    Gauge("stabgap_ready", "Whether runs can start.", registry=stored).set(state["ready"])
    Gauge("stabgap_nodes", "Live Ray nodes.", registry=stored).set(len(state["nodes"]))
    for name, amount in state["resources"].items():
        Gauge(f"stabgap_{name}", "Over all nodes.", registry=stored).set(cast(float, amount))
    held_out = Gauge("stabgap_gpus_held_out", "Faulty or occupied GPUs.", registry=stored)
    held_out.set(sum(len(node["held_out"]) for node in state["nodes"]))
    for table, counts in state["counts"].items():
        gauge = Gauge(f"stabgap_{table}", "In each status.", ["status"], registry=stored)
        for status, count in counts.items():
            gauge.labels(status).set(count)
    attempts = Gauge("stabgap_attempts", "Ended attempts.", ["outcome"], registry=stored)
    with service.database.read() as conn:
        for outcome, count in runs.outcomes(conn).items():
            attempts.labels(outcome).set(count)
    return Response(exposition(_PROCESS) + exposition(stored), media_type=CONTENT_TYPE_LATEST)


class Health(TypedDict):
    status: Literal["ok", "degraded"]
    version: str
    down: dict[str, str]


class Readiness(TypedDict):
    status: Literal["ready"]


@router.get("/healthz", response_model=Health, responses={503: {"model": Health}})
async def health(request: Request) -> Response:
    """Say that the service answers. `down` gives the cause for each failing background thread."""
    down = request.app.state.service.threads.down()
    # A janitor in trouble only leaves files behind, which is no reason to be restarted.
    status = 503 if "dispatcher" in down else 200
    return JsonResponse(
        Health(status="degraded" if down else "ok", version=__version__, down=down), status
    )


@router.get("/readyz", response_model=Readiness)
def ready(request: Request) -> Response:
    """Say whether runs can start: the database answers, and a dispatcher is connected to Ray."""
    with request.app.state.service.database.read() as conn:
        _, why = leader.survey(conn)
    if why is None:
        return JsonResponse(Readiness(status="ready"))
    return problem(503, request.app.state.service.threads.down().get("dispatcher", why.text))


_TOKEN_NAME = re.compile(r"\w[\w.@-]{0,63}")


class Me(TypedDict):
    name: str | None
    role: TokenRole
    may_send_code: bool


class CreatedToken(Me):
    token: str


class NewToken(Section):
    name: str
    role: TokenRole = "user"
    may_send_code: bool = False

    @field_validator("name")
    @classmethod
    def _is_plain(cls, name: str) -> str:
        if not _TOKEN_NAME.fullmatch(name):
            raise ValueError("use up to 64 letters, digits and _ . @ -, with none of . @ - first")
        return name


@router.get("/v1/me", response_model=Me)
async def me(caller: Caller) -> JsonResponse:
    """Say whose token was sent, and what it may do."""
    return JsonResponse(Me(name=caller.name, role=caller.role, may_send_code=caller.may_send_code))


@router.post(
    "/v1/tokens",
    status_code=201,
    dependencies=ADMIN,
    response_model=CreatedToken,
    openapi_extra=takes(NewToken),
)
def create_token(service: CurrentService, caller: Caller, body: Body) -> JsonResponse:
    """Make a named token. Only this answer holds it."""
    asked = build(NewToken, body)
    if asked.may_send_code:
        if asked.role == "reader":
            raise SpecError("may_send_code", "a reader sends nothing; choose the role `user`.")
        tokens.check_may_send_code(caller)  # or an admin could grant it to themselves
    with service.database.write() as conn:
        token = tokens.create(conn, asked.name, asked.role, may_send_code=asked.may_send_code)
    return JsonResponse(asked.model_dump() | {"token": token}, 201)


@router.get("/v1/tokens", dependencies=ADMIN, response_model=responses.Page[tokens.Listed])
def list_tokens(service: CurrentService) -> JsonResponse:
    with service.database.read() as conn:
        return JsonResponse({"items": tokens.listed(conn), "next": None})


@router.delete("/v1/tokens/{name}", status_code=204, dependencies=ADMIN)
def revoke_token(service: CurrentService, name: Annotated[str, Path(pattern=NO_NUL)]) -> None:
    """Revoke a token. Its experiments go on, and belong to the next token of that name."""
    with service.database.write() as conn:
        tokens.revoke(conn, name)


_ZIP = "application/zip"


class StoredCode(TypedDict):
    digest: str
    files: list[str]


@router.post(
    "/v1/code",
    dependencies=CODE_SENDER,
    response_model=StoredCode,
    openapi_extra={"requestBody": {"required": True, **files_of(_ZIP)[200]}},
)
def store_code(service: CurrentService, body: CodeArchive) -> JsonResponse:
    """Store a zip archive of code. A spec that is posted with its digest runs that code."""
    service.submissions.check_takes_code()
    files = stored_code.unpack(body)
    with service.database.write() as conn:
        return JsonResponse(StoredCode(digest=code.store(conn, files), files=sorted(files)))


@router.get(
    "/v1/code/{digest}", dependencies=READER, response_class=Response, responses=files_of(_ZIP)
)
def get_code(service: CurrentService, digest: Annotated[str, Path(pattern=DIGEST)]) -> Response:
    with service.database.read() as conn:
        return Response(code.archive(conn, digest), media_type=_ZIP)
