"""A slot: a process that runs one job at a time and holds its events. It knows no SQL."""

import os
import threading
import time
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from stabgap import pulse
from stabgap.training.job import Job
from stabgap_workers.outbox import Numbered, Outbox
from stabgap_workers.printing import printing_to

_ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class Reply:
    events: list[Numbered]
    beats: int
    clock: float
    """The actor's own, so that a slow dispatcher cannot mistake its delay for a stall."""


class Slot:
    """Every call carries the attempt's fence, since Ray may repeat or reorder calls."""

    def __init__(self, gpus: float, fake_gpus: bool = False, *, own_process: bool = False) -> None:
        """Only with `own_process` does it take over the standard streams."""
        # Ray's own processes run with a stand-in home; model caches are in the real one.
        if home := os.environ.get("STABGAP_REAL_HOME"):
            os.environ["HOME"] = home
        # Here: the dispatcher needs no torch, and a ready actor should be a warm one.
        from stabgap_workers.work import work

        self._work = partial(work, gpus=gpus, fake_gpus=fake_gpus)
        self._printing = printing_to if own_process else nullcontext
        self._lock = threading.Lock()
        self._fence: str | None = None
        self._past_fences: set[str] = set()
        self._busy = False
        self._outbox = Outbox()
        self._polled = time.monotonic()
        self._jobs: SimpleQueue[tuple[Job, Outbox]] = SimpleQueue()
        threading.Thread(target=self._run_jobs, daemon=True).start()
        threading.Thread(target=self._exit_if_abandoned, daemon=True).start()

    def ready(self) -> str:
        """The id of its node."""
        import ray

        return str(ray.get_runtime_context().get_node_id())

    def pull(self, fence: str, stored: int, job: Job | None = None) -> Reply | None:
        """Start `job` unless it has started, and acknowledge `stored`. None for another's fence."""
        with self._lock:
            self._polled = time.monotonic()
            if job and not stored and not self._busy and fence not in self._past_fences:
                self._past_fences.add(fence)
                self._fence, self._busy, self._outbox = fence, True, Outbox()
                self._jobs.put((job, self._outbox))
            if fence != self._fence:
                return None
            outbox = self._outbox
        return Reply(outbox.after(stored, wait=0.5), pulse.count(), time.monotonic())

    def _run_jobs(self) -> None:
        """All in one thread, since torch ties its CUDA graphs to the first that records one."""
        while True:
            job, outbox = self._jobs.get()
            with self._printing(outbox):
                last = self._work(job, outbox)
            with self._lock:
                self._busy = False
            outbox.put(last.kind, last.data)

    def _exit_if_abandoned(self) -> None:
        while time.monotonic() - self._polled < _ABANDONED_SECONDS:
            time.sleep(60)
        os._exit(0)
