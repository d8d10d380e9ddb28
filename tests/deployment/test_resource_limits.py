"""What Slurm's variables and control groups grant, and what `stabgap worker` makes of it."""

import os

import pytest

from run_folders.commands import command
from stabgap import resource_limits
from stabgap_workers.connect import host_address
from stabgap_workers.node import RayUnavailableError, offered_gpus


@pytest.fixture
def granted(monkeypatch, tmp_path):
    """On a machine of 64 cores, given these variables and files."""
    for name in [name for name in os.environ if name.startswith(("SLURM_", "CUDA_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(resource_limits, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(resource_limits, "_GROUPS", tmp_path)

    def look(files=(), **variables):
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return resource_limits.cpus(), resource_limits.gpus(), resource_limits.memory() >> 20

    return look


def test_slurms_variables_count_only_in_a_job(granted):
    assert granted(SLURM_CPUS_ON_NODE=6, SLURM_MEM_PER_CPU=100)[:2] == (64, None)
    assert granted(SLURM_JOB_ID=1) == (6, 0, 600)
    assert granted(SLURM_CPUS_PER_TASK=3, SLURM_MEM_PER_NODE=500) == (3, 0, 500)
    assert granted(CUDA_VISIBLE_DEVICES="2,3")[1] == 0  # from the shell that submitted it
    assert granted(SLURM_JOB_GPUS="2,3")[1] == 2


def test_gpus_that_slurm_only_names_are_counted(granted):
    assert granted(SLURM_JOB_ID=1, SLURM_JOB_GPUS="0,1,2")[1] == 3
    assert granted(SLURM_STEP_GPUS="2")[1] == 1


LISTING = """GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-aa)
  MIG 3g.20gb     Device  0: (UUID: MIG-a0)
  MIG 3g.20gb     Device  1: (UUID: MIG-a1)
GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-bb)
"""


@pytest.mark.parametrize(
    ("visible", "devices"),
    [
        (None, "MIG-a0,MIG-a1,GPU-bb"),
        ("0", "MIG-a0,MIG-a1"),
        ("MIG-a1,MIG-a0", "MIG-a1,MIG-a0"),
        ("1", None),
        ("", None),
    ],
)
def test_each_mig_slice_is_offered_as_a_gpu(granted, tmp_path, visible, devices):
    granted({"nvidia-smi": f"#!/bin/sh\necho '{LISTING}'"}, PATH=tmp_path)
    (tmp_path / "nvidia-smi").chmod(0o755)
    if visible is not None:
        granted(CUDA_VISIBLE_DEVICES=visible)
    if devices:
        assert offered_gpus() == (devices.count(",") + 1, {"CUDA_VISIBLE_DEVICES": devices})
    else:
        assert offered_gpus() == (None, {})


@pytest.mark.parametrize(
    "files",
    [
        {"cgroup": "0::/job/step", "job/step/cpu.max": "max 100000", "job/step/memory.max": "max"}
        | {"job/cpu.max": "250000 100000", "memory.max": 300 << 20},
        {
            "cgroup": "5:cpu,cpuacct:/job\n4:memory:/job",
            "memory/job/memory.limit_in_bytes": 300 << 20,
        }
        | {"cpu/job/cpu.cfs_quota_us": -1, "cpu/job/cpu.cfs_period_us": 100000}
        | {"cpu/cpu.cfs_quota_us": 250000, "cpu/cpu.cfs_period_us": 100000},
    ],
    ids=["version 2", "version 1"],
)
def test_the_tightest_control_group_counts(granted, files):
    assert granted(files) == (2, None, 300)


def test_a_worker_takes_no_more_than_was_granted_and_needs_a_service(granted, tmp_path):
    granted(SLURM_JOB_ID=1, SLURM_CPUS_ON_NODE=2)
    home = {"STABGAP_HOME": str(tmp_path)}
    assert "more than the 2 granted" in command("worker", "--cpus", 3, env=home, status=1)
    assert "more than the 0 granted" in command("worker", "--gpus", 1, env=home, status=1)
    assert "STABGAP_RAY_HOST" in command("worker", "--leave-after", 1, env=home, status=1)
    assert "STABGAP_HOME" in command("worker", env={"STABGAP_HOME": f"{tmp_path}/no"}, status=1)


@pytest.mark.parametrize("host", ["127.0.1.1", "0.0.0.0"])
def test_a_ray_host_that_no_worker_could_reach_is_refused(host):
    with pytest.raises(RayUnavailableError, match="no other machine reaches"):
        host_address(host)
