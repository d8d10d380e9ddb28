"""The routes under /v1/runs."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import Field
from pydantic_core import to_json
from sse_starlette import EventSourceResponse

from stabgap.runs.events import ENDED, Cadence, DropView
from stabgap.spec.schema import Analysis
from stabgap.spec.section import Section, build
from stabgap_api.rest import responses
from stabgap_api.rest.concurrency import SPECS_LIMIT
from stabgap_api.rest.dependencies import (
    MAX_ID,
    NO_NUL,
    READER,
    RUNS_OWNER,
    RUNS_TRAINER,
    Body,
    CurrentService,
    Cursor,
    Id,
    Limit,
    Number,
    Service,
    takes,
)
from stabgap_api.rest.responses import JsonResponse, files_of, page
from stabgap_service import artifact_store, tables
from stabgap_service.db.database import is_outage
from stabgap_service.errors import ConflictError, NotFoundError, SetupError
from stabgap_service.store import files, jobs, runs, schemas, stream
from stabgap_workers.text import storable

router = APIRouter(prefix="/v1/runs", tags=["runs"], dependencies=READER)
MAX_METRIC_PAGE = 10_000
Many = Annotated[int, Query(ge=1, le=MAX_METRIC_PAGE)]
Text = Annotated[str | None, Query(min_length=1, max_length=1000, pattern=NO_NUL)]
IMPORTED = (
    "was imported, so this service does not train it; continue it where it was trained, with "
    "`stabgap train` or your own loop, and import it again."
)
_STREAM_BATCH = 500
_BYTES = "application/octet-stream"


class Analyses(Section):
    analysis: list[Analysis] = Field(min_length=1)
    options: dict[str, Any] = Field({}, description="These override `analysis_options`.")
    reference_run_id: int | None = Field(None, ge=1, le=MAX_ID, description="The run for CKA.")
    reference_task: int | None = Field(None, ge=1, le=MAX_ID, description="Its task for CKA.")


@router.get("", response_model=responses.Page[schemas.ListedRun])
def list_runs(
    service: CurrentService,
    cursor: Cursor = None,
    limit: Limit = 100,
    experiment_id: Number = None,
    status: tables.Status | None = None,
) -> JsonResponse:
    """List runs, oldest first."""
    with service.database.read() as conn:
        return page(runs.page(conn, cursor or 0, limit + 1, experiment_id, status), limit)


@router.get("/{id}", response_model=schemas.RunDetails)
def get_run(service: CurrentService, id: Id) -> JsonResponse:
    """Give a run, with its resolved spec, attempts, ended tasks and analyses."""
    with service.database.read() as conn:
        return JsonResponse(runs.get(conn, id))


def _measured(
    service: Service,
    shape: type[Any],
    run_id: int,
    cursor: int | None,
    limit: int,
    **filters: str | int | None,
) -> JsonResponse:
    with service.database.read() as conn:
        rows = runs.measured_page(conn, shape, run_id, cursor or 0, limit + 1, filters)
    return page(rows, limit, offset=cursor or 0)


@router.get("/{id}/metrics", response_model=responses.Page[schemas.Metrics])
def metrics(
    service: CurrentService,
    id: Id,
    cursor: Cursor = None,
    limit: Many = 2000,
    classifier: Text = None,
    cadence: Cadence | None = None,
) -> JsonResponse:
    """List a row for each evaluation and classifier. `classifier` is a label."""
    filters = {"classifier": classifier, "cadence": cadence}
    return _measured(service, schemas.Metrics, id, cursor, limit, **filters)


@router.get("/{id}/scalars", response_model=responses.Page[schemas.Scalar])
def scalars(
    service: CurrentService,
    id: Id,
    cursor: Cursor = None,
    limit: Many = 2000,
    name: Text = None,
    classifier: Text = None,
    cadence: Cadence | None = None,
) -> JsonResponse:
    """List what `evaluation.metrics` measured, and, with no classifier, what the method logged."""
    filters = {"name": name, "classifier": classifier, "cadence": cadence}
    return _measured(service, schemas.Scalar, id, cursor, limit, **filters)


@router.get("/{id}/class_metrics", response_model=responses.Page[schemas.ClassMetrics])
def class_metrics(
    service: CurrentService,
    id: Id,
    cursor: Cursor = None,
    limit: Many = 2000,
    classifier: Text = None,
    task: Number = None,
) -> JsonResponse:
    """List each class's accuracy at each task's end."""
    return _measured(
        service, schemas.ClassMetrics, id, cursor, limit, classifier=classifier, task=task
    )


@router.get("/{id}/switches", response_model=responses.Page[schemas.Switch])
def switches(
    service: CurrentService,
    id: Id,
    cursor: Cursor = None,
    limit: Many = 2000,
    classifier: Text = None,
    cadence: Cadence | None = None,
    task: Number = None,
) -> JsonResponse:
    """List how far accuracy on the old tasks fell in each later task, and when it came back."""
    filters: dict[str, Any] = {"classifier": classifier, "cadence": cadence, "task": task}
    return _measured(service, schemas.Switch, id, cursor, limit, **filters)


@router.get("/{id}/drop_parts", response_model=responses.Page[schemas.DropPart])
def drop_parts(
    service: CurrentService,
    id: Id,
    cursor: Cursor = None,
    limit: Many = 2000,
    view: DropView | None = None,
    cadence: Cadence | None = None,
    task: Number = None,
) -> JsonResponse:
    """List the parts of the fall in the head's accuracy on the old tasks, at each evaluation."""
    filters: dict[str, Any] = {"view": view, "cadence": cadence, "task": task}
    return _measured(service, schemas.DropPart, id, cursor, limit, **filters)


@router.get("/{id}/logs", response_model=responses.Page[schemas.LogLine])
def logs(
    service: CurrentService, id: Id, cursor: Cursor = None, limit: Limit = 1000
) -> JsonResponse:
    with service.database.read() as conn:
        runs.require(conn, id)
        return page(stream.log_lines(conn, id, cursor or 0, limit + 1), limit)


@router.get("/{id}/artifacts", response_model=responses.Artifacts)
def artifacts(service: CurrentService, id: Id) -> JsonResponse:
    """List a run's checkpoints and weights, newest first, with paths under `root`."""
    with service.database.read() as conn:
        runs.require(conn, id)
        listed = files.listed(conn, id)
    return JsonResponse(
        {"items": listed, "next": None, "root": storable(service.database.artifact_root)}
    )


@router.get("/{id}/export", response_class=StreamingResponse, responses=files_of(_BYTES))
def export(service: CurrentService, id: Id, task: Number = None) -> StreamingResponse:
    """Give the model at a task's end, by default the last, as a file for `stabgap.load`."""
    with service.database.read() as conn:
        task, path = runs.stored_weights(conn, id, task)
        has_frozen = bool(files.listed(conn, id, "frozen"))
    find = artifact_store.assemble if has_frozen else artifact_store.find
    size, open_file = find(service.database, path)
    try:  # now, since a stream that has begun cannot become an error
        file = open_file()
    except OSError as error:
        raise SetupError(f"the artifact store cannot be read: {error}") from None

    def chunks() -> Iterator[bytes]:
        with file:
            yield from iter(lambda: file.read(1 << 20), b"")

    name = f'attachment; filename="run-{id}-task-{task}.safetensors"'
    headers = {"Content-Disposition": name, "Content-Length": str(size)}
    return StreamingResponse(chunks(), headers=headers, media_type=_BYTES)


@router.get(
    "/{id}/events", response_class=EventSourceResponse, responses=files_of("text/event-stream")
)
def events(
    service: CurrentService, id: Id, last_event_id: Annotated[int, Header(ge=0, le=MAX_ID)] = 0
) -> EventSourceResponse:
    """Stream server-sent events: the stored ones after `Last-Event-ID`, new ones, and `end`."""

    def look(cursor: int) -> tuple[schemas.RunRow, Sequence[Mapping[str, Any]]]:
        with service.database.read() as conn:
            return runs.require(conn, id), stream.after(conn, id, cursor, _STREAM_BATCH)

    def message(kind: str, data: Any, **more: Any) -> dict[str, Any]:
        return {"event": kind, "data": to_json(data, ensure_ascii=True).decode(), **more}

    async def replay(cursor: int) -> AsyncIterator[dict[str, Any]]:
        progress = None
        while True:
            try:
                run, rows = await run_in_threadpool(look, cursor)
            except NotFoundError:
                yield message("end", {"status": "deleted"})
                return
            except Exception as error:
                if not is_outage(error):
                    raise
                await asyncio.sleep(1)
                continue
            for row in rows:
                cursor = row["id"]
                yield message(row["kind"], row["data"], id=str(cursor))
            if len(rows) == _STREAM_BATCH:
                continue
            if run["status"] in ENDED:
                yield message("end", {"status": run["status"]})
                return
            if run["progress"] != progress:
                yield message("progress", progress := run["progress"])
            await asyncio.sleep(0.2)

    look(MAX_ID)  # a missing run is a 404, not an empty stream
    return EventSourceResponse(replay(last_event_id))


@router.post("/{id}/cancel", dependencies=RUNS_OWNER, response_model=schemas.RunDetails)
def cancel_run(service: CurrentService, id: Id) -> JsonResponse:
    """Cancel a run and its analyses. A run that has ended is left as it is."""
    with service.database.write() as conn:
        jobs.cancel(conn, tables.analyses, tables.analyses.c.run_id == id)
        jobs.cancel(conn, tables.runs, tables.runs.c.id == id)
        return JsonResponse(runs.get(conn, id))


@router.post("/{id}/retry", dependencies=RUNS_TRAINER, response_model=schemas.RunDetails)
def retry_run(service: CurrentService, id: Id) -> JsonResponse:
    """Resume a failed, cancelled or halved run from its checkpoint."""
    with service.database.write() as conn:
        retried = jobs.retry(conn, tables.runs.c.id == id)
        run = runs.get(conn, id)
    if run["imported"]:
        raise ConflictError(f"run {id} {IMPORTED}")
    if not retried:
        raise ConflictError(
            f"run {id} is {run['status']}; only a failed, cancelled or halved run can be retried."
        )
    return JsonResponse(run)


@router.post(
    "/{id}/analyses",
    status_code=201,
    dependencies=RUNS_TRAINER + SPECS_LIMIT,
    response_model=schemas.AnalysisRow,
    openapi_extra=takes(Analyses),
)
def analyse(service: CurrentService, id: Id, body: Body) -> JsonResponse:
    """Queue analyses of a succeeded run's stored weights. The run lists them with their status."""
    asked = build(Analyses, body)
    reference = (asked.reference_run_id, asked.reference_task)
    service.submissions.check_analysable(id)
    with service.database.write() as conn:
        return JsonResponse(
            runs.queue_analysis(conn, id, asked.analysis, asked.options, *reference), 201
        )
