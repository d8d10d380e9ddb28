"""What this process may use of its machine: Slurm and containers grant less than there is."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

MOST_BESIDE_A_GPU = 16
"""Decoding threads share one interpreter, so more than this would mostly wait for each other."""
_MEMBERSHIPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def in_slurm() -> bool:
    return "SLURM_JOB_ID" in os.environ


def cpus() -> int:
    """Return the least of the cores that this process may run on, its quota and Slurm's count."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [
        *_limits("", "cpu.max"),
        *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    limits = [usable, _slurm("CPUS_PER_TASK"), _slurm("CPUS_ON_NODE")]
    limits += [max(1, quota // period) for quota, period in quotas]
    return min(filter(None, limits), default=1)


def beside_a_gpu(usual: int, fair_share: float) -> int:
    """Return the CPUs that `resources.cpus: auto` gives a run on a GPU.

    Args:
        usual: What the run would get without a GPU.
        fair_share: The machine's CPUs, in proportion to the run's share of its GPUs.
    """
    return max(usual, min(int(fair_share), MOST_BESIDE_A_GPU))


def memory() -> int:
    """Return the bytes of memory that this process may use."""
    megabytes = _slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * _slurm("CPUS_ON_NODE")
    groups = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    limits = [psutil.virtual_memory().total, megabytes << 20, *(limit for (limit,) in groups)]
    return int(min(filter(None, limits)))


def gpus() -> int | None:
    """Count the GPUs that Slurm granted. Outside Slurm it is None, and all may be used.

    Slurm names a job's GPUs, but need not hide the node's from a job that asked for none.
    """
    if not in_slurm():
        return None
    granted = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS")
    if not granted and not _slurm("GPUS_ON_NODE"):
        return 0
    ids = os.environ.get("CUDA_VISIBLE_DEVICES") or granted
    return len(ids.split(",")) if ids else _slurm("GPUS_ON_NODE")


def mig_devices() -> list[str]:
    """List the UUIDs of the usable GPUs, with each MIG slice as one; empty if there is no slice.

    MIG divides a card into separate devices, but Ray counts only cards. Slurm counts slices itself.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if in_slurm() or visible == "":
        return []
    cards = _cards()
    devices = []
    for name in visible.split(",") if visible else cards:
        devices += cards.get(name, [name])
    return devices if any(device.startswith("MIG-") for device in devices) else []


def _cards() -> dict[str, list[str]]:
    """Map each NVIDIA card's number to the UUIDs of its slices, or to its own if it has none."""
    try:
        listing = subprocess.check_output(["nvidia-smi", "-L"], text=True, timeout=60)
    except (OSError, subprocess.SubprocessError):  # no driver, or one that a probe will report
        return {}
    cards = {}
    for card in re.split("^GPU ", listing, flags=re.MULTILINE)[1:]:
        uuids = re.findall(r"\(UUID: (\S+)\)", card)
        cards[card.partition(":")[0]] = uuids[1:] or uuids
    return cards


def _slurm(name: str) -> int:
    return int(os.environ.get(f"SLURM_{name}") or 0) if in_slurm() else 0


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """Yield the numbers in these files, for each control group above us that sets a limit.

    Version 2 of control groups has one tree, whose controller is "".
    """
    if not _MEMBERSHIPS.exists():
        return
    for line in _MEMBERSHIPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError):
                texts = [(_GROUPS / controller / folder / file).read_text() for file in files]
                words = " ".join(texts).split()
                if all(word.isdecimal() for word in words):  # not max or -1
                    yield [int(word) for word in words]
