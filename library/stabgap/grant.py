"""What this process may use of its machine: Slurm and containers grant less than there is."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def in_slurm() -> bool:
    return "SLURM_JOB_ID" in os.environ


def cpus() -> int:
    """The least of the cores that it may run on, its quota and Slurm's count."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [
        *_limits("", "cpu.max"),
        *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    limits = [usable, _slurm("CPUS_PER_TASK"), _slurm("CPUS_ON_NODE")]
    limits += [max(1, quota // period) for quota, period in quotas]
    return min(filter(None, limits), default=1)


def memory() -> int:
    """In bytes."""
    megabytes = _slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * _slurm("CPUS_ON_NODE")
    groups = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    limits = [psutil.virtual_memory().total, megabytes << 20, *(limit for (limit,) in groups)]
    return int(min(filter(None, limits)))


def gpus() -> int | None:
    """None outside Slurm, where all that are visible may be used.

    Slurm names a job's GPUs, but need not hide the node's from a job that asked for none.
    """
    if not in_slurm():
        return None
    if not {"SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE"} & set(os.environ):
        return 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return len(visible.split(",")) if visible else _slurm("GPUS_ON_NODE")


def _slurm(name: str) -> int:
    return int(os.environ.get(f"SLURM_{name}") or 0) if in_slurm() else 0


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files of each control group above us that sets a limit.

    Version 2 of control groups has one tree, whose controller is "".
    """
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents) if controller in controllers.split(",") else ():
            with suppress(OSError):
                texts = [(_GROUPS / controller / folder / file).read_text() for file in files]
                if all(word.isdecimal() for word in " ".join(texts).split()):  # not max or -1
                    yield [int(word) for word in " ".join(texts).split()]
