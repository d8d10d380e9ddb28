"""`stabgap doctor` finds what is wrong, and changes nothing."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from run_folders.commands import command
from stabgap_service.doctor import CHECKS
from support.cluster import Cluster
from support.disk import Disk
from support.processes import free_port


@pytest.fixture
def doctor(tmp_path, monkeypatch):
    """What it says of one topic, other than `ok`. The machine that tests may have its own ills."""

    def ask(topic, status=0, **variables):
        monkeypatch.setattr("stabgap_service.doctor.CHECKS", {topic: CHECKS[topic]})
        env = {"STABGAP_HOME": tmp_path / "home"} | variables
        said = command("doctor", "--json", status=status, env={k: str(v) for k, v in env.items()})
        return " ".join(found["text"] for found in json.loads(said) if found["level"] != "ok")

    return ask


def test_a_sound_machine_passes_and_nothing_is_left(tmp_path):
    said = command("doctor", env={"STABGAP_HOME": str(tmp_path / "home")})
    assert all(topic in said for topic in CHECKS) and "Nothing would stop a run" in said
    assert not list(tmp_path.iterdir())


def test_bad_settings_and_places(doctor, tmp_path):
    (file := tmp_path / "file").write_text("not a database, nor a folder " * 100)
    assert "STABGAP_CPUS" in doctor("CPUs", 1, STABGAP_CPUS="many")
    assert "STABGAP_CPUS is 9999" in doctor("CPUs", STABGAP_CPUS=9999)
    assert "--mem" in doctor("memory", SLURM_JOB_ID=1, SLURM_MEM_PER_NODE=1000)
    assert "STABGAP_CACHE" in doctor("disk", 1, STABGAP_CACHE=file / "cache")
    assert "STABGAP_DATA_ROOT" in doctor("disk", STABGAP_DATA_ROOT=tmp_path / "absent")
    assert "STABGAP_ARTIFACTS" in doctor("artifacts", 1, STABGAP_ARTIFACTS=file)
    assert "STABGAP_ARTIFACTS" in doctor("artifacts", 1, STABGAP_ARTIFACTS="nosuch://bucket")
    assert doctor("artifacts", STABGAP_ARTIFACTS="memory://doctor") == ""
    assert "not a database" in doctor("database", 1, STABGAP_DATABASE_URL=f"sqlite:///{file}")
    (tmp_path / "ill.py").write_text("1 / 0\n")
    assert "ill.py" in doctor("plug-ins", 1, STABGAP_PLUGINS=tmp_path / "ill.py")


def test_servers_that_are_away_and_no_password_is_shown(doctor):
    nowhere = f"127.0.0.1:{free_port()}"
    assert "unreachable" in doctor("Ray", 1, STABGAP_RAY_ADDRESS=nowhere)
    said = doctor("database", 1, STABGAP_DATABASE_URL=f"postgresql://me:hunter2@{nowhere}/db")
    assert "STABGAP_DATABASE_URL" in said and "hunter2" not in said


def test_a_database_from_a_newer_release_or_on_a_network_disk(doctor, tmp_path, monkeypatch):
    command("db", "upgrade", env={"STABGAP_HOME": str(tmp_path / "home")})
    assert doctor("database") == ""
    with closing(sqlite3.connect(tmp_path / "home/stabgap.db")) as conn, conn:
        conn.execute("UPDATE alembic_version SET version_num = '9999'")
    assert "upgrade stabgap" in doctor("database", 1)
    mounts = [SimpleNamespace(mountpoint=str(tmp_path), fstype="nfs4")]
    monkeypatch.setattr("psutil.disk_partitions", lambda **_: mounts)
    assert "network file system" in doctor("database", 1)


def test_a_gpu_that_the_driver_has_and_torch_does_not(doctor, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA A100, 470.57'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    said = doctor("GPUs", PATH=tmp_path, STABGAP_GPUS=1)
    assert "470.57" in said and "update the driver" in said and "STABGAP_GPUS is 1" in said


@pytest.mark.slow
def test_a_full_disk(doctor, need, tmp_path):
    need(os.geteuid() == 0 and shutil.which("mount"), "mount, with root,")
    with closing(Disk(tmp_path / "disk", 10)) as disk:
        assert "make room" in doctor("disk", 1, STABGAP_HOME=disk.folder)


@pytest.mark.slow
def test_a_real_head_is_asked_for_its_version_with_our_token(doctor):
    with closing(Cluster()) as cluster:
        cluster.start_head()
        assert doctor("Ray", STABGAP_RAY_ADDRESS=cluster.address, **cluster.secret) == ""
        wrong = cluster.secret | {"RAY_AUTH_TOKEN": "0" * 32}
        said = doctor("Ray", 1, STABGAP_RAY_ADDRESS=cluster.address, **wrong)
    assert "cannot be joined" in said and "0" * 32 not in said
