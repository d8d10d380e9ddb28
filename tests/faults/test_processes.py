"""The service on its private Ray, with its own processes killed, paused or stuck."""

import signal
from contextlib import suppress

import psutil
import pytest

from faults.checks import finishes_whole
from support.processes import alive, kill_all, marked, until
from support.runs import Gate, tiny

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "stopped"])
def test_an_ended_service_leaves_no_process_and_costs_no_retry(start_service, gate, how):
    service = start_service(max_retries=0)
    run_id, _ = gate.hold(service)
    service.stop(how)
    until(lambda: not marked(service.mark), "every process to end")
    gate.open()
    finishes_whole(service.start(), run_id, gate, ["interrupted", "succeeded"])


def test_every_process_killed_at_once(start_service, gate):
    service = start_service(lease_seconds=5)
    run_id, _ = gate.hold(service)
    service.dispatcher().suspend()  # so that it tidies nothing
    kill_all(lambda: marked(service.mark))
    gate.open()
    finishes_whole(service.start(), run_id, gate, ["lost", "succeeded"])


@pytest.mark.parametrize(
    ("title", "how"), [("ray::DashboardAgent", signal.SIGTERM), ("/raylet", signal.SIGKILL)]
)
def test_a_private_ray_whose_node_dies_is_started_again(start_service, title, how):
    service = start_service().ready()
    dispatcher = service.dispatcher()

    def titled():
        for process in dispatcher.children(recursive=True):
            with suppress(psutil.Error):
                if "".join(process.cmdline()[:1]).endswith(title):
                    return process
        return None

    until(titled, title).send_signal(how)
    until(lambda: service.http.get("/readyz").status_code == 503, "/readyz to say so", 60)

    run_id = service.submit(tiny("scenario.stop_after_task=1"))

    def has_ended(run):
        assert "lower `resources`" not in (run["reason"] or "")
        return run["finished_at"]

    assert service.run_when(run_id, has_ended)["status"] == "succeeded"
    assert service.http.get("/readyz").is_success and not alive(dispatcher)


def test_a_ray_whose_agents_start_slowly_still_starts(start_service, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, time\n"
        "if any(word.endswith(('agent.py', 'agent/main.py')) for word in sys.orig_argv):\n"
        "    time.sleep(35)\n"
    )
    service = start_service(environment={"PYTHONPATH": str(tmp_path)})
    (run,) = service.finish(tiny())["runs"]
    assert (run["status"], run["attempt"]) == ("succeeded", 1)


def test_a_paused_actor_is_replaced_and_changes_nothing_when_woken(start_service, gate):
    service = start_service(heartbeat_seconds=8)
    run_id, actor = gate.hold(service)
    actor.suspend()
    run = service.run_when(run_id, lambda run: run["attempt"] == 2)
    assert "stopped answering" in run["attempts"][0]["reason"]
    gate.open()
    if alive(actor):
        actor.resume()
    until(lambda: not alive(actor), "the old actor's end")
    finishes_whole(service, run_id, gate, ["lost", "succeeded"])


def test_a_stall_is_noticed_and_endless_crashes_give_up(start_service, tmp_path):
    service = start_service(stall_seconds=10, max_retries=1)
    gate = Gate(tmp_path, then="hang")
    run_id, _ = gate.hold(service)
    run = service.run_when(run_id, lambda run: run["attempts"][0]["outcome"])
    assert "no progress for 10 s" in run["attempts"][0]["reason"]
    finishes_whole(service, run_id, gate, ["lost", "succeeded"])

    crash = Gate(tmp_path, "crash", then="exit", in_task=1, after_steps=1)
    run = service.ended(service.submit(crash.spec))
    assert (run["status"], run["attempt"]) == ("failed", 2)
    assert "gave up" in run["reason"]


def test_an_analysis_survives_its_actor(start_service, gate):
    service = start_service()
    run_id, actor = gate.hold(service)
    finishes_whole(service, run_id, gate, ["succeeded"])
    actor.suspend()  # it is the warm slot, so the analysis goes to it
    path = f"/v1/runs/{run_id}/analyses"
    service.http.post(path, json={"analysis": ["probe"]}).raise_for_status()
    service.run_when(run_id, lambda run: run["analyses"][0]["status"] == "running")
    actor.kill()
    run = service.run_when(run_id, lambda run: run["analyses"][0]["status"] == "succeeded")
    assert run["analyses"][0]["attempt"] == 2
    assert len(service.rows("SELECT * FROM probes")) == 3 * (3 + 1)


def test_priority_orders_the_work_and_a_large_run_is_not_starved(start_service, gate):
    service = start_service()
    blocker, _ = gate.hold(service)
    large = service.submit(tiny("resources.cpus=2"))
    small = [service.submit(tiny(seeds=[seed])) for seed in (0, 1)]
    urgent = service.submit(tiny(priority=1))
    assert service.ended(urgent)["status"] == "succeeded"
    gate.open()
    begun = {n: service.ended(n)["started_at"] for n in (blocker, large, *small, urgent)}
    assert sorted(begun, key=begun.get) == [blocker, urgent, large, *small]
