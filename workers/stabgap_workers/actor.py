"""A slot: a process that runs one job at a time and holds its events. It knows no SQL."""

import os
import threading
import time
import traceback
from dataclasses import dataclass, replace
from typing import Any

from stabgap import pulse
from stabgap.errors import StabgapError
from stabgap.training.job import Job
from stabgap_workers.outbox import Numbered, Outbox
from stabgap_workers.text import storable

_ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class Reply:
    events: list[Numbered]
    beats: int
    clock: float
    """The actor's own, so that a slow dispatcher cannot mistake its delay for a stall."""


class Slot:
    """Every call carries the attempt's fence, since Ray may repeat or reorder calls."""

    def __init__(self, gpus: float) -> None:
        # Ray's own processes run with a stand-in home; model caches are in the real one.
        if home := os.environ.get("STABGAP_REAL_HOME"):
            os.environ["HOME"] = home
        import stabgap.training.run  # noqa: F401  (now, so that a ready actor is a warm one)

        self._gpus = gpus
        self._lock = threading.Lock()
        self._fence: str | None = None
        self._past_fences: set[str] = set()
        self._busy = False
        self._outbox = Outbox()
        self._polled = time.monotonic()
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
                threading.Thread(target=self._run, args=(job, self._outbox), daemon=True).start()
            if fence != self._fence:
                return None
            outbox = self._outbox
        return Reply(outbox.after(stored, wait=0.5), pulse.count(), time.monotonic())

    def _run(self, job: Job, outbox: Outbox) -> None:
        import torch

        from stabgap.training.run import execute

        last: tuple[str, dict[str, Any]] = ("finished", {})
        try:
            # An actor granted no GPU still sees them all, so the grant decides.
            device = "cuda" if self._gpus and torch.cuda.is_available() else "cpu"
            root = os.environ.get("STABGAP_DATA_ROOT") or job.data_root
            for event in execute(replace(job, device=device, data_root=root)):
                if event.kind == "log":
                    outbox.put("log", event.data | {"message": storable(event.data["message"])})
                elif event.kind != "finished":
                    outbox.put(event.kind, event.data)
                if event.kind == "started":
                    outbox.put("log", self._whereabouts(event.data, device))
        except BaseException as error:  # a plug-in may even call sys.exit
            known = isinstance(error, StabgapError)
            reason = str(error) if known else f"{type(error).__name__}: {error}"
            details = {"reason": storable(reason), "traceback": storable(traceback.format_exc())}
            # A failing GPU is the machine's fault, so the run deserves another.
            last = ("failed", details | {"retry": isinstance(error, torch.AcceleratorError)})
        with self._lock:
            self._busy = False
        outbox.put(*last)

    def _whereabouts(self, started: dict[str, Any], device: str) -> dict[str, str]:
        threads, node = started["threads"], started["node"]
        message = (
            f"Running on {node} (process {os.getpid()}), {started['device']}, {threads} threads."
        )
        if self._gpus and device == "cpu":
            return {"level": "warning", "message": f"{message} torch cannot use the granted GPU."}
        return {"level": "info", "message": message}

    def _exit_if_abandoned(self) -> None:
        while time.monotonic() - self._polled < _ABANDONED_SECONDS:
            time.sleep(60)
        os._exit(0)
