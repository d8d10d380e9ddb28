"""The routes that take a run folder, and that give a run as one."""

import io
import tempfile
from collections.abc import AsyncIterator, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Annotated
from uuid import UUID

from anyio import CapacityLimiter, from_thread, move_on_after, to_thread
from fastapi import APIRouter, Header, HTTPException, Query, Request
from fastapi.responses import StreamingResponse
from sqlalchemy import select
from starlette.requests import ClientDisconnect
from typing_extensions import TypedDict

from stabgap.runs.archive import MEDIA_TYPE, Archive, ArchiveMember, check_room, unpack
from stabgap.runs.schema import EVENTS, HEADER, FolderError, TooLargeError
from stabgap_api.rest.concurrency import FOLDERS_LIMIT, take_turn
from stabgap_api.rest.dependencies import READER, WRITER, Caller, CurrentService, Id
from stabgap_api.rest.responses import JsonResponse
from stabgap_service import artifact_store, tables
from stabgap_service.db.database import Database
from stabgap_service.errors import NotFoundError, SetupError
from stabgap_service.importing import ImportOutcome, import_folder, weights_ever_stored
from stabgap_service.store import runs
from stabgap_service.store.bundles import Bundle
from stabgap_service.store.tokens import Holder

_SILENT_SECONDS = 60
"""An upload that sends nothing for this long is given up."""

router = APIRouter(tags=["run folders"], dependencies=READER)
Weights = Annotated[bool, Query(description="Include the weights from each task's end.")]
_TAR = {"content": {MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}}}


class Imported(TypedDict):
    outcome: ImportOutcome
    run_id: int
    experiment_id: int
    status: str


class StoredFiles(TypedDict):
    files: list[str]


@router.post(
    "/v1/imports",
    dependencies=WRITER,
    response_model=Imported,
    responses={201: {"model": Imported, "description": "The run is new here."}},
    openapi_extra={"requestBody": {"required": True, **_TAR}},
)
async def import_run(
    service: CurrentService,
    caller: Caller,
    request: Request,
    weights: Weights = True,
    content_length: Annotated[int, Header(include_in_schema=False)] = 0,
) -> JsonResponse:
    """Store one run folder, sent as an uncompressed tar archive: all of it, or nothing."""
    home = service.database.settings.make_home()
    # A slow upload must keep no one waiting. So it has a thread apart from those that the routes
    # share, and takes its turn only when all of it is here.
    in_thread = partial(to_thread.run_sync, limiter=CapacityLimiter(1))
    try:
        check_room(content_length, home)
        scratch = tempfile.TemporaryDirectory(dir=home, prefix="import-")
        try:
            folder = Path(scratch.name)
            await in_thread(unpack, _chunks(request), folder)
            async with take_turn(request, "folders"):
                answer = await in_thread(_import, service.database, folder, weights, caller)
        finally:
            await in_thread(scratch.cleanup)
    except TooLargeError as error:
        raise HTTPException(413, str(error)) from None
    except ClientDisconnect:
        raise FolderError("the archive was cut off; send it again.") from None
    except OSError as error:
        raise SetupError(f"cannot unpack the folder in {home}: {error.strerror}.") from None
    return JsonResponse(answer, 201 if answer["outcome"] == "added" else 200)


def _import(database: Database, folder: Path, weights: bool, caller: Holder) -> Imported:
    run_id, outcome = import_folder(database, folder, weights=weights, holder=caller)
    with database.read() as conn:
        run = runs.require(conn, run_id)
    return Imported(
        outcome=outcome, run_id=run_id, experiment_id=run["experiment_id"], status=run["status"]
    )


@router.get("/v1/imports/{uuid}", response_model=StoredFiles)
def stored_files(service: CurrentService, uuid: UUID) -> JsonResponse:
    """List the weights that an import of this run may leave out, as stored already or pruned."""
    with service.database.read() as conn:
        run = conn.execute(select(tables.runs).filter_by(uuid=str(uuid))).first()
        names = weights_ever_stored(conn, run.id) if run else set()
    return JsonResponse(StoredFiles(files=sorted(names)))


@router.get(
    "/v1/runs/{id}/folder",
    dependencies=FOLDERS_LIMIT,
    response_class=StreamingResponse,
    responses={200: _TAR},
)
def run_folder(service: CurrentService, id: Id, weights: Weights = True) -> StreamingResponse:
    """Give a run as a run folder, in the tar archive that `POST /v1/imports` takes."""
    # The lines wait in a file, so that a slow download holds no connection to the database.
    events = tempfile.TemporaryFile(dir=service.database.settings.make_home())  # noqa: SIM115
    try:
        with service.database.read() as conn:
            runs.require(conn, id)
            bundle = Bundle(conn, id, weights=weights)
            header = bundle.header().content()
            events.writelines(bundle.lines())
        members = [
            ArchiveMember(HEADER, len(header), partial(io.BytesIO, header)),
            ArchiveMember(EVENTS, events.tell(), lambda: events),
            *(_stored(service.database, file["path"]) for file in bundle.weights),
        ]
        events.seek(0)
    except BaseException:
        events.close()
        raise
    archive = Archive(members)
    name = f'attachment; filename="run-{id}.tar"'
    headers = {"Content-Disposition": name, "Content-Length": str(archive.size)}
    return StreamingResponse(iter(archive), headers=headers, media_type=MEDIA_TYPE)


def _stored(database: Database, path: str) -> ArchiveMember:
    try:
        return ArchiveMember(PurePosixPath(path).name, *artifact_store.find(database, path))
    except NotFoundError as error:
        raise NotFoundError(f"{error} Or use --no-weights.") from None


def _chunks(request: Request) -> Iterator[bytes]:
    """Yield the body as it arrives, in a worker thread."""

    async def next_chunk(stream: AsyncIterator[bytes]) -> bytes | None:
        with move_on_after(_SILENT_SECONDS):
            return await anext(stream, None)
        raise HTTPException(408, f"nothing arrived for {_SILENT_SECONDS} s; send the folder again.")

    return iter(partial(from_thread.run, next_chunk, request.stream()), None)
