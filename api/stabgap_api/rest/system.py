"""The catalog, recipes, the cluster and Prometheus."""

from typing import cast

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client import generate_latest as exposition

from stabgap_api.recipes import recipes
from stabgap_api.rest import models
from stabgap_api.rest.access import READER
from stabgap_api.rest.common import Json, Ours
from stabgap_api.rest.lanes import SPECS_LANE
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


@router.get("/v1/catalog", dependencies=READER + SPECS_LANE, response_model=models.Catalog)
def catalog(service: Ours) -> Json:
    """All that a spec can name, each with its own options and defaults."""
    return Json(service.submissions.catalog())


@router.get("/v1/recipes", dependencies=READER, response_model=models.Page[models.Recipe])
def list_recipes() -> Json:
    """Ready specs for the tables and figures of both papers."""
    return Json({"items": [vars(recipe) for recipe in recipes().values()], "next": None})


def _cluster(service: Ours) -> models.Cluster:
    with service.database.read() as conn:
        nodes, why = leader.survey(conn)
        totals = {key: sum(n[key] for n in nodes) for key in models.Resources.__annotations__}
        return {
            "ready": why is None,
            "reason": why.text if why else None,
            "reason_code": why.code if why else None,
            "address": service.database.settings.ray_address,
            "nodes": cast(list[models.Node], nodes),
            "resources": cast(models.Resources, totals),
            "counts": runs.counts(conn),
            "running": runs.page(conn, limit=_QUEUE_SHOWN, status=RUNNING),
            "queue": runs.next_in_line(conn, _QUEUE_SHOWN),
        }


@router.get("/v1/cluster", dependencies=READER, response_model=models.Cluster)
def cluster(service: Ours) -> Json:
    """Nodes, resources and the front of the queue; `reason` says why no run can start."""
    return Json(_cluster(service))


@router.get("/metrics", dependencies=READER, response_class=PlainTextResponse)
def prometheus(service: Ours) -> Response:
    stored, state = CollectorRegistry(), _cluster(service)
    Gauge("stabgap_ready", "Whether runs can start.", registry=stored).set(state["ready"])
    Gauge("stabgap_nodes", "Live Ray nodes.", registry=stored).set(len(state["nodes"]))
    for name, amount in state["resources"].items():
        Gauge(f"stabgap_{name}", "Over all nodes.", registry=stored).set(cast(float, amount))
    for table, counts in state["counts"].items():
        gauge = Gauge(f"stabgap_{table}", "In each status.", ["status"], registry=stored)
        for status, count in counts.items():
            gauge.labels(status).set(count)
    attempts = Gauge("stabgap_attempts", "Ended attempts.", ["outcome"], registry=stored)
    with service.database.read() as conn:
        for outcome, count in runs.outcomes(conn).items():
            attempts.labels(outcome).set(count)
    return Response(exposition(_PROCESS) + exposition(stored), media_type=CONTENT_TYPE_LATEST)
