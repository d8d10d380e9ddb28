"""A head and two worker nodes, with faults in the middle of task 2."""

import signal

import pytest
import torch

from faults.checks import finishes_whole
from support.processes import alive, until
from support.runs import Gate, tiny

pytestmark = pytest.mark.slow


def leader(service):
    return service.rows("SELECT leader FROM service")[0]["leader"]


def test_a_killed_node(join, cluster, gate, postgres):
    service = join(**postgres.new_database())
    run_id, actor = gate.hold(service)
    cluster.node_of(actor).kill()
    finishes_whole(service, run_id, gate, ["lost", "succeeded"])
    cluster.add_worker(gpus=1)


def test_a_restarted_service_adopts_its_actor(join, gate):
    service = join()
    run_id, actor = gate.hold(service)
    for how in (signal.SIGKILL, signal.SIGTERM):
        dispatcher, adoptions = service.dispatcher(), service.log.read_text().count("adopted")
        service.stop(how)
        until(lambda: not alive(dispatcher), "the dispatcher's end")  # noqa: B023
        service.start()
        until(lambda: service.log.read_text().count("adopted") > adoptions)  # noqa: B023
        assert alive(actor)
    finishes_whole(service, run_id, gate, ["succeeded"])


def test_a_second_service_takes_over_from_a_paused_and_from_a_dead_leader(
    join, gate, backend, tmp_path
):
    shared = backend or {"database_url": f"sqlite:///{tmp_path}/shared.db"}
    shared |= {"artifacts": tmp_path / "artifacts", "lease_seconds": 5}
    first = join(**shared).ready()
    second = join(**shared)
    run_id, actor = gate.hold(first)

    paused, before = first.dispatcher(), leader(first)
    with first.database.write() as conn:  # so that it holds no SQLite lock when it stops
        conn.exec_driver_sql("SELECT 1")
        paused.suspend()
    until(lambda: "adopted" in second.log.read_text(), "the takeover")
    assert leader(second) != before
    paused.resume()
    until(lambda: not alive(paused), "the old leader to step down")

    for process in (second.dispatcher(), second.process):
        process.kill()
    until(lambda: "adopted" in first.log.read_text(), "the second takeover")
    assert alive(actor)
    finishes_whole(first, run_id, gate, ["succeeded"])


def test_two_databases_leave_each_others_actors_alone(join, gate, tmp_path):
    one = join()
    run_id, actor = gate.hold(one)
    other, its_gate = join(), Gate(tmp_path, "other")
    same_id, its_actor = its_gate.hold(other)  # its first look for strays is behind it
    assert same_id == run_id
    other.http.delete("/v1/experiments/1").raise_for_status()
    until(lambda: not alive(its_actor), "the other actor's end")
    assert alive(actor)
    finishes_whole(one, run_id, gate, ["succeeded"])


def test_gpus_are_reserved_whole_or_in_shares(join, tmp_path):
    service = join()
    gates = [Gate(tmp_path, name) for name in ("whole", "share")]
    for gate, gpus in zip(gates, (1, 0.25), strict=True):
        gate.spec["resources"]["gpus"] = gpus
        service.submit(gate.spec)
    actors = [gate.reached() for gate in gates]
    until(lambda: service.http.get("/v1/cluster").json()["resources"]["gpus_used"] == 1.25)
    for gate in gates:
        gate.open()
    assert [service.ended(run_id)["status"] for run_id in (1, 2)] == ["succeeded"] * 2
    assert actors[0] != actors[1]


def test_a_stated_gpu_that_torch_cannot_see_fails_the_run(join):
    (run,) = join(fake_gpus=False).finish(tiny("resources.gpus=1"))["runs"]
    if torch.cuda.is_available():
        pytest.skip("this machine's GPU is real")
    assert (run["status"], run["attempt"]) == ("failed", 1)
    assert "resources.gpus" in run["reason"] and torch.__version__ in run["reason"]


def test_a_worker_that_lacks_a_plugin_says_so(start_service, cluster, tmp_path):
    (tmp_path / "only_here.py").write_text(
        "import stabgap\n@stabgap.register('local')\nclass Local(stabgap.Method): ...\n"
    )
    environment = cluster.secret | {"PYTHONPATH": str(tmp_path)}
    service = start_service(
        environment=environment, ray_address=cluster.address, plugins="only_here", fake_gpus=True
    )
    (run,) = service.finish(tiny(method="local"))["runs"]
    assert (run["status"], run["attempt"]) == ("failed", 1)
    assert "only_here" in run["reason"] and "Install the same plug-ins" in run["reason"]


def test_a_wrong_ray_token_is_reported(start_service, cluster):
    wrong = cluster.secret | {"RAY_AUTH_TOKEN": "0" * 32}
    service = start_service(environment=wrong, ray_address=cluster.address)
    until(lambda: "token" in service.http.get("/readyz").text.lower(), "the reason")
    assert "0" * 32 not in service.http.get("/readyz").text + service.log.read_text()
