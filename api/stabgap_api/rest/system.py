"""The catalog, recipes, the cluster, health and Prometheus."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client import generate_latest as exposition

from stabgap import __version__
from stabgap.events import Row
from stabgap_api.recipes import recipes
from stabgap_api.rest.common import READER, Json, Ours
from stabgap_api.rest.problems import problem
from stabgap_service.store import leader, runs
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


@router.get("/v1/catalog", dependencies=READER)
def catalog(service: Ours) -> Json:
    """The installed methods, data sets and backbones, with their own options and defaults."""
    return Json(service.submissions.catalog().describe())


@router.get("/v1/recipes", dependencies=READER)
def list_recipes() -> Json:
    """Ready specs for the tables and figures of both papers."""
    return Json({"items": [vars(recipe) for recipe in recipes().values()], "next": None})


def _cluster(service: Ours) -> Row:
    with service.database.read() as conn:
        nodes, why = leader.cluster(conn)
        return {
            "ready": why is None,
            "reason": why,
            "address": service.database.settings.ray_address,
            "nodes": nodes,
            "resources": {
                key: sum(n[key] for n in nodes)
                for key in ("cpus", "gpus", "cpus_used", "gpus_used")
            },
            "counts": runs.counts(conn),
            "running": runs.page(conn, limit=_QUEUE_SHOWN, status=RUNNING),
            "queue": runs.next_in_line(conn, _QUEUE_SHOWN),
        }


@router.get("/v1/cluster", dependencies=READER)
def cluster(service: Ours) -> Json:
    """Nodes, resources and the front of the queue; `reason` says why no run can start."""
    return Json(_cluster(service))


@router.get("/healthz")
async def health() -> Json:
    """The process answers."""
    return Json({"status": "ok", "version": __version__})


@router.get("/readyz")
def ready(service: Ours) -> Response:
    """The database answers and a dispatcher has Ray. Specs are accepted even without Ray."""
    with service.database.read() as conn:
        _, why = leader.cluster(conn)
    return problem(503, why) if why else Json({"status": "ready"})


@router.get("/metrics", dependencies=READER)
def prometheus(service: Ours) -> Response:
    stored, state = CollectorRegistry(), _cluster(service)
    Gauge("stabgap_ready", "Whether runs can start.", registry=stored).set(state["ready"])
    Gauge("stabgap_nodes", "Live Ray nodes.", registry=stored).set(len(state["nodes"]))
    for name, amount in state["resources"].items():
        Gauge(f"stabgap_{name}", "Over all nodes.", registry=stored).set(amount)
    for table, counts in state["counts"].items():
        gauge = Gauge(f"stabgap_{table}", "In each status.", ["status"], registry=stored)
        for status, count in counts.items():
            gauge.labels(status).set(count)
    attempts = Gauge("stabgap_attempts", "Ended attempts.", ["outcome"], registry=stored)
    with service.database.read() as conn:
        for outcome, count in runs.outcomes(conn).items():
            attempts.labels(outcome).set(count)
    return Response(exposition(_PROCESS) + exposition(stored), media_type=CONTENT_TYPE_LATEST)
