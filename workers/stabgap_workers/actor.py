"""The Ray actor: a process that runs one job at a time, and holds its events. It knows no SQL."""

import io
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from queue import SimpleQueue
from typing import Any

from stabgap import heartbeat
from stabgap.runs.events import log
from stabgap.training.job import Job
from stabgap_workers.probe import GpuProblem, probe
from stabgap_workers.text import PrintedLines

NumberedEvent = tuple[int, str, dict[str, Any]]
"""An event's number within its attempt, from 1, its kind and its data."""
FIRST_LINES = 200
_LINE_STORED_SECONDS = 0.5
_ABANDONED_SECONDS = 3600


class Outbox:
    """Numbered events, which are held until the dispatcher says that they are in SQL."""

    def __init__(self, capacity: int = 10_000) -> None:
        self._capacity = capacity
        self._events: deque[NumberedEvent] = deque()
        self._count = 0
        self._changed = threading.Condition()

    def put(self, kind: str, data: dict[str, Any]) -> None:
        """Add an event. A full outbox pauses training here, which does not count as a stall."""
        with self._changed:
            while len(self._events) >= self._capacity:
                heartbeat.beat()
                self._changed.wait(0.5)
            self._count += 1
            self._events.append((self._count, kind, data))
            heartbeat.beat()
            self._changed.notify_all()

    def drain(self, wait: float) -> None:
        """Wait up to `wait` seconds for every event to be stored."""
        with self._changed:
            self._changed.wait_for(lambda: not self._events, wait)

    def after(self, stored: int, wait: float, most: int = 500) -> list[NumberedEvent]:
        """Forget events up to `stored`, and return the next ones once there are any."""
        with self._changed:
            while self._events and self._events[0][0] <= stored:
                self._events.popleft()
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._events, wait)
            return list(islice(self._events, most))


@dataclass(frozen=True)
class Reply:
    events: list[NumberedEvent]
    beats: int
    clock: float
    """The time is the actor's, so that a slow dispatcher cannot mistake its delay for a stall."""


@dataclass(frozen=True)
class Placement:
    """Where Ray has put an actor."""

    node: str
    gpu: str | None = None
    """The number or UUID of its GPU, if it has one."""
    gpu_problem: GpuProblem | None = None


class Slot:
    """The actor. Ray may repeat or reorder calls, so each names its attempt by a random fence.

    Args:
        gpus: The share of a GPU that Ray granted it.
        fake_gpus: Whether to train on the CPU in spite of that.
        owns_process: Whether it has its process to itself. It then takes over the standard
            streams, and probes its GPU or hides those of others.
        pull_seconds: How long a `pull` waits for an event, before it answers with none.
    """

    def __init__(
        self,
        gpus: float,
        fake_gpus: bool = False,
        *,
        owns_process: bool = False,
        pull_seconds: float = 0.5,
    ) -> None:
        # Ray's own processes run with a stand-in home; model caches are in the real one.
        if home := os.environ.get("STABGAP_REAL_HOME"):
            os.environ["HOME"] = home
        self._probe: Future[GpuProblem | None] | None = None
        if owns_process and gpus:  # at once, so that it overlaps the import below
            self._probe = ThreadPoolExecutor(1).submit(probe, gpus, fake=fake_gpus)
        elif owns_process:  # Ray hides no GPU from an actor that was granted none
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        # The dispatcher must not load torch, and an actor should have it once it is ready.
        from stabgap_workers.work import work

        self._work = partial(work, gpus=0 if fake_gpus else gpus)
        self._printing = printing_to if owns_process else nullcontext
        self._pull_seconds = pull_seconds
        self._lock = threading.Lock()
        self._fence: str | None = None
        self._past_fences: set[str] = set()
        self._busy = False
        self._outbox = Outbox()
        self._polled = time.monotonic()
        self._jobs: SimpleQueue[tuple[Job, Outbox]] = SimpleQueue()
        threading.Thread(target=self._run_jobs, daemon=True).start()
        threading.Thread(target=self._exit_if_abandoned, daemon=True).start()

    def ready(self) -> Placement:
        """Return where the actor is, once its GPU has been probed."""
        import ray

        node = str(ray.get_runtime_context().get_node_id())
        if self._probe is None:
            return Placement(node)
        return Placement(node, os.environ.get("CUDA_VISIBLE_DEVICES", "0"), self._probe.result())

    def pull(self, fence: str, stored: int, job: Job | None = None) -> Reply | None:
        """Start `job` unless it has started, and return the events after the number `stored`.

        Returns None if `fence` is not that of the present attempt.
        """
        with self._lock:
            self._polled = time.monotonic()
            if job and not stored and not self._busy and fence not in self._past_fences:
                self._past_fences.add(fence)
                self._fence, self._busy, self._outbox = fence, True, Outbox()
                self._jobs.put((job, self._outbox))
            if fence != self._fence:
                return None
            outbox = self._outbox
        return Reply(outbox.after(stored, self._pull_seconds), heartbeat.count(), time.monotonic())

    def _run_jobs(self) -> None:
        """Run every job in this one thread, since cuDNN keeps its choice of kernels by thread."""
        while True:
            job, outbox = self._jobs.get()
            with self._printing(outbox):
                last = self._work(job, outbox.put)
            with self._lock:
                self._busy = False
            outbox.put(last.kind, last.data)

    def _exit_if_abandoned(self) -> None:
        while time.monotonic() - self._polled < _ABANDONED_SECONDS:
            time.sleep(60)
        os._exit(0)


@contextmanager
def printing_to(outbox: Outbox) -> Iterator[None]:
    """Turn what a job prints into lines of its run's log."""

    def send(line: str) -> None:
        outbox.put("log", log(line).data)
        outbox.drain(_LINE_STORED_SECONDS)  # the next statement may crash the process

    stream = _log_stream()
    stream.lines = PrintedLines(send, FIRST_LINES)
    try:
        with redirect_stdout(stream), redirect_stderr(stream):
            yield
    finally:
        stream.lines.finish()


class _LogStream(io.TextIOBase):
    """A standard stream whose lines go to the log of the job at hand."""

    encoding = "utf-8"
    lines: PrintedLines

    def __init__(self) -> None:
        self._process = os.getpid()
        # Bytes, and programs that are handed this stream, go where they always did.
        self.buffer = sys.stdout.buffer

    def fileno(self) -> int:
        return self.buffer.fileno()

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        if os.getpid() == self._process:  # nobody empties a forked child's copy of the outbox
            self.lines.write(text)
        return len(text)


@cache  # a logging handler that one job makes holds this stream in the next
def _log_stream() -> _LogStream:
    return _LogStream()
