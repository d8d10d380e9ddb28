"""/v1/runs"""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import Field
from pydantic_core import to_json
from sse_starlette import EventSourceResponse

from stabgap.events import ENDED
from stabgap.rows import Cadence
from stabgap.spec.base import Section, build
from stabgap.spec.sections import Analysis
from stabgap_api.rest import models
from stabgap_api.rest.access import READER, RUNS_OWNER, RUNS_TRAINER
from stabgap_api.rest.common import (
    MAX_ID,
    NO_NUL,
    Body,
    Cursor,
    Id,
    Json,
    Limit,
    Number,
    Ours,
    Service,
    files_of,
    page,
    takes,
)
from stabgap_api.rest.lanes import SPECS_LANE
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
    options: dict[str, Any] = Field({}, description="Over the run's `analysis_options`.")
    reference_run_id: int | None = Field(None, ge=1, le=MAX_ID, description="CKA against this run.")
    reference_task: int | None = Field(None, ge=1, le=MAX_ID, description="Default: its last.")


@router.get("", response_model=models.Page[schemas.ListedRun])
def list_runs(
    service: Ours,
    cursor: Cursor = None,
    limit: Limit = 100,
    experiment_id: Number = None,
    status: tables.Status | None = None,
) -> Json:
    """Oldest first."""
    with service.database.read() as conn:
        return page(runs.page(conn, cursor or 0, limit + 1, experiment_id, status), limit)


@router.get("/{id}", response_model=schemas.RunDetails)
def get_run(service: Ours, id: Id) -> Json:
    """With its resolved spec, attempts, ended tasks and analyses."""
    with service.database.read() as conn:
        return Json(runs.get(conn, id))


def _measured(
    service: Service,
    shape: type[Any],
    run_id: int,
    cursor: int | None,
    limit: int,
    **filters: str | int | None,
) -> Json:
    with service.database.read() as conn:
        rows = runs.measured_page(conn, shape, run_id, cursor or 0, limit + 1, filters)
    return page(rows, limit, offset=cursor or 0)


@router.get("/{id}/metrics", response_model=models.Page[schemas.Metrics])
def metrics(
    service: Ours,
    id: Id,
    cursor: Cursor = None,
    limit: Many = 2000,
    classifier: Text = None,
    cadence: Cadence | None = None,
) -> Json:
    """A row for each evaluation and classifier. `classifier` is a label."""
    filters = {"classifier": classifier, "cadence": cadence}
    return _measured(service, schemas.Metrics, id, cursor, limit, **filters)


@router.get("/{id}/scalars", response_model=models.Page[schemas.Scalar])
def scalars(
    service: Ours,
    id: Id,
    cursor: Cursor = None,
    limit: Many = 2000,
    name: Text = None,
    classifier: Text = None,
    cadence: Cadence | None = None,
) -> Json:
    """What `evaluation.metrics` measured, and, with no classifier, what the method logged."""
    filters = {"name": name, "classifier": classifier, "cadence": cadence}
    return _measured(service, schemas.Scalar, id, cursor, limit, **filters)


@router.get("/{id}/class_metrics", response_model=models.Page[schemas.ClassMetrics])
def class_metrics(
    service: Ours,
    id: Id,
    cursor: Cursor = None,
    limit: Many = 2000,
    classifier: Text = None,
    task: Number = None,
) -> Json:
    """Each class's accuracy at each task's end."""
    return _measured(
        service, schemas.ClassMetrics, id, cursor, limit, classifier=classifier, task=task
    )


@router.get("/{id}/logs", response_model=models.Page[schemas.LogLine])
def logs(service: Ours, id: Id, cursor: Cursor = None, limit: Limit = 1000) -> Json:
    with service.database.read() as conn:
        runs.require(conn, id)
        return page(stream.log_lines(conn, id, cursor or 0, limit + 1), limit)


@router.get("/{id}/artifacts", response_model=models.Artifacts)
def artifacts(service: Ours, id: Id) -> Json:
    """Its checkpoints and weights, newest first, with paths under `root`."""
    with service.database.read() as conn:
        runs.require(conn, id)
        listed = files.listed(conn, id)
    return Json({"items": listed, "next": None, "root": storable(service.database.artifact_root)})


@router.get("/{id}/export", response_class=StreamingResponse, responses=files_of(_BYTES))
def export(service: Ours, id: Id, task: Number = None) -> StreamingResponse:
    """The model at a task's end, by default the last, as a file for `stabgap.load`."""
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
    service: Ours, id: Id, last_event_id: Annotated[int, Header(ge=0, le=MAX_ID)] = 0
) -> EventSourceResponse:
    """Server-sent events: the stored ones after `Last-Event-ID`, new ones, and `end`."""

    def look(cursor: int) -> tuple[schemas.ListedRun, Sequence[Mapping[str, Any]]]:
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
def cancel_run(service: Ours, id: Id) -> Json:
    """Cancel it, or its analyses. A run that has ended is left as it is."""
    with service.database.write() as conn:
        jobs.cancel(conn, tables.analyses, tables.analyses.c.run_id == id)
        jobs.cancel(conn, tables.runs, tables.runs.c.id == id)
        return Json(runs.get(conn, id))


@router.post("/{id}/retry", dependencies=RUNS_TRAINER, response_model=schemas.RunDetails)
def retry_run(service: Ours, id: Id) -> Json:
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
    return Json(run)


@router.post(
    "/{id}/analyses",
    status_code=201,
    dependencies=RUNS_TRAINER + SPECS_LANE,
    response_model=schemas.AnalysisRow,
    openapi_extra=takes(Analyses),
)
def analyse(service: Ours, id: Id, body: Body) -> Json:
    """Queue analyses of a succeeded run's stored weights. The run lists them with their status."""
    asked = build(Analyses, body)
    reference = (asked.reference_run_id, asked.reference_task)
    service.submissions.check_analysable(id)
    with service.database.write() as conn:
        return Json(runs.queue_analysis(conn, id, asked.analysis, asked.options, *reference), 201)
