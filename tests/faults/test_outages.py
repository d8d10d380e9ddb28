"""A database or artifact store away until it is reported. The run keeps its one attempt."""

import os
import sqlite3
import subprocess
import time
from contextlib import closing

import pytest

from faults.checks import finishes_whole
from support.disk import Disk
from support.postgres import Postgres
from support.processes import BIN, clean_environment, until
from support.runs import tiny
from support.s3 import bucket

pytestmark = pytest.mark.slow
LIMIT = 8
IMPATIENT = dict.fromkeys(["heartbeat_seconds", "stall_seconds", "lease_seconds"], LIMIT)
IMPATIENT |= {"lock_seconds": 1}


def outlast_every_limit(service):
    time.sleep(LIMIT * 1.5)
    assert service.http.get("/healthz").is_success


def test_postgresql_stopped(start_service, gate, postgres):
    with closing(Postgres()) as server:
        service = start_service(**server.new_database(), **IMPATIENT)
        run_id, _ = gate.hold(service)
        server.stop()
        gate.open()
        until(lambda: "actors keep their events" in service.log.read_text(), "the report")
        for path in ("/readyz", f"/v1/runs/{run_id}"):
            answer = service.http.get(path)
            assert answer.status_code == 503 and "database is unavailable" in answer.text
        outlast_every_limit(service)
        server.start()
        finishes_whole(service, run_id, gate, ["succeeded"])
        assert server.password not in service.log.read_text()


def test_sqlite_locked_by_another_program(start_service, gate):
    service = start_service(**IMPATIENT)
    run_id, _ = gate.hold(service)
    with closing(sqlite3.connect(service.database.file, timeout=60)) as other:
        other.execute("BEGIN IMMEDIATE")
        gate.open()
        until(lambda: "database is locked" in service.log.read_text(), "the report")
        assert service.http.post("/v1/experiments", json=tiny()).status_code == 503
        outlast_every_limit(service)
        assert service.client.run(run_id)["status"] == "running"
    finishes_whole(service, run_id, gate, ["succeeded"])


@pytest.fixture
def small_disk(tmp_path, need):
    need(os.geteuid() == 0, "the right to mount a small disk")
    with closing(Disk(tmp_path / "disk", 8)) as disk:
        yield disk


def test_a_full_artifact_disk(small_disk, start_service, gate):
    service = start_service(artifacts=small_disk.folder, **IMPATIENT)
    run_id, _ = gate.hold(service)
    until(lambda: not service.rows("SELECT * FROM sweeps"), "old checkpoints to go")
    small_disk.fill()
    gate.open()
    run = service.run_when(run_id, lambda run: run["reason"])
    assert run["reason"] == "waiting for the artifact store: No space left on device"
    outlast_every_limit(service)
    small_disk.free()
    finishes_whole(service, run_id, gate, ["succeeded"])


def test_a_full_disk_under_sqlite_and_then_a_read_only_store(
    small_disk, start_service, gate, tmp_path
):
    with closing(Disk(tmp_path / "store", 8)) as store:
        url = f"sqlite:///{small_disk.folder}/stabgap.db"
        service = start_service(database_url=url, artifacts=store.folder, **IMPATIENT)
        run_id, _ = gate.hold(service)
        small_disk.fill()
        gate.open()
        until(lambda: "disk is full; actors keep" in service.log.read_text(), "the report")
        outlast_every_limit(service)
        assert service.client.run(run_id)["status"] == "running"
        small_disk.free()
        finishes_whole(service, run_id, gate, ["succeeded"])

        store.make_read_only()
        (run,) = service.finish(tiny())["runs"]
        assert (run["status"], run["attempt"]) == ("failed", 1)
        assert "Read-only file system" in run["reason"]


def test_a_read_only_home_is_named(small_disk):
    small_disk.make_read_only()
    environment = clean_environment() | {"STABGAP_HOME": str(small_disk.folder)}
    for words in (["serve", "--port", "0"], ["run", "demo"], ["token"]):
        command = [BIN / "stabgap", *words]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 1
        assert "is read-only" in done.stderr and "Traceback" not in done.stderr


@pytest.fixture
def s3():
    with bucket("runs") as made:
        yield made


def test_artifacts_in_s3(s3, start_service, gate):
    client, environment = s3
    service = start_service(environment=environment, artifacts="s3://runs/lab")
    run_id, actor = gate.hold(service)
    actor.kill()
    finishes_whole(service, run_id, gate, ["lost", "succeeded"])
    assert "Resumed from epoch 2 of task 2." in service.logs(run_id)
    until(lambda: client.list_objects_v2(Bucket="runs")["KeyCount"] == 3, "only the weights")
    service.http.delete("/v1/experiments/1").raise_for_status()
    assert client.list_objects_v2(Bucket="runs")["KeyCount"] == 0
