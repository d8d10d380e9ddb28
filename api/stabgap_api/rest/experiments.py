"""The routes under /v1/experiments."""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Header, Query, Response
from pydantic import Field, field_validator
from sqlalchemy import Connection, select

from stabgap.spec.command import COMMAND_KEYS, CommandSpec
from stabgap.spec.expand import check_seeds
from stabgap.spec.extends import written_out
from stabgap.spec.keys import states_command
from stabgap.spec.schema import SECTIONS, Label, Seed
from stabgap.spec.section import Section, build
from stabgap_api.rest import responses
from stabgap_api.rest.concurrency import RESULTS_LIMIT, SPECS_LIMIT
from stabgap_api.rest.dependencies import (
    DIGEST,
    EXPERIMENTS_OWNER,
    EXPERIMENTS_TRAINER,
    NO_NUL,
    READER,
    SUBMITTER,
    Body,
    Caller,
    CurrentService,
    Cursor,
    Id,
    Limit,
    takes,
)
from stabgap_api.rest.responses import JsonResponse, page
from stabgap_api.rest.runs import IMPORTED
from stabgap_service import tables
from stabgap_service.dispatch.plan import resource_warnings
from stabgap_service.errors import ConflictError
from stabgap_service.estimate import estimate
from stabgap_service.results.makeup import Makeup, makeup_of
from stabgap_service.store import adding, experiments, halving, jobs, leader, runs, schemas, tokens
from stabgap_service.store.code import CodeOrigin

router = APIRouter(prefix="/v1/experiments", tags=["experiments"], dependencies=READER)
_Word = Annotated[str, Field(max_length=200, pattern=NO_NUL)]

_SPEC: dict[str, Any] = {
    "type": "object",
    "description": "An experiment spec, as JSON or YAML. See docs/spec.md and /v1/catalog.",
    "properties": {
        name: {"anyOf": [{"type": "string"}, model.model_json_schema()]}
        for name, model in SECTIONS.items()
    }
    | {name: CommandSpec.model_json_schema()["properties"][name] for name in COMMAND_KEYS},
    "examples": [{"data": "digits", "seeds": [0, 1, 2]}],
}


class Seeds(Section):
    seeds: list[Seed]


class Variants(Section):
    variants: dict[Label, dict[str, Any] | None] = Field(min_length=1)


class Prune(Section):
    keep: Literal["last", "none"]


class Edit(Section):
    """A field that is left out stays as it is."""

    name: Label | None = None
    tags: list[Label] | None = Field(None, max_length=100)
    notes: str | None = Field(None, max_length=10_000, description="Empty removes them.")
    was: dict[Literal["name", "tags", "notes"], Any] = Field(
        {}, description="Values that the caller last saw. If one has changed, the answer is a 409."
    )

    @field_validator("name")
    @classmethod
    def _is_visible(cls, name: str | None) -> str | None:
        if name and not name.strip():
            raise ValueError("it is only spaces; type a name")
        return name and name.strip()


def _whole(conn: Connection, experiment_id: int) -> responses.ExperimentWithRuns:
    found = experiments.get(conn, experiment_id)
    return {**found, "runs": runs.page(conn, experiment_id=experiment_id)}


@router.post(
    "",
    status_code=201,
    dependencies=SUBMITTER + SPECS_LIMIT,
    response_model=responses.Submitted,
    responses={200: {"model": responses.DryRun, "description": "A dry run."}},
    openapi_extra=takes(_SPEC),
)
def submit(
    service: CurrentService,
    caller: Caller,
    document: Body,
    dry_run: bool = False,
    code: Annotated[str | None, Query(pattern=DIGEST, description="From POST /v1/code.")] = None,
    git_commit: Annotated[str | None, Query(pattern="^[0-9a-f]{7,64}$")] = None,
    git_dirty: bool | None = None,
    idempotency_key: Annotated[str | None, Header(max_length=255)] = None,
) -> JsonResponse:
    """Validate a spec, expand it into runs and queue them. A dry run only returns the runs."""
    document = written_out(document)
    if states_command(document):
        tokens.check_may_send_code(caller)
    if dry_run:
        plan = service.submissions.plan(document, code)
        planned = [
            responses.CheckedRun(variant=variant.label, seed=seed, spec=variant.spec_with(seed))
            for seed in plan.seeds
            for variant in plan.variants
        ]
        with service.database.read() as conn:
            cost = estimate(conn, plan.variants, len(plan.seeds))
            nodes, _ = leader.survey(conn)
        asked = [variant.spec["resources"] for variant in plan.variants]
        elastic = service.database.settings.cluster_can_grow
        warnings = resource_warnings(asked, nodes, elastic=elastic)
        return JsonResponse(
            responses.DryRun(
                id=None, status="valid", runs=planned, estimate=cost, warnings=warnings
            )
        )
    source = CodeOrigin(code, git_commit, git_dirty)
    created = service.submissions.submit(document, idempotency_key, caller.name, source)
    with service.database.read() as conn:
        answer = _whole(conn, created)
    prefix = quote(service.database.settings.path_prefix)
    return JsonResponse(answer, 201, {"Location": f"{prefix}/v1/experiments/{created}"})


@router.get("", response_model=responses.Page[schemas.ListedExperiment])
def list_experiments(
    service: CurrentService,
    cursor: Cursor = None,
    limit: Limit = 50,
    search: _Word | None = None,
    owner: _Word | None = None,
    tag: Annotated[list[_Word], Query(max_length=100, description="It must have every one.")] = [],  # noqa: B006
) -> JsonResponse:
    """List experiments, newest first. `search` is that of `stabgap list`."""
    with service.database.read() as conn:
        found = experiments.page(conn, cursor, limit + 1, search=search, owner=owner, tags=tag)
    return page(found, limit)


@router.get("/{id}", response_model=responses.ExperimentWithRuns)
def get_experiment(service: CurrentService, id: Id, with_runs: bool = True) -> JsonResponse:
    """Give an experiment, with its runs unless `with_runs` is false."""
    with service.database.read() as conn:
        return JsonResponse(_whole(conn, id) if with_runs else experiments.get(conn, id))


@router.patch(
    "/{id}",
    dependencies=EXPERIMENTS_OWNER,
    response_model=schemas.ExperimentDetails,
    openapi_extra=takes(Edit),
)
def edit_experiment(service: CurrentService, id: Id, body: Body) -> JsonResponse:
    """Change an experiment's name, tags or notes. The spec stays as it was posted."""
    asked = build(Edit, body).model_dump()
    seen = asked.pop("was")
    values = {key: None if v == "" else v for key, v in asked.items() if v is not None}
    with service.database.write() as conn:
        experiments.edit_unless_changed(conn, id, values, seen)
        return JsonResponse(experiments.get(conn, id))


@router.get(
    "/{id}/results", dependencies=RESULTS_LIMIT, response_model=responses.Page[schemas.Result]
)
def results(service: CurrentService, id: Id) -> JsonResponse:
    """Give an experiment's rows of the `results` view."""
    with service.database.read() as conn:
        experiments.require(conn, id)
        return JsonResponse({"items": runs.result_rows(conn, id), "next": None})


@router.get("/{id}/spec", response_model=responses.PostedSpec)
def current_spec(service: CurrentService, id: Id) -> Response:
    """Give the spec as posted, with the experiment's present name, tags, seeds and variants."""
    with service.database.read() as conn:
        old, posted = _whole(conn, id), adding.whole_spec(conn, id)
    seeds = list(dict.fromkeys(run["seed"] for run in old["runs"]))
    spec = posted | {"name": old["name"], "tags": old["tags"], "seeds": seeds}
    # Laid out for an editor, since JavaScript would turn the 1.0 of a range into a whole number.
    return Response(json.dumps(spec, indent=2, ensure_ascii=False), media_type="application/json")


@router.get("/{id}/settings", dependencies=RESULTS_LIMIT, response_model=Makeup)
def settings(service: CurrentService, id: Id) -> JsonResponse:
    """Give the values that each setting takes in an experiment's runs, and the code they ran."""
    with service.database.read() as conn:
        return JsonResponse(makeup_of(conn, id))


@router.post(
    "/{id}/seeds",
    dependencies=EXPERIMENTS_TRAINER + SPECS_LIMIT,
    response_model=responses.ExperimentWithRuns,
    openapi_extra=takes(Seeds),
)
def add_seeds(service: CurrentService, id: Id, body: Body) -> JsonResponse:
    """Queue the seeds that each variant lacks."""
    service.submissions.add_seeds(id, check_seeds(build(Seeds, body).seeds))
    return get_experiment(service, id)


@router.post(
    "/{id}/variants",
    dependencies=EXPERIMENTS_TRAINER + SPECS_LIMIT,
    response_model=responses.ExperimentWithRuns,
    openapi_extra=takes(Variants),
)
def add_variants(service: CurrentService, id: Id, body: Body) -> JsonResponse:
    """Queue more named variants, with the experiment's sweep, seeds and stored code."""
    service.submissions.add_variants(id, build(Variants, body).variants)
    return get_experiment(service, id)


@router.post(
    "/{id}/cancel", dependencies=EXPERIMENTS_OWNER, response_model=responses.ExperimentWithRuns
)
def cancel_experiment(service: CurrentService, id: Id) -> JsonResponse:
    """Cancel an experiment's unfinished runs and analyses. Rows and checkpoints stay."""
    in_experiment = tables.runs.c.experiment_id == id
    with service.database.write() as conn:
        run_ids = select(tables.runs.c.id).where(in_experiment)
        jobs.cancel(conn, tables.analyses, tables.analyses.c.run_id.in_(run_ids))
        jobs.cancel(conn, tables.runs, in_experiment)
        return JsonResponse(_whole(conn, id))


@router.post(
    "/{id}/retry", dependencies=EXPERIMENTS_TRAINER, response_model=responses.ExperimentWithRuns
)
def retry_experiment(service: CurrentService, id: Id) -> JsonResponse:
    """Resume failed and cancelled runs from their checkpoints. Halved runs stay stopped."""
    with service.database.write() as conn:
        if experiments.is_imported(conn, id):
            raise ConflictError(f"experiment {id} {IMPORTED}")
        jobs.retry(conn, (tables.runs.c.experiment_id == id) & ~halving.STOPPED)
        return JsonResponse(_whole(conn, id))


@router.post(
    "/{id}/prune",
    dependencies=EXPERIMENTS_OWNER,
    response_model=responses.Pruned,
    openapi_extra=takes(Prune),
)
def prune(service: CurrentService, id: Id, body: Body) -> JsonResponse:
    """Delete the weights of an experiment's succeeded runs, or all but the last. Rows stay."""
    keep = build(Prune, body).keep
    with service.database.write() as conn:
        sizes = experiments.prune(conn, id, keep)
    with suppress(Exception):  # what is missed now stays on the janitor's list
        service.janitor.tidy()
    return JsonResponse(responses.Pruned(files=len(sizes), bytes=sum(sizes)))


@router.delete("/{id}", status_code=204, dependencies=EXPERIMENTS_OWNER)
def delete_experiment(service: CurrentService, id: Id) -> None:
    """Stop an experiment's runs, and remove its rows and files."""
    with service.database.write() as conn:
        run_ids = experiments.remove(conn, id)
    with suppress(Exception):  # what is missed now stays on the janitor's list
        service.janitor.sweep_deleted(run_ids)
