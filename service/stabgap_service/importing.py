"""Storing a run folder, all of it or nothing.

Its weights go to the artifact store, and its rows through the ingest that stores an actor's events.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError
from sqlalchemy import Connection, Row, delete, exc, func, insert, select

from stabgap.errors import SpecError
from stabgap.evaluation.metrics import COLUMNS
from stabgap.runs.events import Event
from stabgap.runs.folder import History, read
from stabgap.runs.schema import EVENTS, HEADER, FolderError, RunHeader, first_problem, read_lines
from stabgap.spec.expand import check_size, expand
from stabgap.spec.keys import flatten
from stabgap.spec.schema import Analysis, Label
from stabgap_service import artifact_store, tables
from stabgap_service.db.database import Database, now
from stabgap_service.errors import ConflictError, ForbiddenError, SetupError
from stabgap_service.reasons import Code, Reason, columns
from stabgap_service.store import bundles, files, jobs, stream, tokens
from stabgap_service.store.adding import param_rows
from stabgap_service.store.experiments import edit, lock
from stabgap_service.store.ingest import store_events
from stabgap_service.tables import FAILED, HALVED, INCOMPLETE, SUCCEEDED, experiments, runs
from stabgap_workers.text import storable

ImportOutcome = Literal["added", "updated", "replaced", "unchanged", "superseded"]
"""`replaced` and `superseded` are the two sides of a run that was started again in a new folder."""
_MAX_ID = 2**31 - 1
_ABANDONED_SECONDS = 24 * 3600


@dataclass(frozen=True)
class ImportPlan:
    """What importing a folder would do."""

    outcome: ImportOutcome
    run_id: int | None = None
    stored: dict[str, str] = field(default_factory=dict)
    """The path of each weights file that is stored already, by its name."""
    pruned: set[str] = field(default_factory=set)
    """The names of the weights files that were stored, and have been pruned."""


class _SpecColumns(BaseModel):
    """What the tables take from a spec. That of a user's own loop has only some of it."""

    method: Label = Field("unknown", alias="method.name")
    dataset: Label = Field("unknown", alias="data.name")
    backbone: Label = Field("unknown", alias="model.backbone")
    split: Literal["test", "validation"] = Field("test", alias="evaluation.split")
    tags: list[Label] = Field([], max_length=100)
    analysis: list[Analysis] = []
    keep_weights: Literal["all", "last", "none"] = "all"


def import_folder(
    database: Database, folder: Path, *, weights: bool, holder: tokens.Holder
) -> tuple[int, ImportOutcome]:
    """Return the run's id and what was done. The folder may lack weights that were sent before."""
    history = read(folder, rows="skip")
    with database.read() as conn:
        planned = _plan(conn, history, weights=weights)
    if planned.run_id and planned.outcome in ("unchanged", "superseded"):
        return planned.run_id, planned.outcome
    history = read(folder)  # now that its rows are to be stored, they are checked
    sent = [
        history.verify(file)
        for file in history.state.weights_files
        if weights and file["path"] not in planned.stored and file["path"] not in planned.pruned
    ]
    with _staged(database, sent) as staging, database.write() as conn:
        experiment_id = _lock_experiment(conn, history, holder)
        planned = _plan(conn, history, weights=weights)  # another import may have won
        if planned.run_id and planned.outcome in ("unchanged", "superseded"):
            return planned.run_id, planned.outcome
        run_id = _add_run(conn, history, experiment_id, planned.run_id)
        wanted = {file["path"] for file in history.state.weights_files}
        kept = {name: path for name, path in planned.stored.items() if name in wanted}
        place = database.own_folder + files.run_folder(run_id)
        new = {file.name: f"{place}/{file.name}" for file in sent if file.name not in kept}
        _add_events(conn, history, run_id, kept | new, planned.pruned)
        unwanted = [path for name, path in planned.stored.items() if name not in kept]
        files.sweep_later(conn, [(run_id, path) for path in unwanted])
        _move_in(conn, database, staging, new)
        return run_id, planned.outcome


@contextmanager
def _staged(database: Database, sources: list[Path]) -> Iterator[str]:
    """Copy files to a new folder of the store, so that the transaction only has to rename them."""
    staging = f"{database.own_folder}import-{secrets.token_hex(8)}"
    if not sources:
        yield staging
        return
    fs, root = artifact_store.connect(database)
    with database.write() as conn:  # in case this process dies
        files.sweep_later(conn, [(0, staging)], _ABANDONED_SECONDS)
    try:
        fs.makedirs(f"{root}/{staging}", exist_ok=True)
        for file in sources:
            fs.put_file(str(file), f"{root}/{staging}/{file.name}")
        yield staging
    except OSError as error:
        raise SetupError(f"the artifact store cannot be written: {error}") from None
    finally:
        with suppress(OSError):  # an object store has no folder left once its files are moved
            fs.rm(f"{root}/{staging}", recursive=True)


def _move_in(conn: Connection, database: Database, staging: str, paths: dict[str, str]) -> None:
    if not database.is_sqlite:  # an object store renames by copying, which can be slow
        conn.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
    fs, root = artifact_store.connect(database)
    for name, path in paths.items():
        fs.makedirs(f"{root}/{PurePosixPath(path).parent}", exist_ok=True)
        fs.mv(f"{root}/{staging}/{name}", f"{root}/{path}")
    conn.execute(delete(tables.sweeps).filter_by(path=staging))


def _plan(conn: Connection, history: History, *, weights: bool) -> ImportPlan:
    """Compare a folder with what is stored. Raise ConflictError if it clashes with another run."""
    header = history.header
    experiment_id = _find_experiment(conn, header.experiment)
    place = {"experiment_id": experiment_id, "variant": header.variant, "seed": header.seed}
    run = conn.execute(select(runs).filter_by(uuid=str(header.uuid))).first()
    run = run or conn.execute(select(runs).filter_by(**place)).first()
    if run is None:
        return ImportPlan("added")
    if (run.experiment_id, run.variant, run.seed) != tuple(place.values()):
        raise ConflictError(
            f"it has the UUID of run {run.id}, but another experiment, variant or seed. If it is "
            f"another run, give it a new uuid in {HEADER}."
        )
    stored = {_name(file["path"]): file["path"] for file in files.weights_files(conn, run.id)}
    if bundles.run_uuid(conn, run) != header.uuid:
        return ImportPlan(_between_two_runs(conn, run, history), run.id, stored)

    imported_before = weights_ever_stored(conn, run.id)
    later = run.imported and history.until > run.finished_at
    has_more_weights = any(name not in imported_before for name in history.state.weights.values())
    fuller = run.imported and weights and history.until == run.finished_at and has_more_weights
    # A copy replaces the run whole, so it must not undo a success or what was computed here.
    analyses = tables.analyses
    reads_it = (analyses.c.run_id == run.id) | (analyses.c.reference_run_id == run.id)
    analysed = conn.scalar(select(analyses.c.id).where(reads_it, analyses.c.status != FAILED))
    loses = analysed or (run.status == SUCCEEDED and history.state.status != SUCCEEDED)
    outcome: ImportOutcome = "updated" if (later or fuller) and not loses else "unchanged"
    return ImportPlan(outcome, run.id, stored, imported_before - stored.keys())


def _between_two_runs(
    conn: Connection, run: Row[*tuple[Any, ...]], history: History
) -> ImportOutcome:
    """Choose between two runs of one variant and seed.

    The complete one is kept, or else the one that ended more tasks, or else the later. A stored run
    never gives way to one that ended fewer tasks, since its folder may be gone.
    """
    header = history.header
    stored_complete, complete = (
        status in (SUCCEEDED, HALVED) for status in (run.status, history.state.status)
    )
    ended = conn.execute(select(func.count()).where(tables.stages.c.run_id == run.id)).scalar_one()
    if not run.imported or (complete and (stored_complete or ended > history.tasks_ended)):
        raise ConflictError(
            f"experiment {run.experiment_id} already has another run of the variant "
            f"{header.variant} with seed {header.seed} (run {run.id}). Give this one another name, "
            f"variant or seed, or `stabgap delete {run.experiment_id}` and import only this one."
        )
    stored_rank = (stored_complete, ended, run.created_at)
    folder_rank = (complete, history.tasks_ended, header.created_at)
    return "replaced" if folder_rank > stored_rank else "superseded"


def weights_ever_stored(conn: Connection, run_id: int) -> set[str]:
    """Return the names of a run's weights files. Its stream remembers those that were pruned."""
    written = conn.scalars(select(tables.events.c.data).filter_by(run_id=run_id, kind="artifact"))
    return {_name(file["path"]) for file in written if file["kind"] != "checkpoint"}


def _name(path: str) -> str:
    return PurePosixPath(path).name


def _find_experiment(conn: Connection, key: str) -> int | None:
    if found := conn.scalar(select(experiments.c.id).filter_by(import_key=key)):
        return int(found)
    # A bundle from this very database has its experiment's id in the key.
    number = key.partition("/")[2].partition("/")[0]
    if number.isdecimal() and int(number) <= _MAX_ID:
        experiment = conn.execute(select(experiments).filter_by(id=int(number))).first()
        if experiment and bundles.experiment_key(conn, experiment) == key:
            return int(number)
    return None


def _lock_experiment(conn: Connection, history: History, holder: tokens.Holder) -> int:
    """Make the folder's experiment if need be, hold it against other imports, and return its id."""
    header = history.header
    if _find_experiment(conn, header.experiment) is None:
        new = insert(experiments).values(
            name=header.name,
            tags=_spec_columns(history).tags if header.tags is None else header.tags,
            notes=header.notes,
            spec=header.posted or header.spec,
            spec_format=header.spec_format,
            import_key=header.experiment,
            owner=holder.name,
            created_at=now(),
        )
        with suppress(exc.IntegrityError), conn.begin_nested():  # another import made it first
            conn.execute(new)
    found = _find_experiment(conn, header.experiment)
    assert found is not None
    lock(conn, found)
    try:
        tokens.check_owner(conn, holder, found)
    except ForbiddenError as error:
        advice = "This folder would join it, having its spec or name; give yours another name."
        raise ForbiddenError(f"{error} {advice}") from None
    return found


def _add_run(conn: Connection, history: History, experiment_id: int, replaced: int | None) -> int:
    """Store the run's row, and return its id. A run that it replaces leaves it its id."""
    header, first = history.header, next(iter(history.attempts), None)
    _take_spec_of_added_variant(conn, header, experiment_id)
    if replaced:
        conn.execute(delete(runs).where(runs.c.id == replaced))
    siblings = select(func.count()).where(runs.c.experiment_id == experiment_id)
    check_size(conn.execute(siblings).scalar_one() + 1)
    spec = {"keep_weights": "all" if history.state.weights else "none"} | header.spec
    spec["seeds"] = [header.seed]
    row = {
        **_spec_columns(history).model_dump(include={"method", "dataset", "backbone", "split"}),
        **columns(_reason(history)),
        "experiment_id": experiment_id,
        "variant": header.variant,
        "seed": header.seed,
        "uuid": str(header.uuid),
        "imported": True,
        "spec": spec,
        "overrides": header.overrides,
        "until_task": header.until_task,
        "status": history.state.status,
        "traceback": _traceback(history) if history.state.status == FAILED else None,
        "attempt": len(history.attempts),
        "created_at": header.created_at,
        "started_at": first.started_at if first else None,
        "finished_at": history.until,
        # These are for later analyses, which need not have a machine like the one that trained it.
        "priority": 0,
        "cpus": max(first.started["threads"], 1) if first else 1,
        "cpus_auto": True,
    }
    if replaced:
        row["id"] = replaced
    run_id: int = conn.execute(insert(runs).values(row).returning(runs.c.id)).scalar_one()
    conn.execute(insert(tables.run_params), param_rows(run_id, spec))
    return run_id


def _take_spec_of_added_variant(conn: Connection, header: RunHeader, experiment_id: int) -> None:
    """Store the spec of a variant that was added later, if it has all the earlier variants too."""
    stored = conn.scalar(select(experiments.c.spec).filter_by(id=experiment_id))
    if not header.posted or header.posted == stored:
        return
    labels = set(conn.scalars(select(runs.c.variant).filter_by(experiment_id=experiment_id)))
    with suppress(SpecError):  # its variants are unknown if today's rules refuse it
        if header.variant not in labels and labels < {v.label for v in expand(header.posted)[0]}:
            spec = {"spec": header.posted, "spec_format": header.spec_format}
            edit(conn, experiment_id, spec | {"added_variants": None})


def _add_events(
    conn: Connection, history: History, run_id: int, stored: dict[str, str], pruned: set[str]
) -> None:
    """Store the run's attempts, rows and stream.

    `stored` has the path of each weights file that is to count, by its name. `pruned` has the names
    of those that must stay pruned.
    """
    # These files are not in the store. They are recorded only while the events are, so that an
    # attempt can roll back to its checkpoint, and so that the stream remembers what was pruned.
    absent = pruned | {attempt.started["checkpoint"] or "" for attempt in history.attempts}
    paths = {name: f"{files.run_folder(run_id)}/{name}" for name in absent if name} | stored
    for number, numbered in groupby(_actor_events(history, paths), lambda pair: pair[0]):
        if number:
            conn.execute(insert(tables.attempts), _attempt_row(history, run_id, number))
        try:
            store_events(conn, run_id, number, (event for _, event in numbered))
        except exc.IntegrityError as error:
            cause = str(error.orig).strip().replace("\n", " ")[:300]
            raise FolderError(
                f"{EVENTS} holds a row twice ({cause}); copy the folder again."
            ) from None
    not_stored = tables.artifacts.c.path.not_in(stored.values())
    conn.execute(delete(tables.artifacts).filter_by(run_id=run_id).where(not_stored))

    status, trace = history.state.status, _traceback(history)
    if history.failure and status == SUCCEEDED:
        why = Reason(Code.ERROR, storable(history.failure["reason"]))
        jobs.record_failed_analysis(conn, run_id, why, trace)
    news = {"status": status, **columns(_reason(history)), "attempt": len(history.attempts)}
    stream.append(conn, run_id, [("status", news)])
    if status == FAILED and trace:
        stream.append(conn, run_id, [("log", {"level": "error", "message": trace.rstrip()})])


def _spec_columns(history: History) -> _SpecColumns:
    spec = history.header.spec
    try:
        found = _SpecColumns.model_validate(flatten(spec))
    except ValidationError as invalid:
        raise FolderError(f"the spec in {HEADER} is not valid: {first_problem(invalid)}.") from None
    if history.state.trained and not (found.analysis and "analysis_options" in spec):
        raise FolderError(f"{EVENTS} says that analyses follow, but the spec names none.")
    return found


def _reason(history: History) -> Reason | None:
    status = history.state.status
    if status == FAILED and history.failure:
        return Reason(Code.ERROR, storable(history.failure["reason"]))
    if status == HALVED:
        return Reason(Code.HALVED, storable(history.halved_because or ""))
    if status == INCOMPLETE:
        return Reason(Code.UNFINISHED, "its folder has not ended; import it again when it has")
    return None


def _traceback(history: History) -> str | None:
    return storable(history.failure["traceback"]) if history.failure else None


def _attempt_row(history: History, run_id: int, number: int) -> dict[str, Any]:
    attempt = history.attempts[number - 1]
    failure = attempt.failure if attempt.status == FAILED else None
    outcomes = {INCOMPLETE: "interrupted", HALVED: "paused"}
    return {
        "run_id": run_id,
        "number": number,
        "outcome": outcomes.get(attempt.status, attempt.status),
        "reason": storable(failure["reason"]) if failure else None,
        "started_at": attempt.started_at,
        "finished_at": attempt.last_at,
    }


def _actor_events(history: History, paths: dict[str, str]) -> Iterator[tuple[int, Event]]:
    """Yield each event as an actor sends it, with its attempt's number: 0 before the first."""
    number = 0
    for line in islice(read_lines(history.path, history.header, "trust"), history.lines):
        kind, data = line.event.kind, line.event.data
        match kind:
            case "started":
                number += 1
                counts = {"train_images": None, "test_images": None}  # a row may have only one
                classes = [counts | row for row in history.attempts[number - 1].classes]
                data = data | {"checkpoint": paths.get(data["checkpoint"]), "classes": classes}
                if notes := data.get("data_notes"):
                    data["data_notes"] = [*map(storable, notes)]
            case "artifact" if data["path"] in paths:
                data = data | {"path": paths[data["path"]]}
            case "evaluation":  # rows are inserted together, so they need the same keys
                data = data | {"metrics": [dict.fromkeys(COLUMNS) | row for row in data["metrics"]]}
            case "log":
                data = data | {"message": storable(data["message"])}
            case "artifact" | "classes" | "finished" | "failed" | "halved":
                continue
        yield number, Event(kind, data)
