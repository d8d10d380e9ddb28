"""A run folder into SQL, through the ingest that stores an actor's events."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import PurePosixPath
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError
from sqlalchemy import Connection, delete, exc, func, insert, select

from stabgap.metrics import COLUMNS
from stabgap.run_folder import FolderError, History
from stabgap.run_folder.header import EVENTS, HEADER, first_problem
from stabgap.run_folder.lines import Line, lines
from stabgap.spec.expand import check_size
from stabgap.spec.keys import flatten
from stabgap.spec.sections import Analysis, Label
from stabgap_service.db.database import now
from stabgap_service.errors import ConflictError, ForbiddenError
from stabgap_service.reasons import Code, Reason, columns
from stabgap_service.store import files, jobs, origins, stream, tokens
from stabgap_service.store.adding import param_rows
from stabgap_service.store.experiments import lock
from stabgap_service.store.ingest import store_events
from stabgap_service.tables import (
    CANCELLED,
    FAILED,
    SUCCEEDED,
    analyses,
    artifacts,
    attempts,
    experiments,
    run_params,
    runs,
)
from stabgap_workers.text import storable

Outcome = Literal["added", "updated", "unchanged"]
_UNFINISHED = Reason(Code.UNFINISHED, "its folder has not ended; import it again when it has")


@dataclass(frozen=True)
class Standing:
    """What importing a folder would do."""

    outcome: Outcome
    experiment_id: int | None
    run_id: int | None
    files: dict[str, str]
    """The path of each weights file that is stored already, by its name."""


class _Facts(BaseModel):
    """What the tables take from a spec. That of a user's own loop has only some of it."""

    method: Label = Field("unknown", alias="method.name")
    dataset: Label = Field("unknown", alias="data.name")
    backbone: Label = Field("unknown", alias="model.backbone")
    split: Literal["test", "validation"] = Field("test", alias="evaluation.split")
    tags: list[Label] = Field([], max_length=100)
    analysis: list[Analysis] = []
    keep_weights: Literal["all", "last", "none"] = "all"


def standing(conn: Connection, history: History, *, weights: bool) -> Standing:
    header = history.header
    experiment_id = origins.find_experiment(conn, header.experiment)
    if (run_id := origins.find_run(conn, header, experiment_id)) is None:
        return Standing("added", experiment_id, None, {})
    run = conn.execute(select(runs).where(runs.c.id == run_id)).one()
    known = run.uuid or origins.run_uuid(origins.database_id(conn), run.id, run.created_at)
    if str(known) != str(header.uuid):
        raise ConflictError(
            f"experiment {experiment_id} already has another run of the variant {header.variant} "
            f"with seed {header.seed} (run {run_id}). Give this one another name, variant or "
            f"seed, or `stabgap delete {experiment_id}` first."
        )
    if (run.experiment_id, run.variant, run.seed) != (experiment_id, header.variant, header.seed):
        raise ConflictError(
            f"it has the UUID of run {run_id}, but another experiment, variant or seed. If it is "
            f"another run, give it a new uuid in {HEADER}."
        )
    stored = files.weights(conn, run_id)
    later = run.imported and history.until > run.finished_at
    fuller = weights and history.until == run.finished_at and history.weights.keys() - stored
    reads_it = (analyses.c.run_id == run_id) | (analyses.c.reference_run_id == run_id)
    analysed = select(analyses.c.id).where(reads_it, analyses.c.status != FAILED)
    # A copy replaces the run whole, so it must not undo a success or what was computed here.
    loses = (run.status == SUCCEEDED and not history.succeeded) or conn.scalar(analysed)
    changes = run.imported and (later or fuller) and not loses
    by_name = {PurePosixPath(f["path"]).name: f["path"] for f in files.weights_files(conn, run_id)}
    return Standing("updated" if changes else "unchanged", experiment_id, run_id, by_name)


def lock_experiment(conn: Connection, history: History, holder: tokens.Holder) -> None:
    """Make the folder's experiment if need be, and hold it against other imports."""
    header = history.header
    if origins.find_experiment(conn, header.experiment) is None:
        values = {"name": header.name, "tags": _facts(history).tags, "created_at": now()}
        values |= {"spec": header.posted or header.spec, "import_key": header.experiment}
        with suppress(exc.IntegrityError), conn.begin_nested():  # another import made it first
            conn.execute(insert(experiments).values(owner=holder.name, **values))
    found = origins.find_experiment(conn, header.experiment)
    assert found is not None
    lock(conn, found)
    try:
        tokens.check_owner(conn, holder, found)
    except ForbiddenError as error:
        advice = "This folder would join it, having its spec or name; give yours another name."
        raise ForbiddenError(f"{error} {advice}") from None


def add_run(conn: Connection, history: History, before: Standing) -> int:
    """An earlier copy of the run gives way, and leaves it its id."""
    header, facts, tried = history.header, _facts(history), history.attempts
    if before.run_id:
        conn.execute(delete(runs).where(runs.c.id == before.run_id))
    siblings = select(func.count()).where(runs.c.experiment_id == before.experiment_id)
    check_size(conn.execute(siblings).scalar_one() + 1)
    status, reason = _ending(history)
    spec = {"keep_weights": "all" if history.weights else "none"} | header.spec
    spec["seeds"] = [header.seed]
    row = facts.model_dump(include={"method", "dataset", "backbone", "split"}) | columns(reason)
    row |= {"experiment_id": before.experiment_id, "variant": header.variant, "seed": header.seed}
    row |= {"uuid": str(header.uuid), "imported": True, "spec": spec, "overrides": header.overrides}
    row |= {"status": status, "attempt": len(tried), "created_at": header.created_at}
    row |= {"started_at": tried[0].started_at if tried else None, "finished_at": history.until}
    # For later analyses, which need not have a machine like the one that trained it.
    row |= {"priority": 0, "cpus": max(tried[0].threads, 1) if tried else 1, "cpus_auto": True}
    row |= {"traceback": _traceback(history) if status == FAILED else None}
    row |= {"id": before.run_id} if before.run_id else {}
    run_id: int = conn.execute(insert(runs).values(row).returning(runs.c.id)).scalar_one()
    conn.execute(insert(run_params), param_rows(run_id, spec))
    return run_id


def add_events(conn: Connection, history: History, run_id: int, paths: dict[str, str]) -> None:
    """`paths` says where each weights file that is to count is stored, by its name."""
    loaded = {attempt.checkpoint for attempt in history.attempts}
    # A checkpoint is recorded only so that the attempt that loaded it can roll back to it.
    paths = {name: f"{files.run_folder(run_id)}/{name}" for name in loaded if name} | paths
    for number, own in groupby(_numbered(history), lambda pair: pair[0]):
        if number:
            conn.execute(insert(attempts).values(run_id=run_id, **_attempt(history, number)))
        events = (e for _, line in own for e in _as_an_actors(history, number, line, paths))
        try:
            store_events(conn, run_id, number, events)
        except exc.IntegrityError as error:
            cause = str(error.orig).strip().replace("\n", " ")[:300]
            raise FolderError(
                f"{EVENTS} holds a row twice ({cause}); copy the folder again."
            ) from None
    conn.execute(delete(artifacts).filter_by(run_id=run_id, kind="checkpoint"))

    status, reason = _ending(history)
    if history.failure and status == SUCCEEDED:
        why = Reason(Code.ERROR, storable(history.failure["reason"]))
        jobs.record_failed_analysis(conn, run_id, why, _traceback(history))
    news = {"status": status, **columns(reason), "attempt": len(history.attempts)}
    stream.append(conn, run_id, [("status", news)])
    if status == FAILED and (trace := _traceback(history)):
        stream.append(conn, run_id, [("log", {"level": "error", "message": trace.rstrip()})])


def _facts(history: History) -> _Facts:
    spec = history.header.spec
    try:
        facts = _Facts.model_validate(flatten(spec))
    except ValidationError as invalid:
        raise FolderError(f"the spec in {HEADER} is not valid: {first_problem(invalid)}.") from None
    if history.trained and not (facts.analysis and "analysis_options" in spec):
        raise FolderError(f"{EVENTS} says that analyses follow, but the spec names none.")
    return facts


def _ending(history: History) -> tuple[str, Reason | None]:
    """Nothing here will take an unfinished run further, so it is neither queued nor running."""
    if history.succeeded:
        return SUCCEEDED, None
    if history.failure:
        return FAILED, Reason(Code.ERROR, storable(history.failure["reason"]))
    return CANCELLED, _UNFINISHED


def _traceback(history: History) -> str | None:
    return storable(history.failure["traceback"]) if history.failure else None


def _attempt(history: History, number: int) -> dict[str, Any]:
    attempt = history.attempts[number - 1]
    if attempt.finished or (attempt.trained and attempt.failure):
        outcome, reason = SUCCEEDED, None
    elif attempt.failure:
        outcome, reason = FAILED, storable(attempt.failure["reason"])
    else:
        outcome, reason = "interrupted", None
    times = {"started_at": attempt.started_at, "finished_at": attempt.last_at}
    return {"number": number, "outcome": outcome, "reason": reason, **times}


def _numbered(history: History) -> Iterator[tuple[int, Line]]:
    """Each line with its attempt's number, which is 0 before the first."""
    number = 0
    for line in islice(lines(history.path), history.lines):
        number += line.kind == "started"
        yield number, line


def _as_an_actors(
    history: History, attempt: int, line: Line, paths: dict[str, str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    data = line.data
    match line.kind:
        case "started":
            counts = {"train_images": None, "test_images": None}  # a row may have only one
            classes = [counts | row for row in history.attempts[attempt - 1].classes]
            if notes := data.get("data_notes"):
                data = data | {"data_notes": [*map(storable, notes)]}
            loaded = paths.get(data["checkpoint"])
            yield "started", data | {"checkpoint": loaded, "classes": classes}
        case "artifact":
            if data["path"] in paths:
                yield "artifact", data | {"path": paths[data["path"]]}
        case "evaluation":  # rows are inserted together, so they need the same keys
            whole = [dict.fromkeys(COLUMNS) | row for row in data["metrics"]]
            yield "evaluation", data | {"metrics": whole}
        case "log":
            yield "log", data | {"message": storable(data["message"])}
        case "losses" | "stage" | "analysis" | "trained":
            yield line.kind, data
