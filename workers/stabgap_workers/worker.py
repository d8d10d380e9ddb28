"""`stabgap worker`: offering this machine, or this Slurm allocation, to the service's Ray."""

import os
import time
from collections.abc import Callable
from pathlib import Path

from stabgap import resource_limits
from stabgap.errors import StabgapError
from stabgap_workers.connect import RayHead, find_invitation, joining_environment, unreachable
from stabgap_workers.node import (
    LOG_CLEANUP_SECONDS,
    WORKER_LABEL,
    NodeProcess,
    drop_old_logs,
    joined_node,
    offered_gpus,
    scratch_folder,
)

_POLL_SECONDS = 1


class Worker:
    """A Ray node that outlasts restarts of the service, each of which brings a new head and token.

    Args:
        home: The service's home folder, which holds the invitation to its private Ray.
        address: The head of the service's cluster, if it has no private Ray.
        cpus: How many to offer, or None for all that were granted.
        gpus: How many to offer, or None for all that were granted.
        idle_seconds: How long to stay without a run.
    """

    def __init__(
        self,
        home: Path,
        address: str | None,
        cpus: int | None,
        gpus: int | None,
        idle_seconds: float,
    ) -> None:
        if not address and not os.access(home, os.R_OK | os.X_OK):
            raise StabgapError(
                f"cannot read {home}; set STABGAP_HOME to the service's home folder, on a "
                "disk that both machines see, or STABGAP_RAY_ADDRESS to the head that it joined."
            )
        self._home, self._address, self._idle_seconds = home, address, idle_seconds
        self._cpus = _at_most("cpus", cpus, resource_limits.cpus())
        granted_gpus, self._gpu_variables = offered_gpus()
        self._gpus = _at_most("gpus", gpus, granted_gpus)
        self._needed_at, self._has_joined = time.monotonic(), False

    def run(self, say: Callable[[str], None], say_waiting: Callable[[str], None]) -> None:
        """Join each head that appears, and return once no run has come for `idle_seconds`."""
        while head := self._wait_for_head(say_waiting):
            self._join(head, say)

    def _wait_for_head(self, say_waiting: Callable[[str], None]) -> RayHead | None:
        no_service = (
            f"no service on {self._home} takes workers; start `stabgap serve` with "
            "STABGAP_RAY_HOST set to its machine's name."
        )
        problem: str | None = None
        while not self._is_idle():
            said, head = problem, self._head()
            problem = unreachable(head.address) if head else no_service
            if not problem:
                return head
            if problem != said:
                say_waiting(problem)
            time.sleep(_POLL_SECONDS)
        if problem and not self._has_joined:
            raise StabgapError(problem)
        return None

    def _join(self, head: RayHead, say: Callable[[str], None]) -> None:
        memory = resource_limits.memory()
        options = [
            f"--num-cpus={self._cpus}",
            f"--memory={memory}",
            f"--labels={WORKER_LABEL}=true",
        ]
        if self._gpus is not None:
            options.append(f"--num-gpus={self._gpus}")
        gpus = "all" if self._gpus is None else self._gpus
        offer = f"CPUs: {self._cpus}, GPUs: {gpus}, memory: {memory / 2**30:.1f} GiB"
        with scratch_folder() as scratch:
            environment = os.environ | joining_environment(scratch, head) | self._gpu_variables
            if resource_limits.in_slurm():
                # Ray would end our runs when other jobs fill the machine's memory.
                environment["RAY_memory_monitor_refresh_ms"] = "0"
            with joined_node(scratch, head.address, options, environment) as node:
                say(f"Joined Ray at {head.address}, with {offer}.")
                try:
                    self._stay(node, head, scratch)
                finally:
                    node.stop()

    def _stay(self, node: NodeProcess, head: RayHead, scratch: Path) -> None:
        self._has_joined = True
        cleaned_at = self._needed_at = time.monotonic()
        while node.is_up() and self._head() == head and not self._is_idle():
            time.sleep(_POLL_SECONDS)
            if node.has_actors():
                self._needed_at = time.monotonic()
            if time.monotonic() - cleaned_at > LOG_CLEANUP_SECONDS:
                drop_old_logs(scratch)
                cleaned_at = time.monotonic()

    def _head(self) -> RayHead | None:
        return RayHead(self._address) if self._address else find_invitation(self._home)

    def _is_idle(self) -> bool:
        return time.monotonic() - self._needed_at > self._idle_seconds


def _at_most(name: str, asked: int | None, granted: int | None) -> int | None:
    if asked and granted is not None and asked > granted:
        raise StabgapError(
            f"--{name} {asked} is more than the {granted} granted to this process; lower it, or "
            "leave it out."
        )
    return granted if asked is None else asked
