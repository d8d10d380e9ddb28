"""Running a job in this process, and `train`, which needs no service to make one."""

import tempfile
from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from stabgap import registry
from stabgap.any_device import random_state, set_random_state
from stabgap.data.source import data_root_of
from stabgap.events import Event
from stabgap.resolve.catalog import require_plugins
from stabgap.resolve.runs import resolve_one
from stabgap.runtime import default_threads, local_device
from stabgap.spec.parse import SpecLike, read
from stabgap.spec.sections import RunSpec
from stabgap.training.attempt import Attempt
from stabgap.training.job import Job
from stabgap.training.process import keep_freed_memory, run_settings


def train(
    spec: SpecLike,
    *,
    artifacts: str | Path | None = None,
    data_root: str | Path | None = None,
    device: str | None = None,
) -> Generator[Event, None, None]:
    """Run a spec of one variant and one seed in this process, yielding its events.

    `spec` is a mapping, JSON or YAML text, or a file's path. Each task's weights are written to
    `artifacts`, a folder or fsspec URL, if given. `device` overrides `resources.gpus`.

    Unless `training.speedups` is false, glibc keeps freed memory for the rest of the process.
    """
    require_plugins()
    resolved = resolve_one(read(spec), data_root_of(data_root))
    job = local_job(resolved, data_root=data_root, device=device)

    def events() -> Generator[Event, None, None]:
        with ExitStack() as stack:
            # Analyses read the stored weights, so they need a place even if nothing is to be kept.
            scratch = artifacts is None and resolved.analysis
            folder = stack.enter_context(tempfile.TemporaryDirectory()) if scratch else artifacts
            own = replace(job, artifacts=None if folder is None else str(folder), resumable=False)
            yield from (e for e in execute(own) if not (scratch and e.kind == "artifact"))

    return events()


def local_job(
    spec: RunSpec, *, data_root: str | Path | None = None, device: str | None = None
) -> Job:
    """A job with this machine's device, threads and data root, that saves nothing."""
    gpus, cpus = spec.resources.gpus, spec.resources.cpus
    device = device or local_device(gpus)
    usual = registry.find("backbone", spec.model.backbone).component.cpus
    return Job(
        spec.model_dump(mode="json"),
        data_root=str(data_root_of(data_root)),
        device=device,
        threads=default_threads(device, usual) if cpus == "auto" else cpus,
    )


def execute(job: Job) -> Generator[Event, None, None]:
    """The job's events. Between them the caller has its own random state and settings back."""
    attempt = Attempt(job)
    training, device = attempt.spec.training, torch.device(job.device)
    if training.speedups:
        keep_freed_memory()
    events, own = attempt.events(), None
    while True:
        with run_settings(job.threads, training.deterministic, tf32=training.precision == "tf32"):
            theirs = random_state(device)
            try:
                set_random_state(own or theirs, device)
                event = next(events, None)
                own = random_state(device)
            finally:
                set_random_state(theirs, device)
        if event is None:
            return
        yield event
