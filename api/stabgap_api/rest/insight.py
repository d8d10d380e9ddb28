"""/v1/sql and /v1/figures"""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from pydantic import Field

from stabgap.spec.base import Section, build
from stabgap_api.figure_kinds import FigureKind
from stabgap_api.rest.common import NO_NUL, READER, Body, Json, Ours, takes
from stabgap_api.rest.experiments import Ids
from stabgap_api.rest.runs import Number
from stabgap_service.db.query import run_query
from stabgap_service.errors import ConflictError
from stabgap_service.figures.data import groups
from stabgap_service.reports.render import as_csv

router = APIRouter(prefix="/v1", tags=["results"], dependencies=READER)
_NEEDS = {
    "steps": "set evaluation.first_steps",
    "sweep": "it needs a sweep with a succeeded run",
    "probe": "run `stabgap analyze` with probe",
    "probe-tasks": "run `stabgap analyze` with probe",
    "cka": "run `stabgap analyze` with cka",
    "tsne": "run `stabgap analyze` with tsne",
}


class Sql(Section):
    query: str = Field(min_length=1, max_length=100_000, examples=["SELECT * FROM summary"])


@router.post("/sql", openapi_extra=takes(Sql))
def sql(service: Ours, body: Body, format: Literal["json", "csv"] = "json") -> Response:
    """One read-only SELECT, under a deadline, a row cap and a size cap."""
    answer = run_query(service.database, build(Sql, body).query)
    if format == "json":
        return Json(vars(answer))
    headers = {"Stabgap-Truncated": str(answer.truncated).lower()}
    return Response(as_csv(answer.columns, answer.rows), headers=headers, media_type="text/csv")


@router.get("/figures/{kind}")
def figure(
    service: Ours,
    kind: FigureKind,
    experiment: Annotated[Ids, Query(max_length=100)] = [],  # noqa: B006
    run: Number = None,
    variant: Annotated[list[str], Query(description="Only these.")] = [],  # noqa: B006
    task: Number = None,
    task_aware: bool = False,
    key: Annotated[str | None, Query(pattern=NO_NUL, description="Of `sweep`.")] = None,
    format: Literal["json", "svg", "png", "pdf"] = "json",
    theme: Literal["light", "dark"] = "light",
    width: Annotated[int, Query(ge=240, le=2400)] = 780,
) -> Response:
    """A figure of experiments or of one run. `json` is its Vega-Lite spec, and may be empty."""
    from stabgap_service.figures.kinds import Figure  # Altair is slow to import

    with service.database.read() as conn:
        chosen = groups(conn, experiment, run, variant)
        spec = Figure(conn, chosen, task, task_aware, key, width).draw(kind, theme)
    if format == "json":
        return Json(spec)
    if not spec["datasets"]["rows"]:
        fix = _NEEDS.get(kind, "check the task, or wait for training to reach it")
        raise ConflictError(f"there are no rows for the {kind} figure; {fix}.")
    import vl_convert

    if format == "svg":
        return Response(
            vl_convert.vegalite_to_svg(spec, allowed_base_urls=[]), media_type="image/svg+xml"
        )
    if format == "png":
        return Response(
            vl_convert.vegalite_to_png(spec, scale=2, allowed_base_urls=[]), media_type="image/png"
        )
    return Response(
        vl_convert.vegalite_to_pdf(spec, allowed_base_urls=[]), media_type="application/pdf"
    )
