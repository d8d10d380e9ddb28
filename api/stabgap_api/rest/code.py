"""/v1/code"""

from typing import Annotated

from fastapi import APIRouter, Path, Response
from typing_extensions import TypedDict

from stabgap import stored_code
from stabgap_api.rest.access import CODE_SENDER, READER
from stabgap_api.rest.common import Json, Ours, Received, files_of
from stabgap_service.store import code

router = APIRouter(prefix="/v1/code", tags=["code"], dependencies=READER)
DIGEST = "^[0-9a-f]{64}$"
_ZIP = "application/zip"


class StoredCode(TypedDict):
    digest: str
    files: list[str]


@router.post(
    "",
    dependencies=CODE_SENDER,
    response_model=StoredCode,
    openapi_extra={"requestBody": {"required": True, **files_of(_ZIP)[200]}},
)
def store_code(service: Ours, body: Received) -> Json:
    """Store a zip archive of Python files. A spec that is posted with its digest runs them."""
    service.submissions.check_takes_code()
    files = stored_code.unpack(body)
    with service.database.write() as conn:
        return Json(StoredCode(digest=code.store(conn, files), files=sorted(files)))


@router.get("/{digest}", response_class=Response, responses=files_of(_ZIP))
def get_code(service: Ours, digest: Annotated[str, Path(pattern=DIGEST)]) -> Response:
    with service.database.read() as conn:
        return Response(code.archive(conn, digest), media_type=_ZIP)
