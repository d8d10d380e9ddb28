"""`stabgap worker`: lending this machine, or this Slurm allocation, to the service's Ray."""

import math
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stabgap.errors import StabgapError
from stabgap_api.cli.output import complain, say

if TYPE_CHECKING:
    from stabgap_service.settings import Settings
    from stabgap_workers.connect import Head
    from stabgap_workers.node import Node

_LOOK_SECONDS = 1
_TIDY_SECONDS = 60


def worker(
    cpus: Annotated[int | None, typer.Option(min=1, help="Fewer than were granted.")] = None,
    gpus: Annotated[int | None, typer.Option(min=0, help="Fewer than were granted.")] = None,
    leave_after: Annotated[
        int | None, typer.Option(min=1, metavar="SECONDS", help="Exit after so long without a run.")
    ] = None,
) -> None:
    """Train the service's runs on this machine, or in this Slurm allocation, until stopped.

    When it ends, its runs resume on another worker at no cost in retries.
    """
    from stabgap import grant
    from stabgap_service.settings import load_settings

    settings = load_settings()
    if not settings.ray_address and not os.access(settings.home, os.R_OK | os.X_OK):
        raise StabgapError(
            f"cannot read {settings.home}; set STABGAP_HOME to the service's home folder, on a "
            "disk that both machines see, or STABGAP_RAY_ADDRESS to the head that it joined."
        )
    offer = {"num-cpus": _within("cpus", cpus, grant.cpus()), "memory": grant.memory()}
    offer["num-gpus"] = _within("gpus", gpus, grant.gpus())
    lender = _Lender(settings, offer, leave_after or math.inf)
    with suppress(KeyboardInterrupt):
        while head := lender.wait_for_head():
            lender.serve(head)
        say(f"Leaving after {leave_after} s without a run.")


def _within(name: str, asked: int | None, granted: int | None) -> int | None:
    if asked and granted is not None and asked > granted:
        raise StabgapError(
            f"--{name} {asked} is more than the {granted} granted to this process; lower it, or "
            "leave it out."
        )
    return granted if asked is None else asked


class _Lender:
    """Outlasts restarts of the service, each of which brings a new head and token."""

    def __init__(self, settings: "Settings", offer: dict[str, int | None], patience: float) -> None:
        self._settings, self._offer, self._patience = settings, offer, patience
        self._needed_at, self._has_joined = time.monotonic(), False

    def wait_for_head(self) -> "Head | None":
        """None once it is time to leave."""
        from stabgap_workers.connect import unreachable

        problem: str | None = None
        while not self._tired():
            said, head = problem, self._head()
            if not (problem := unreachable(head.address) if head else self._no_service()):
                return head
            if problem != said:
                complain(problem, "waiting")
            time.sleep(_LOOK_SECONDS)
        if problem and not self._has_joined:
            raise StabgapError(problem)
        return None

    def serve(self, head: "Head") -> None:
        from stabgap import grant
        from stabgap_service.dispatch.scratch import scratch_folder
        from stabgap_workers.connect import joining_environment
        from stabgap_workers.node import WORKER_LABEL, joined_node

        with scratch_folder() as scratch:
            options = [
                f"--{key}={value}" for key, value in self._offer.items() if value is not None
            ]
            options.append(f"--labels={WORKER_LABEL}=true")
            environment = os.environ | joining_environment(scratch, head)
            if grant.in_slurm():  # Ray would end our runs when other jobs fill the node's memory
                environment["RAY_memory_monitor_refresh_ms"] = "0"
            with joined_node(scratch, head.address, options, environment) as node:
                say(f"Joined Ray at {head.address}, with {self._described()}.")
                try:
                    self._stay(node, head, scratch)
                finally:
                    node.stop()

    def _stay(self, node: "Node", head: "Head", scratch: Path) -> None:
        from stabgap_workers.ray_logs import drop_old_logs

        self._has_joined = True
        tidied_at = self._needed_at = time.monotonic()
        while node.is_up() and self._head() == head and not self._tired():
            time.sleep(_LOOK_SECONDS)
            if node.has_slots():
                self._needed_at = time.monotonic()
            if time.monotonic() - tidied_at > _TIDY_SECONDS:
                drop_old_logs(scratch)
                tidied_at = time.monotonic()

    def _head(self) -> "Head | None":
        from stabgap_service.dispatch import invitation
        from stabgap_workers.connect import Head

        address = self._settings.ray_address
        return Head(address) if address else invitation.find(self._settings.home)

    def _no_service(self) -> str:
        return (
            f"no service on {self._settings.home} takes workers; start `stabgap serve` with "
            "STABGAP_RAY_HOST set to its machine's name."
        )

    def _tired(self) -> bool:
        return time.monotonic() - self._needed_at > self._patience

    def _described(self) -> str:
        cpus, memory, gpus = self._offer.values()
        gigabytes = (memory or 0) / 2**30
        return f"CPUs: {cpus}, GPUs: {'all' if gpus is None else gpus}, memory: {gigabytes:.1f} GiB"
