"""A node with bad GPUs: each case against a model of Ray, and one on Ray itself."""

import itertools
import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from stabgap.runs.events import ENDED
from stabgap_service import tables
from stabgap_service.db.schema import open_database
from stabgap_service.dispatch import dispatcher
from stabgap_service.settings import Settings
from stabgap_service.store import leader
from stabgap_workers.actor import Placement, Reply
from stabgap_workers.probe import GPU_FAULT, GpuProblem
from support.events import FAILED, FINISHED, LEADER, rows, started, submit
from support.local_pool import LocalPool
from support.processes import until
from support.runs import tiny

FAULT = ("failed", {"reason": "the GPU failed", "traceback": "", "retry": True, "code": GPU_FAULT})
BROKEN, UNSUPPORTED = GpuProblem("it is broken"), GpuProblem("it is too old", lasting=True)


class Node(LocalPool):
    """Gives out the first free GPU, as Ray does, to actors that train nothing.

    `problems` is what a probe finds on each GPU, and `endings` how a run ends there.
    """

    def __init__(self, cpus, gpus, problems=(), endings=()):
        self.cpus, self.gpus = cpus, gpus
        self.problems, self.endings = dict(problems), dict(endings)
        self.actors, self.numbers, self.ran_on = {}, itertools.count(), []

    def create(self, cpus, gpus, _):
        others = self.actors.values()
        assert cpus + sum(actor.cpus for actor in others) <= self.cpus, "Ray would never place it"
        free = [
            n for n in range(self.gpus) if sum(a.gpus for a in others if a.gpu == n) + gpus <= 1
        ]
        gpu = free[0] if gpus else None
        placement = Placement("node", None if gpu is None else str(gpu), self.problems.get(gpu))

        def pull(_, stored, job):
            if job:
                self.ran_on.append(gpu)
            events = enumerate([started(), self.endings.get(gpu, FINISHED)], 1)
            return lambda: Reply([(n, *event) for n, event in events if n > stored], 0, 0)

        actor = SimpleNamespace(cpus=cpus, gpus=gpus, gpu=gpu, pull=SimpleNamespace(remote=pull))
        actor.ready = SimpleNamespace(remote=lambda: lambda: placement)
        self.actors[name := f"slot-{next(self.numbers)}"] = actor
        return name, actor

    def nodes(self):
        return [{"id": "node", "host": "here", "cpus": self.cpus, "gpus": self.gpus}]


class Queue:
    def __init__(self, home, node, seeds, resources=None, **settings):
        self.database = open_database(Settings(home=home, retry_seconds=0, **settings))
        self.dispatcher = dispatcher.Dispatcher(self.database, LEADER, node)
        submit(self.database, seeds=list(range(seeds)), resources=resources or {})

    def runs_when(self, condition):
        for _ in range(500):
            self.dispatcher.tick()
            if condition(runs := rows(self.database, tables.runs)):
                return runs
        raise AssertionError([(run.status, run.reason) for run in runs])

    def ended(self):
        return self.runs_when(lambda runs: all(run.status in ENDED for run in runs))

    def held_out(self):
        self.dispatcher.tick()
        with self.database.read() as conn:
            (node,), _ = leader.survey(conn)
        return {held["gpu"]: held["reason"] for held in node["held_out"]}


@pytest.fixture
def queue(tmp_path, monkeypatch):
    monkeypatch.setattr(dispatcher, "_SCHEDULE_SECONDS", 0)
    made = []

    def make(*arguments, **settings):
        made.append(Queue(tmp_path, *arguments, **settings))
        return made[-1]

    yield make
    for each in made:
        each.database.engine.dispose()


@pytest.mark.parametrize(
    "resources", [{}, {"cpus": 8}, {"gpus": 0.5}], ids=["auto", "all CPUs", "shares"]
)
@pytest.mark.parametrize("problem", [BROKEN, UNSUPPORTED])
def test_no_run_starts_on_a_gpu_that_failed_its_probe(queue, resources, problem):
    node = Node(8, 4, problems={0: problem, 1: problem})
    waiting = queue(node, 6, resources, max_retries=0)
    assert {(run.status, run.attempt) for run in waiting.ended()} == {("succeeded", 1)}
    assert set(node.ran_on) <= {2, 3}
    assert waiting.held_out() == {"0": problem.reason, "1": problem.reason}


def test_runs_wait_for_the_only_gpu_and_say_why_while_those_on_cpus_go_on(queue, monkeypatch):
    node = Node(2, 1, problems={0: BROKEN})
    waiting = queue(node, 1)
    submit(waiting.database, resources={"gpus": 0})
    on_gpu, _ = waiting.runs_when(lambda runs: runs[1].status == "succeeded")
    assert on_gpu.reason_code == "gpu_fault" and "GPU 0 of here is held out" in on_gpu.reason

    node.problems.clear()
    later = SimpleNamespace(monotonic=lambda: time.monotonic() + 61, sleep=time.sleep)
    monkeypatch.setattr(dispatcher, "time", later)
    assert {(run.status, run.attempt) for run in waiting.ended()} == {("succeeded", 1)}
    assert waiting.held_out() == {}


def test_a_gpu_that_passes_its_probe_and_fails_a_run_costs_no_retry(queue):
    waiting = queue(Node(2, 2, endings={0: FAULT}), 4, max_retries=0)
    runs = waiting.ended()
    assert [(run.status, run.attempt) for run in runs] == [("succeeded", n) for n in (2, 1, 1, 1)]
    assert waiting.held_out() == {"0": "the GPU failed"}


@pytest.mark.parametrize(("gpus", "free_attempts"), [(1, 0), (3, 1)])
def test_a_run_that_fails_on_every_gpu_uses_up_its_retries(queue, gpus, free_attempts):
    node = Node(gpus, gpus, endings=dict.fromkeys(range(gpus), FAULT))
    waiting = queue(node, 1, max_retries=2)
    (run,) = waiting.ended()
    assert (run.status, run.reason_code, run.attempt) == ("failed", "gave_up", 3 + free_attempts)
    assert len(waiting.held_out()) == free_attempts


def test_runs_do_not_wait_where_torch_can_use_no_gpu(queue):
    every = range(3)
    node = Node(3, 3, dict.fromkeys(every, UNSUPPORTED), dict.fromkeys(every, FAILED))
    assert {(run.status, run.attempt) for run in queue(node, 2).ended()} == {("failed", 1)}


def serve_on_simulated_gpus(start_service, folder, gpus, broken):
    """A service whose GPUs are the CPU. The one numbered `broken` fails while its file exists."""
    (folder / f"broken-{broken}").touch()
    simulation = Path(__file__).with_name("simulated_gpus")
    path = os.pathsep.join(filter(None, [str(simulation), os.environ.get("PYTHONPATH")]))
    environment = {"PYTHONPATH": path, "SIMULATED_GPUS": str(folder)}
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(gpus)))
    settings = {"cpus": gpus, "gpus": gpus, "fake_gpus": True, "max_retries": 0}
    settings |= {"plugins": simulation / "on_a_gpu.py", "share_first_task": False}
    return start_service(environment=environment, **settings)


@pytest.mark.slow
def test_on_ray_a_bad_gpu_is_held_out_and_a_cpu_run_sees_none(start_service, tmp_path):
    service = serve_on_simulated_gpus(start_service, tmp_path, gpus=2, broken=0)
    spec = tiny("training.epochs=1", "scenario.stop_after_task=1", method="on_a_gpu")
    spec["resources"] = {"cpus": 2}  # all of them, so the holding slot must lend its own
    runs = service.finish(spec | {"seeds": [0, 1, 2]})["runs"]
    assert {(run["status"], run["attempt"]) for run in runs} == {("succeeded", 1)}
    assert all("It sees the GPUs '1'" in service.logs(run["id"]) for run in runs)
    (held,) = until(lambda: service.http.get("/v1/cluster").json()["nodes"][0]["held_out"])
    assert held["gpu"] == "0" and "uncorrectable ECC error" in held["reason"]
    assert "GPU 0 of" in service.cli("cluster").stdout

    (run,) = service.finish(spec | {"resources": {"gpus": 0}})["runs"]
    assert "It sees the GPUs ''" in service.logs(run["id"])
