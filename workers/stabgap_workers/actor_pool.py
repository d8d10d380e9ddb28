"""The actors on a connected Ray: making, finding, calling and ending them."""

import uuid
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError

from stabgap_workers import ray_internals
from stabgap_workers.actor import Slot
from stabgap_workers.node import NODE_DIED, WORKER_LABEL, RayUnavailableError

Handle = Any
Call = Any
_LONGEST_PULL_SECONDS = 5
"""An answer without events only shows that the actor lives, and each takes time from training."""


class SlotLostError(Exception):
    """The actor has died, or could not start."""


class SlotSilentError(Exception):
    """The call may or may not have run; the actor may yet answer another."""


class ActorPool:
    def __init__(self, *, fake_gpus: bool, heartbeat_seconds: float) -> None:
        self._fake_gpus = fake_gpus
        self._pull_seconds = min(_LONGEST_PULL_SECONDS, heartbeat_seconds / 4)
        self._class: Any = ray.remote(Slot)

    def create(self, cpus: int, gpus: float, node: str | None) -> tuple[str, Handle]:
        """Ask for an actor, on `node` if that has room, and return its name and handle."""
        name = f"slot-{uuid.uuid4().hex[:12]}"
        placed = self._class.options(
            name=name,
            lifetime="detached",  # so that it outlives a dispatcher
            max_restarts=0,  # SQL decides what is tried again
            # With threads of its own, an actor's idle main one would wake 100 times a second.
            max_concurrency=1,
            allow_out_of_order_execution=True,  # so that no call waits for one that was lost
            num_cpus=cpus,
            num_gpus=gpus,
            scheduling_strategy=ray_internals.preferring(node) if node else "DEFAULT",
        )
        return name, placed.remote(
            gpus, self._fake_gpus, owns_process=True, pull_seconds=self._pull_seconds
        )

    def find(self, name: str) -> Handle | None:
        try:
            return ray.get_actor(name)
        except ValueError:
            return None

    def names(self) -> list[str]:
        return list(ray.util.list_named_actors())

    def end(self, handle: Handle) -> None:
        with suppress(RayError, ValueError):
            ray.kill(handle)

    def answered(self, calls: Iterable[Call], wait: float) -> set[Call]:
        """Wait up to `wait` seconds for any call's answer, and return all calls that have one."""
        pending = list(calls)
        if ray.wait(pending, timeout=wait)[0]:
            return set(ray.wait(pending, num_returns=len(pending), timeout=0)[0])
        return set()

    def answer(self, call: Call) -> Any:
        try:
            return ray.get(call)
        except ActorUnavailableError as error:
            raise SlotSilentError from error
        except RayError as error:
            lines = [line.strip() for line in str(error).splitlines() if line.strip()]
            raise SlotLostError(lines[-1][:300]) from error

    def workers(self) -> dict[str, bool]:
        """Tell whether each node that `stabgap worker` has added is still there."""
        return {n["NodeID"]: n["Alive"] for n in ray.nodes() if WORKER_LABEL in n["Labels"]}

    def nodes(self) -> list[dict[str, Any]]:
        """List the live nodes. Raises if ours is not among them, since no actor could be made."""
        alive = [node for node in ray.nodes() if node["Alive"]]
        if ray.get_runtime_context().get_node_id() not in (node["NodeID"] for node in alive):
            raise RayUnavailableError(NODE_DIED)
        return [
            {
                "id": node["NodeID"],
                "host": node["NodeManagerHostname"],
                "cpus": int(node["Resources"].get("CPU", 0)),
                "gpus": int(node["Resources"].get("GPU", 0)),
            }
            for node in alive
        ]
