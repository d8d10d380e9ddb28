"""/v1/imports, and a run as a folder."""

import io
import tempfile
from collections.abc import AsyncIterator, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Annotated
from uuid import UUID

from anyio import from_thread
from fastapi import APIRouter, Depends, Header, HTTPException, Query, Request
from fastapi.responses import StreamingResponse
from sqlalchemy import select
from starlette.requests import ClientDisconnect
from typing_extensions import TypedDict

from stabgap.run_folder import FolderError
from stabgap.run_folder.archive import MEDIA_TYPE, Archive, Member, check_total, unpack
from stabgap.run_folder.header import EVENTS, HEADER, TooLargeError
from stabgap_api.rest.access import READER, WRITER, Caller
from stabgap_api.rest.common import Id, Json, Ours
from stabgap_service import artifact_store, tables
from stabgap_service.db.database import Database
from stabgap_service.errors import NotFoundError, SetupError
from stabgap_service.importing import import_folder
from stabgap_service.store import files, runs
from stabgap_service.store.bundles import Bundle
from stabgap_service.store.imports import Outcome


async def _take_turn(request: Request) -> AsyncIterator[None]:
    """Before the body is read, since it may be far too large to hold."""
    async with request.app.state.lanes["folders"].turn():
        yield


_LANE = [Depends(_take_turn, scope="function")]
router = APIRouter(tags=["run folders"], dependencies=READER)
Weights = Annotated[bool, Query(description="With the weights of each task's end.")]
_TAR = {"content": {MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}}}


class Imported(TypedDict):
    outcome: Outcome
    run_id: int
    experiment_id: int
    status: str


class StoredFiles(TypedDict):
    files: list[str]


@router.post(
    "/v1/imports",
    dependencies=WRITER + _LANE,
    response_model=Imported,
    responses={201: {"model": Imported, "description": "The run is new here."}},
    openapi_extra={"requestBody": {"required": True, **_TAR}},
)
def import_run(
    service: Ours,
    caller: Caller,
    request: Request,
    weights: Weights = True,
    content_length: Annotated[int, Header(include_in_schema=False)] = 0,
) -> Json:
    """Store one run folder, sent as an uncompressed tar archive: all of it, or nothing."""
    home = service.database.settings.make_home()
    try:
        check_total(content_length)
        with tempfile.TemporaryDirectory(dir=home, prefix="import-") as folder:
            unpack(_chunks(request), Path(folder), limited=True)
            run_id, outcome = import_folder(
                service.database, Path(folder), weights=weights, holder=caller
            )
    except TooLargeError as error:
        raise HTTPException(413, str(error)) from None
    except ClientDisconnect:
        raise FolderError("the archive was cut off; send it again.") from None
    except OSError as error:
        raise SetupError(f"cannot unpack the folder in {home}: {error.strerror}.") from None
    with service.database.read() as conn:
        run = runs.require(conn, run_id)
    answer = Imported(
        outcome=outcome, run_id=run_id, experiment_id=run["experiment_id"], status=run["status"]
    )
    return Json(answer, 201 if outcome == "added" else 200)


@router.get("/v1/imports/{uuid}", response_model=StoredFiles)
def stored_files(service: Ours, uuid: UUID) -> Json:
    """The weights files that an import of this run may leave out, since they are here."""
    with service.database.read() as conn:
        run_id = conn.scalar(select(tables.runs.c.id).where(tables.runs.c.uuid == str(uuid)))
        stored = files.weights_files(conn, run_id)[::-1] if run_id else []
    return Json(StoredFiles(files=[PurePosixPath(own["path"]).name for own in stored]))


@router.get(
    "/v1/runs/{id}/folder",
    dependencies=_LANE,
    response_class=StreamingResponse,
    responses={200: _TAR},
)
def run_folder(service: Ours, id: Id, weights: Weights = True) -> StreamingResponse:
    """The run as a run folder, in the tar archive that `POST /v1/imports` takes."""
    # The lines wait in a file, so that a slow download holds no connection to the database.
    events = tempfile.TemporaryFile(dir=service.database.settings.make_home())  # noqa: SIM115
    try:
        with service.database.read() as conn:
            runs.require(conn, id)
            bundle = Bundle(conn, id, weights=weights)
            header = bundle.header().content()
            events.writelines(bundle.lines())
        members = [
            Member(HEADER, len(header), partial(io.BytesIO, header)),
            Member(EVENTS, events.tell(), lambda: events),
            *(_stored(service.database, own["path"]) for own in bundle.weights),
        ]
        events.seek(0)
    except BaseException:
        events.close()
        raise
    archive = Archive(members)
    name = f'attachment; filename="run-{id}.tar"'
    headers = {"Content-Disposition": name, "Content-Length": str(archive.size)}
    return StreamingResponse(iter(archive), headers=headers, media_type=MEDIA_TYPE)


def _stored(database: Database, path: str) -> Member:
    try:
        return Member(PurePosixPath(path).name, *artifact_store.find(database, path))
    except NotFoundError as error:
        raise NotFoundError(f"{error} Or use --no-weights.") from None


def _chunks(request: Request) -> Iterator[bytes]:
    """The body as it arrives, for a route that runs in a thread."""

    async def following(stream: AsyncIterator[bytes]) -> bytes | None:
        return await anext(stream, None)

    return iter(partial(from_thread.run, following, request.stream()), None)
