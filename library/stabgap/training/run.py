"""`train`: a run without any service, and the process-wide settings that a run needs."""

import ctypes
import os
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import torch

from stabgap import registry
from stabgap.errors import StabgapError
from stabgap.events import Event
from stabgap.resolve.catalog import load_plugins
from stabgap.resolve.runs import resolve_one
from stabgap.spec.parse import SpecLike, read
from stabgap.training.attempt import Attempt
from stabgap.training.job import Job


def train(
    spec: SpecLike,
    *,
    artifacts: str | Path | None = None,
    data_root: str | Path | None = None,
    device: str | None = None,
) -> Generator[Event, None, None]:
    """Run a spec of one variant and one seed in this process, yielding its events.

    `spec` is a mapping, JSON or YAML text, or a file's path. Each stage's weights are written to
    `artifacts`, a folder or fsspec URL, if given. `device` defaults to a GPU where there is one.
    """
    if failures := load_plugins():
        raise StabgapError("; ".join(failures))
    resolved = resolve_one(read(spec))
    gpu = resolved.resources.gpus != 0 and torch.cuda.is_available()
    usual = min(registry.find("backbone", resolved.model.backbone).component.cpus, _cores())

    def events() -> Generator[Event, None, None]:
        with ExitStack() as stack:
            # Analyses read the stored stages, so they need a place even if nothing is to be kept.
            scratch = artifacts is None and resolved.analysis
            folder = stack.enter_context(tempfile.TemporaryDirectory()) if scratch else artifacts
            job = Job(
                resolved.model_dump(mode="json"),
                data_root=str(data_root or os.environ.get("STABGAP_DATA_ROOT", ".")),
                artifacts=None if folder is None else str(folder),
                device=device or ("cuda" if gpu else "cpu"),
                threads=usual if resolved.resources.cpus == "auto" else resolved.resources.cpus,
                resumable=False,
            )
            yield from (e for e in execute(job) if not (scratch and e.kind == "artifact"))

    return events()


def execute(job: Job) -> Generator[Event, None, None]:
    """The job's events. Between them the caller has its own random state and threads back."""
    _keep_freed_memory()
    attempt = Attempt(job)
    events, device = attempt.events(), torch.device(job.device)
    own = None
    while True:
        with run_settings(job.threads, attempt.spec.training.deterministic):
            theirs = _random_state(device)
            try:
                _set_random_state(own or theirs, device)
                event = next(events, None)
                own = _random_state(device)
            finally:
                _set_random_state(theirs, device)
        if event is None:
            return
        yield event


@contextmanager
def run_settings(threads: int | None, strict: bool) -> Iterator[None]:
    """torch's process-wide settings as a run needs them, and then back as they were."""
    cudnn = torch.backends.cudnn
    before = (
        torch.get_num_threads(),
        cudnn.benchmark,
        torch.are_deterministic_algorithms_enabled(),
    )

    def apply(count: int, benchmark: bool, deterministic: bool) -> None:
        if count != torch.get_num_threads():
            torch.set_num_threads(count)
        if deterministic != torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(deterministic)
        cudnn.benchmark = benchmark

    if strict:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    apply(threads or before[0], not strict, strict)
    try:
        with torch.enable_grad():
            yield
    finally:
        apply(*before)


def _random_state(device: torch.device) -> list[torch.Tensor]:
    cuda = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [torch.get_rng_state(), *cuda]


def _set_random_state(state: list[torch.Tensor], device: torch.device) -> None:
    torch.set_rng_state(state[0])
    if device.type == "cuda":
        torch.cuda.set_rng_state(state[1], device)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _keep_freed_memory() -> None:
    """glibc returns large blocks to the kernel at once, so every step would fault them in anew."""
    trim_threshold, top_pad, mmap_max = -1, -2, -4
    with suppress(OSError, AttributeError, TypeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_max, 0)
        # An actor trains in a thread, whose 64 MiB heaps are unmapped unless the pad spans one.
        mallopt(top_pad, 1 << 26)
