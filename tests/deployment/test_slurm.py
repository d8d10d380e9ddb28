"""The scripts in deploy/, on a real Slurm."""

import json
from contextlib import closing
from pathlib import Path

import pytest

from faults.checks import finishes_whole
from run_folders.commands import events_of, write_spec
from support import slurm as scheduler
from support.processes import until
from support.runs import Gate, stored
from support.service import Service

pytestmark = pytest.mark.slow
DEPLOY = Path(__file__).parents[2] / "deploy"
ONE_CPU = ("--cpus-per-gpu=1", "--mincpus=1")


@pytest.fixture
def slurm(need):
    need(scheduler.installed(), "Slurm, with root to run it,")
    with closing(scheduler.Slurm()) as running:
        yield running
        print(running.said())


def reach(gate):
    """Not `gate.reached`, since the job's process ids mean nothing outside Slurm's namespace."""
    until(gate.file.with_suffix(".pid").exists, "a run at the gate")


def test_an_array_with_a_requeued_job_gives_the_rows_of_the_service(slurm, start_service, tmp_path):
    gate, service = Gate(tmp_path), start_service()
    spec = gate.spec | {"variants": {"held": {}, "free": {"method": {"name": "lwf"}}}}
    spec["training"] = spec["training"] | {"checkpoint_seconds": 3600}
    words = (DEPLOY / "slurm-array.sh", write_spec(tmp_path, spec), "--out", "my runs")
    array = slurm.submit("--array=0-1", *ONE_CPU, *words, env=service.env, cwd=tmp_path)
    reach(gate)

    held = f"{array}_0"
    slurm.call("scontrol", "update", f"JobId={held}", "TimeLimit=2")  # so the warning is due
    until(lambda: "SIGUSR1" in slurm.said("job-*"), "Slurm's warning")
    slurm.call("scontrol", "update", f"JobId={held}", "TimeLimit=60")
    gate.open()
    until(lambda: slurm.show(held, "State") == "PENDING", "the requeue")
    last = events_of(tmp_path / "my runs/held-seed0")[-1]["data"]
    assert (last["kind"], last["task"], last["task_end"]) == ("checkpoint", 2, False)
    # Slurm refuses a start in the very second in which it revoked the job's last credential.
    slurm.call("scontrol", "update", f"JobId={held}", "StartTime=now+3")
    until(lambda: not slurm.call("squeue", "--noheader"), "the array's end")
    assert slurm.show(array, "State").split() == ["COMPLETED"] * 2

    imported = json.loads(service.cli("import", tmp_path / "my runs", "--json").stdout)
    assert [len(service.client.run(folder["run_id"])["attempts"]) for folder in imported] == [2, 1]
    assert "Resumed from" in service.logs(imported[0]["run_id"])
    for folder, served in zip(imported, service.finish(spec)["runs"], strict=True):
        assert all((rows := stored(service, served["id"]))[key] for key in ("metrics", "weights"))
        assert stored(service, folder["run_id"]) == rows


def test_a_worker_cancelled_in_mid_run_loses_nothing(slurm, tmp_path):
    gate = Gate(tmp_path)
    settings = {"ray_host": "127.0.0.1", "max_retries": 0, "fake_gpus": True}
    with closing(Service(tmp_path / "login", **settings)) as service:
        del service.env["STABGAP_CPUS"], service.env["STABGAP_GPUS"]

        def lend(*options, words=()):
            script = DEPLOY / "slurm-worker.sh"
            return slurm.submit(*ONE_CPU, *options, script, *words, env=service.env, cwd=tmp_path)

        def offered():
            nodes = service.http.get("/v1/cluster").json()["nodes"]
            return sorted((node["cpus"], node["gpus"]) for node in nodes)

        first = lend("--gpus=2", "--mem=3072")
        until(lambda: "waiting: no service" in slurm.said("job-*"), "the worker to wait")
        run_id = service.start().submit(gate.spec)
        reach(gate)
        query = "SELECT 1 FROM artifacts WHERE task = 2 AND epoch = 2"
        until(lambda: service.rows(query), "the checkpoint before the gate")
        assert offered() == [(0, 0), (2, 2)]  # a CPU for each GPU
        assert "CPUs: 2, GPUs: 2, memory: 3.0 GiB" in slurm.said(f"job-{first}")
        assert [file.stat().st_mode & 0o777 for file in service.home.glob("ray-*")] == [0o600]

        slurm.call("scancel", first)
        run = service.run_when(run_id, lambda run: run["status"] != "running")
        assert (run["status"], run["attempts"][0]["outcome"]) == ("queued", "interrupted")
        second = lend(words=["--leave-after", 30])
        finishes_whole(service, run_id, gate, ["interrupted", "succeeded"])
        assert "Resumed from epoch 2 of task 2" in service.logs(run_id)
        assert offered() == [(0, 0), (1, 0)]

        service.stop()
        assert not list(service.home.glob("ray-*"))
        service.start()
        until(lambda: offered() == [(0, 0), (1, 0)], "the worker to join the new head")
        until(lambda: slurm.show(second, "State") == "COMPLETED", "the idle worker to leave")
