"""SQL, reports and figures, and the script that draws the figures in a page."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from stabgap.errors import SpecError
from stabgap.rows import Cadence
from stabgap.spec.base import Section, build
from stabgap_api.figure_kinds import FigureKind
from stabgap_api.rest import models
from stabgap_api.rest.access import READER
from stabgap_api.rest.common import NO_NUL, Body, Id, Ids, Json, Number, Ours, files_of, takes
from stabgap_api.rest.lanes import RESULTS_LANE, SQL_LANE
from stabgap_service.db.query import run_query
from stabgap_service.figures.draw import draw, render
from stabgap_service.figures.gallery import gallery
from stabgap_service.figures.script import vega_script
from stabgap_service.figures.size import Theme
from stabgap_service.figures.subject import Subject, choose
from stabgap_service.reports.latex import latex
from stabgap_service.reports.layout import lay_out
from stabgap_service.reports.page import html_page, specs_of
from stabgap_service.reports.pivot import Axes, pivot_of
from stabgap_service.reports.render import as_csv, markdown, summary_csv
from stabgap_service.reports.report import build_report
from stabgap_service.reports.shapes import Minima, Report

router = APIRouter(tags=["results"])
_MEDIA_TYPES = {"svg": "image/svg+xml", "png": "image/png", "pdf": "application/pdf"}
_WRITERS = {
    "markdown": (markdown, "text/markdown"),
    "latex": (latex, "application/x-latex"),
    "csv": (summary_csv, "text/csv"),
}
Words = list[Annotated[str, Field(max_length=1000, pattern=NO_NUL)]]


class Sql(Section):
    query: str = Field(min_length=1, max_length=100_000, examples=["SELECT * FROM summary"])


@router.post(
    "/v1/sql",
    dependencies=READER + SQL_LANE,
    response_model=models.Answer,
    responses=files_of("text/csv"),
    openapi_extra=takes(Sql),
)
def sql(
    service: Ours,
    body: Body,
    format: Literal["json", "csv"] = "json",
    preview: Annotated[
        bool, Query(description="In JSON, give the first rows of an answer that is too long.")
    ] = False,
) -> Response:
    """Run one read-only SELECT. The answer holds all of its rows, or the query is refused."""
    settings = service.database.settings
    answer = run_query(service.database, build(Sql, body).query)
    if answer.truncated and not (preview and format == "json"):
        raise SpecError(
            "query",
            f"its answer is over the service's limit of {settings.sql_rows:,} rows or "
            f"{settings.sql_bytes:,} bytes. Select less, read it in parts with ORDER BY, LIMIT and "
            "OFFSET, or raise STABGAP_SQL_ROWS and STABGAP_SQL_BYTES on the service.",
        )
    if format == "json":
        return Json(vars(answer))
    return Response(as_csv(answer.columns, answer.rows), media_type="text/csv")


@router.get(
    "/v1/experiments/{id}/report",
    dependencies=READER + RESULTS_LANE,
    response_model=Report,
    responses=files_of(*(media_type for _, media_type in _WRITERS.values()), "text/html"),
)
def report(
    service: Ours,
    id: Id,
    also: Annotated[Ids, Query(max_length=100, description="More experiments.")] = [],  # noqa: B006
    format: Literal["json", "markdown", "latex", "csv", "html"] = "json",
    minima: Minima = "in_task",
    compare: Annotated[list[str], Query(description="Two variants' labels.")] = [],  # noqa: B006
    rows: Annotated[Words, Query(description="Settings to pivot by.")] = [],  # noqa: B006
    columns: Annotated[Words, Query(description="Likewise.")] = [],  # noqa: B006
    metrics: Annotated[Words, Query(description="A pivot's measures.")] = [],  # noqa: B006
    classifier: Annotated[list[str], Query(description="Only these.")] = [],  # noqa: B006
    variant: Annotated[list[str], Query(description="Only these.")] = [],  # noqa: B006
    best: Annotated[bool, Query(description="Only each group's best variant.")] = False,
) -> Response:
    """Means over seeds. `rows`, `columns` or `metrics` give one pivoted table instead."""
    ids, axes = [id, *also], Axes.asked(rows, columns, metrics)
    with service.database.read() as conn:
        found = build_report(conn, ids, minima, compare, classifier, variant, best=best)
        variant = list(dict.fromkeys(row["label"] for row in found["summary"]))
        pivot = pivot_of(conn, found, axes, all_classifiers=bool(classifier)) if axes else None
        if format == "html":
            charts, specs = gallery(conn, ids, classifier, variant), specs_of(conn, ids)
    laid_out = lay_out(found, pivot)
    if format == "json":
        return Json(laid_out)
    if format == "html":
        figures = {title: render(spec, "svg") for title, spec in charts.items()}
        return PlainTextResponse(html_page(laid_out, figures, specs), media_type="text/html")
    write, media_type = _WRITERS[format]
    return PlainTextResponse(write(laid_out), media_type=media_type)


@router.get(
    "/v1/figures/{kind}",
    dependencies=READER + RESULTS_LANE,
    response_model=models.Figure,
    responses=files_of(*_MEDIA_TYPES.values()),
)
def figure(
    service: Ours,
    kind: FigureKind,
    experiment: Annotated[Ids, Query(max_length=100)] = [],  # noqa: B006
    run: Number = None,
    variant: Annotated[list[str], Query(description="Only these.")] = [],  # noqa: B006
    task: Number = None,
    task_aware: bool = False,
    key: Annotated[
        str | None, Query(pattern=NO_NUL, description="Of `sweep` or `scalars`.")
    ] = None,
    classifier: Annotated[list[str], Query(description="Only these.")] = [],  # noqa: B006
    cadence: Annotated[
        Cadence | None, Query(description="The series that a curve follows.")
    ] = None,
    reference_run: Number = None,
    format: Literal["json", "svg", "png", "pdf"] = "json",
    theme: Theme = "light",
    title: bool = True,
    width: Annotated[int, Query(ge=240, le=2400)] = 780,
    height: Annotated[int | None, Query(ge=60, le=2400, description="Of each panel.")] = None,
) -> Response:
    """A figure of experiments or of one run. `json` is its Vega-Lite spec, and may be empty."""
    with service.database.read() as conn:
        chosen, labels = choose(conn, experiment, run, variant)
        subject = Subject(
            conn, chosen, labels, task, task_aware, key, reference_run, classifier, cadence
        )
        spec = draw(kind, subject, width, theme, titled=title, height=height)
    if format == "json":
        return Json(spec)
    return Response(render(spec, format), media_type=_MEDIA_TYPES[format])


@router.get("/static/vega.js", include_in_schema=False)
def vega() -> Response:
    headers = {"Cache-Control": "max-age=86400"}
    return Response(vega_script(), headers=headers, media_type="text/javascript")
