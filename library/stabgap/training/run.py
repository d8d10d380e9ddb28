"""Training in this process, with no service, for `stabgap.train` and the command `train`."""

import bdb
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch
from filelock import SoftFileLock, Timeout

from stabgap import registry
from stabgap.data.source import data_root_of
from stabgap.resolve.catalog import require_plugins
from stabgap.resolve.runs import resolve_one, resolve_stored
from stabgap.runs.events import Event, log
from stabgap.runs.folder import RunFolder
from stabgap.runs.schema import FolderError, new_identity
from stabgap.runtime import (
    default_threads,
    half_math,
    keep_freed_memory,
    local_device,
    random_state,
    run_settings,
    set_random_state,
)
from stabgap.spec.extends import load
from stabgap.spec.parse import SpecLike
from stabgap.spec.schema import RunSpec
from stabgap.training.attempt import Attempt
from stabgap.training.job import Job, must_change_precision
from stabgap.training.planning import PlannedRun, plan

_START_LOCK_SECONDS = 10


def train(
    spec: SpecLike,
    *,
    out: str | Path | None = None,
    artifacts: str | Path | None = None,
    data_root: str | Path | None = None,
    device: str | None = None,
) -> Generator[Event, None, None]:
    """Train a spec of one variant and one seed in this process, and yield its events.

    Unless `training.speedups` is false, glibc keeps freed memory for the rest of the process.

    Args:
        spec: A mapping, JSON or YAML text, or a file's path.
        out: A folder to write the run folder in, exactly as `stabgap train --out` does. Calling
            again resumes the run, and yields nothing if it has finished.
        artifacts: In place of `out`, a folder or fsspec URL that gets each task's weights alone.
        data_root: The folder that the spec's relative data paths start from.
        device: Such as "cpu" or "cuda". It overrides `resources.gpus`.
    """
    require_plugins()
    document, root = load(spec), data_root_of(data_root)
    if out is None:
        job = _local_job(resolve_one(document, root), root, device)
        return _train_without_folder(job, artifacts)
    if artifacts is not None:
        raise FolderError("a run folder holds its weights; give `out` or `artifacts`, not both.")
    runs = plan(document, Path(out).expanduser(), root)
    if len(runs) > 1:
        raise FolderError(
            f"this spec has {len(runs)} runs; give one variant and seed, or use `stabgap train`."
        )
    return train_in_folder(runs[0], root, device)


def _train_without_folder(job: Job, artifacts: str | Path | None) -> Generator[Event, None, None]:
    with ExitStack() as stack:
        # Analyses read the stored weights, so they need a place even if nothing is to be kept.
        scratch = artifacts is None and job.spec["analysis"]
        if scratch:
            artifacts = stack.enter_context(tempfile.TemporaryDirectory())
        job = replace(job, artifacts=None if artifacts is None else str(artifacts), resumable=False)
        for event in execute(job):
            if not (scratch and event.kind == "artifact"):
                yield event


def train_in_folder(
    run: PlannedRun, data_root: Path, device: str | None, first_tasks: Path | None = None
) -> Generator[Event, None, None]:
    """Train a run from where its folder stopped, and yield each event once the folder has it.

    Args:
        run: One of those that `plan` returned.
        data_root: The folder that the spec's relative data paths start from.
        device: It overrides `resources.gpus`.
        first_tasks: A folder beside the run's, in which runs share their first task.
    """
    with RunFolder(run.path) as folder:
        history = run.history()  # read now that no other process can change it
        if history is None:
            folder.begin(run.header.model_copy(update=new_identity()))
        elif history.finished:
            return
        else:
            folder.resume(history)
        if run.kept_settings:
            yield log(
                "It keeps the settings that this variant began with, which are not today's "
                f"defaults: {', '.join(run.kept_settings)}. For today's, use another --out."
            )
        try:
            job = _folder_job(folder, data_root, device, first_tasks)
            yield from _execute_in_folder(job, run, folder)
        except bdb.BdbQuit:  # leaving the debugger is no more a failure than Ctrl-C is
            raise
        except Exception as error:
            with suppress(FolderError):  # on a full disk, the first error is the one to show
                folder.fail(error)
            raise


def _execute_in_folder(job: Job, run: PlannedRun, folder: RunFolder) -> Iterator[Event]:
    """Do the job in the precision that its variant keeps, and store each event.

    Seeds that start at once on unlike machines choose differently. The first to record its choice
    wins, and the others start again.
    """
    with closing(execute(replace(job, precision=run.kept_precision()))) as events:
        for event in events:
            if event.kind != "started":
                yield _store(event, folder)
                continue
            with _one_start_at_a_time(folder.path.parent):
                if must_change_precision(event.data["precision"], run.kept_precision()):
                    break
                event = _store(event, folder)
                folder.mark()  # which makes it visible to other machines
            yield event
        else:
            return
    yield from _execute_in_folder(job, run, folder)


@contextmanager
def _one_start_at_a_time(out: Path) -> Iterator[None]:
    """Lock by creating a file, since some shared disks have other locks only within one machine."""
    with ExitStack() as stack:
        # A kill can leave the file behind, and that must not stop every later run.
        with suppress(Timeout):
            stack.enter_context(SoftFileLock(out / ".starting", timeout=_START_LOCK_SECONDS))
        yield


def _folder_job(
    folder: RunFolder, data_root: Path, device: str | None, first_tasks: Path | None
) -> Job:
    history, here = folder.history, folder.path.name
    job = _local_job(resolve_stored(history.header.spec), data_root, device)
    return replace(
        job,
        # The parent is the root, so that runs can share a first task under it.
        artifacts=str(folder.path.parent),
        folder=here,
        shared=first_tasks.name if first_tasks else None,
        checkpoints=[f"{here}/{name}" for name in history.state.checkpoints],
        weights={task: f"{here}/{name}" for task, name in history.state.weights.items()},
        # A resume is exact only with the same thread count.
        threads=history.attempts[0].started["threads"] if history.attempts else job.threads,
    )


def _store(event: Event, folder: RunFolder) -> Event:
    """Append an event. A folder can be renamed, so it knows its files by their names alone."""
    key = {"started": "checkpoint", "artifact": "path"}.get(event.kind)
    if key and event.data[key]:
        event = Event(event.kind, event.data | {key: Path(event.data[key]).name})
    folder.append(event)
    if event.kind in ("artifact", "finished"):
        folder.delete_unneeded_files()
    return event


def _local_job(spec: RunSpec, data_root: Path, device: str | None) -> Job:
    """Make a job that has this machine's device, threads and data root, and saves nothing."""
    gpus, cpus = spec.resources.gpus, spec.resources.cpus
    device = device or local_device(gpus)
    usual = registry.find("backbone", spec.model.backbone).component.cpus
    return Job(
        spec.model_dump(mode="json"),
        data_root=str(data_root),
        device=device,
        threads=default_threads(device, usual) if cpus == "auto" else cpus,
    )


def execute(job: Job) -> Generator[Event, None, None]:
    """Yield the job's events. Between them the caller has its random state and settings back."""
    attempt = Attempt(job)
    training, device = attempt.spec.training, torch.device(job.device)
    if training.speedups:
        keep_freed_memory()
    events, run_state = attempt.events(), None
    while True:
        with (
            run_settings(job.threads, training.deterministic, tf32=training.precision == "tf32"),
            half_math(device, training.precision),
        ):
            caller_state = random_state(device)
            try:
                set_random_state(run_state or caller_state, device)
                event = next(events, None)
                run_state = random_state(device)
            finally:
                set_random_state(caller_state, device)
        if event is None:
            return
        yield event
