"""SQL, reports and figures, and the script that draws the figures in a page."""

from dataclasses import replace
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field, FiniteFloat

from stabgap.errors import SpecError
from stabgap.runs.events import Cadence
from stabgap.spec.section import Section, build
from stabgap_api.figure_kinds import FigureKind
from stabgap_api.rest.concurrency import RESULTS_LIMIT, SQL_LIMIT
from stabgap_api.rest.dependencies import (
    NO_NUL,
    READER,
    Body,
    CurrentService,
    Id,
    Ids,
    Number,
    takes,
)
from stabgap_api.rest.responses import JsonResponse, SqlAnswer, VegaLiteSpec, files_of
from stabgap_service.db.query import run_query
from stabgap_service.results.figures.converter import vega_script
from stabgap_service.results.figures.draw import draw, gallery, render
from stabgap_service.results.figures.kinds import Offer, offer
from stabgap_service.results.figures.style import Legend, PaperWidth, Style, Theme
from stabgap_service.results.figures.subject import choose
from stabgap_service.results.latex import latex
from stabgap_service.results.measures import View
from stabgap_service.results.pivot import Axes
from stabgap_service.results.render import as_csv, html_page, markdown, summary_csv
from stabgap_service.results.report import build_report, specs_of
from stabgap_service.results.shapes import Minima, Report

router = APIRouter(tags=["results"])
_MEDIA_TYPES = {"svg": "image/svg+xml", "png": "image/png", "pdf": "application/pdf"}
_WRITERS = {
    "markdown": (markdown, "text/markdown"),
    "latex": (latex, "application/x-latex"),
    "csv": (summary_csv, "text/csv"),
}
Words = list[Annotated[str, Field(max_length=1000, pattern=NO_NUL)]]
ClassifierQuery = Annotated[list[str], Query(description="Show only these classifiers.")]
VariantQuery = Annotated[list[str], Query(description="Show only these variants.")]
BestQuery = Annotated[bool, Query(description="Only each group's best variant.")]
AxisLabel = Annotated[str | None, Query(max_length=200, pattern=NO_NUL)]
Width = Annotated[int, Field(ge=240, le=2400)] | PaperWidth


class Sql(Section):
    query: str = Field(min_length=1, max_length=100_000, examples=["SELECT * FROM summary"])


@router.post(
    "/v1/sql",
    dependencies=READER + SQL_LIMIT,
    response_model=SqlAnswer,
    responses=files_of("text/csv"),
    openapi_extra=takes(Sql),
)
def sql(
    service: CurrentService,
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
        return JsonResponse(vars(answer))
    return Response(as_csv(answer.columns, answer.rows), media_type="text/csv")


@router.get(
    "/v1/experiments/{id}/report",
    dependencies=READER + RESULTS_LIMIT,
    response_model=Report,
    responses=files_of(*(media_type for _, media_type in _WRITERS.values()), "text/html"),
)
def report(
    service: CurrentService,
    id: Id,
    also: Annotated[Ids, Query(max_length=100, description="More experiments.")] = [],  # noqa: B006
    format: Literal["json", "markdown", "latex", "csv", "html"] = "json",
    minima: Minima = "in_task",
    compare: Annotated[list[str], Query(description="Two variants' labels.")] = [],  # noqa: B006
    against: Annotated[
        str | None, Query(description="A variant or a classifier to pair the others with.")
    ] = None,
    rows: Annotated[Words, Query(description="Settings to pivot by.")] = [],  # noqa: B006
    columns: Annotated[Words, Query(description="Settings to pivot by, across.")] = [],  # noqa: B006
    metrics: Annotated[Words, Query(description="Measures to show and compare.")] = [],  # noqa: B006
    classifier: ClassifierQuery = [],  # noqa: B006
    variant: VariantQuery = [],  # noqa: B006
    best: BestQuery = False,
) -> Response:
    """Report means over seeds. `rows`, `columns` or `metrics` give one pivoted table instead."""
    ids, axes = [id, *also], Axes.asked(rows, columns, metrics)
    with service.database.read() as conn:
        found = build_report(
            conn,
            ids,
            minima=minima,
            compare=compare,
            against=against,
            classifiers=classifier,
            variants=variant,
            best=best,
            axes=axes,
        )
        if format == "html":
            shown = list(dict.fromkeys(row["label"] for row in found["summary"]))
            charts, specs = gallery(conn, ids, classifier, shown), specs_of(conn, ids)
    if format == "json":
        return JsonResponse(found)
    if format == "html":
        figures = {title: render(spec, "svg") for title, spec in charts.items()}
        return PlainTextResponse(html_page(found, figures, specs), media_type="text/html")
    write, media_type = _WRITERS[format]
    return PlainTextResponse(write(found), media_type=media_type)


@router.get("/v1/figures", dependencies=READER + RESULTS_LIMIT)
def figures(
    service: CurrentService,
    experiment: Annotated[Ids, Query(max_length=100)] = [],  # noqa: B006
    run: Number = None,
    variant: VariantQuery = [],  # noqa: B006
    best: BestQuery = False,
) -> Offer:
    """List the kinds of figure, and what each needs if these runs lack its data."""
    with service.database.read() as conn:
        subject = choose(conn, experiment, run, variant)
        return offer(subject.only_the_best() if best else subject)


@router.get(
    "/v1/figures/{kind}",
    dependencies=READER + RESULTS_LIMIT,
    response_model=VegaLiteSpec,
    responses=files_of(*_MEDIA_TYPES.values()),
)
def figure(
    service: CurrentService,
    kind: FigureKind,
    experiment: Annotated[Ids, Query(max_length=100)] = [],  # noqa: B006
    run: Number = None,
    variant: VariantQuery = [],  # noqa: B006
    best: BestQuery = False,
    task: Number = None,
    task_aware: bool = False,
    key: Annotated[
        str | None,
        Query(pattern=NO_NUL, description="The setting of `sweep`, or a name in `scalars`."),
    ] = None,
    classifier: ClassifierQuery = [],  # noqa: B006
    cadence: Annotated[
        Cadence | None, Query(description="The series that a curve follows.")
    ] = None,
    view: Annotated[View | None, Query(description="The view that `why` draws.")] = None,
    reference_run: Number = None,
    format: Literal["json", "svg", "png", "pdf"] = "json",
    theme: Theme = "light",
    title: bool = True,
    width: Annotated[Width, Query(description="In points, or a paper's column or page.")] = 780,
    height: Annotated[int | None, Query(ge=60, le=2400, description="Each panel's height.")] = None,
    legend: Legend = "bottom",
    label: Annotated[Words, Query(max_length=100, description="Each is `NAME=LABEL`.")] = [],  # noqa: B006
    x_label: AxisLabel = None,
    y_label: AxisLabel = None,
    y_range: Annotated[list[FiniteFloat], Query(description="The low and the high end.")] = [],  # noqa: B006
) -> Response:
    """Draw experiments or one run. `json` is its Vega-Lite spec, and may be empty."""
    style = Style(width, height, theme, title, legend, x_label, y_label, y_range, label)
    with service.database.read() as conn:
        subject = replace(
            choose(conn, experiment, run, variant),
            task=task,
            task_aware=task_aware,
            key=key,
            reference_run=reference_run,
            classifiers=classifier,
            cadence=cadence,
            view=view,
        )
        spec = draw(kind, subject.only_the_best() if best else subject, style)
    if format == "json":
        return JsonResponse(spec)
    return Response(render(spec, format), media_type=_MEDIA_TYPES[format])


@router.get("/static/vega.js", include_in_schema=False)
def vega() -> Response:
    headers = {"Cache-Control": "max-age=86400"}
    return Response(vega_script(), headers=headers, media_type="text/javascript")
