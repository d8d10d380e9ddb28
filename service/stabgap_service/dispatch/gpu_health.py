"""What the dispatcher has learnt of each GPU, and whether a fault is the GPU's or the job's."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from stabgap_service.store.jobs import Claim
from stabgap_workers.probe import GpuProblem

Nodes = Sequence[dict[str, Any]]
_MOST_FREE_FAULTS = 60
"""A job may fit no other GPU's node, and must not be repeated for ever."""


class Gpu(NamedTuple):
    node: str
    name: str
    """Its number or UUID, as in CUDA_VISIBLE_DEVICES."""


class GpuHealth:
    """Kept in memory alone, since a new dispatcher's slots probe their GPUs again."""

    def __init__(self) -> None:
        self._problems: dict[Gpu, tuple[GpuProblem, datetime]] = {}
        self._faults: dict[tuple[str, int], dict[int, Gpu]] = defaultdict(dict)
        """For each job, the GPU of each attempt that a GPU's error ended."""

    def record(self, gpu: Gpu, problem: GpuProblem | None) -> None:
        """Note what was last found on a GPU. None means that it passed a probe."""
        if problem:
            self._problems[gpu] = (problem, datetime.now(UTC))
        else:
            self._problems.pop(gpu, None)

    def none_supported(self, nodes: Nodes) -> bool:
        """Tell whether the installed torch can use no GPU of these nodes, so that none will do."""
        unsupported = [gpu for gpu in self._bad(nodes) if self._problems[gpu][0].lasting]
        return len(unsupported) >= _count(nodes)

    def blames_gpu(self, held: Claim, gpu: Gpu, nodes: Nodes) -> bool:
        """Note that an attempt failed on a GPU, and tell whether to put that down to the GPU.

        A job's own bug can look the same. So the job is to blame once it has failed on a second
        GPU, or if there is no other on which it could be tried.
        """
        faults = self._faults[held.table.name, held.id]
        faults[held.attempt] = gpu
        has_another = len({gpu, *self._bad(nodes)}) < _count(nodes)
        return has_another and set(faults.values()) == {gpu} and len(faults) <= _MOST_FREE_FAULTS

    def held_out(self, node: str) -> list[dict[str, str]]:
        """List a node's GPUs that have not passed a probe since their last problem."""
        return [
            {"gpu": gpu.name, "reason": problem.reason, "found_at": found_at.isoformat()}
            for gpu, (problem, found_at) in sorted(self._problems.items())
            if gpu.node == node
        ]

    def _bad(self, nodes: Nodes) -> list[Gpu]:
        alive = {node["id"] for node in nodes}
        return [gpu for gpu in self._problems if gpu.node in alive]


def _count(nodes: Nodes) -> int:
    return sum(int(node["gpus"]) for node in nodes)
