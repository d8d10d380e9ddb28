"""`training.compile`: a replayed step does what an eager one does, or the run says why it cannot.

On a CPU the recorded operations run from Python. They are the ones that a CUDA graph captures.
"""

import gc
import itertools
import random
import sys
import time
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import stabgap
from stabgap.testing import check_method
from stabgap.training import graph
from stabgap.training.recording import Recording
from support.tiny_runs import (
    CPU,
    METHODS,
    MLP,
    ONLINE,
    Run,
    artifacts,
    attempt,
    changed,
    messages,
    rows,
    tables,
    tiny,
    weights,
)

COMPILED = {
    "training.compile": True,
    "training.batch_size": 8,
    "data.train_per_class": 23,  # so that an epoch ends with an odd batch
    "data.augment": "crop_flip",
    "data.pad": 1,
    "scenario.stop_after_task": 2,
}
SMALL = COMPILED | MLP | {"training.lr": 0.01, "memory.per_class": 4}
EAGER_TASKS = {
    "gem": {2: "reads a tensor's value on the host (gem.py"},
    "gdumb": dict.fromkeys((1, 2), "changes batch.rng"),
    "pass": {2: "changes batch.rng"},
    "fetril": {2: "reads batch.note"},
}
FOR_A_METHOD = {
    "simplecil": {"method.train_first_task": True},
    "ewc": {"method.strength": 100},
    "mir": {"method.candidates": 12},
    "agem": {"method.reference_size": 8},
    "gem": {"method.reference_size": 8},
}


def both_ways(method, settings, tasks=2):
    """Return a compiled run, and how many of each task's steps it made without the step's Python.

    Its weights, rows and memory must be bit for bit those of an eager run.
    """
    made = {"compiled": [], "eager": []}
    compiled, eager = (
        Run(method, settings, lambda run, *_, steps=steps: steps.append(run.task.number))
        for steps in made.values()
    )
    eager.replays = False
    compiled.through(tasks), eager.through(tasks)
    assert not changed(weights(compiled.method), weights(eager.method))
    assert tables(compiled.events) == tables(eager.events)
    for table in ("scalars", "drop_parts"):
        assert rows(compiled.events, table) == rows(eager.events, table)
    assert np.array_equal(compiled.memory.indices, eager.memory.indices)
    counts = {
        task: made["eager"].count(task) - made["compiled"].count(task) for task in made["eager"]
    }
    return compiled, counts


def warnings_of(run):
    return [e.data["message"] for e in run.events if e.data.get("level") == "warning"]


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_replayed_steps_give_the_eager_weights(method):
    settings = COMPILED | FOR_A_METHOD.get(method, {}) | {"evaluation.every_epochs": 10}
    run, replayed = both_ways(method, settings)
    reasons = EAGER_TASKS.get(method, {})
    assert replayed
    assert [task for task, steps in replayed.items() if not steps] == list(reasons)
    for warning, reason in zip(warnings_of(run), reasons.values(), strict=True):
        assert reason in warning


def test_a_replay_runs_no_python_of_the_method_or_the_network(monkeypatch):
    files, run = set(), Recording.run

    def profiled(recording):
        sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
        try:
            return run(recording)
        finally:
            sys.setprofile(None)

    monkeypatch.setattr(Recording, "run", profiled)
    found = Run("lwf", SMALL | {"training.epochs": 1}).through(2).events
    library = Path(stabgap.__file__).parent
    assert {file.name for file in files if library in file.parents} == {"recording.py"}
    assert not any({"nn", "optim"} & set(file.parts) for file in files)
    assert messages(found) == [
        f"training.compile: in task {task}, the phase 'train' replays its step from a recording."
        for task in (1, 2)
    ]


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("agem", {"training.optimizer": "adamw", "training.optimizer_state": "keep"}),
        ("agem", {"training.optimizer": "sam", "training.clip_norm": 1, "training.epochs": 1}),
        ("derpp", ONLINE | {"training.updates_per_batch": 2, "memory.per_class": 2}),
        ("er", {"training.precision": "bf16", "training.head_warmup_epochs": 1}),
        (
            "finetune",
            {"evaluation.first_steps": 12, "evaluation.explain": True, "training.epochs": 1}
            | {"evaluation.classifiers": ["head", "nmc_oracle", {"name": "nmc", "weights": "ema"}]},
        ),
    ],
    ids=["adam", "sam", "reservoir", "bf16", "evaluation"],
)
def test_what_surrounds_a_step_stays_right(method, settings):
    with_batchnorm = "evaluation.explain" in settings  # whose statistics an explanation swaps
    run, replayed = both_ways(method, (COMPILED if with_batchnorm else SMALL) | settings)
    assert min(replayed.values()) >= 4 and not warnings_of(run)


def test_fused_adam_follows_the_usual_one():
    settings = COMPILED | {"training.optimizer": "adam", "training.lr": 0.001, "training.epochs": 1}
    fused, usual = (Run(settings=settings | {"training.compile": on}) for on in (True, False))
    torch.testing.assert_close(weights(fused.through(1).net), weights(usual.through(1).net))


class Noisy(stabgap.Method):
    def loss(self, batch, out):
        self.log("noise", noise := torch.rand((), device=batch.y.device))
        self.log("epoch", self.task.epoch)
        logits = torch.dropout(out.logits, 0.2, True) * torch.tensor(1 + 1 / self.task.epoch)
        return {"ce": noise * self.task.cross_entropy(logits, batch.y)}


def test_random_numbers_logged_values_and_the_epoch_are_replayed(own_registry):
    stabgap.register("noisy")(Noisy)
    run, replayed = both_ways("noisy", SMALL)
    assert min(replayed.values()) >= 8
    assert [row["value"] for row in rows(run.events, "scalars", name="epoch")] == [1, 2, 1, 2]


def test_a_resume_inside_a_replayed_epoch_is_exact(own_registry, tmp_path):
    stabgap.register("noisy")(type("Online", (Noisy,), {"supports": ("online",)}))
    settings = SMALL | ONLINE | {"training.batch_size": 4, "training.optimizer": "adam"}
    settings["memory.per_class"] = 0
    spec = tiny(
        "noisy", settings | {"training.checkpoint_seconds": 0, "scenario.stop_after_task": 1}
    )
    whole = attempt(spec, artifacts=str(tmp_path))
    middle = artifacts(whole, "checkpoint")[6]
    resumed = attempt(spec, artifacts=str(tmp_path), checkpoints=[middle["path"]])
    assert middle["step"] == 7 and any("replays its step" in said for said in messages(resumed))
    assert artifacts(resumed, "weights") == artifacts(whole, "weights")
    assert rows(resumed, "scalars") == rows(whole, "scalars")


# Each of these weighs the loss in a way that a replay would get wrong, some only late in an epoch.

CALLS = []


def counted_in_a_closure():
    calls = 0

    def weight(self, batch, out):
        nonlocal calls
        calls += 1
        return 1 + calls // 9

    return weight


def counted_in_an_attribute(self, batch, out):
    self.calls = getattr(self, "calls", 0) + 1
    return 1 + self.calls // 9


def counted_in_the_class(self, batch, out):
    type(self).calls = getattr(self, "calls", 0) + 1
    return 1 + self.calls // 9


def counted_in_a_global(self, batch, out):
    CALLS.append(self.task.number)
    return 1


def counted_by_an_iterator(self, batch, out):
    return 1 + next(vars(self).setdefault("calls", itertools.count())) // 9


def counted_on_a_tensor(self, batch, out):
    rows = self.net.head.weights[0]
    rows.calls = getattr(rows, "calls", 0) + 1
    return 1 + rows.calls // 9


def rebinding_a_tensor(self, batch, out):
    self.mean = 0.9 * getattr(self, "mean", 1) + 0.1 * out.logits.detach().sigmoid().mean()
    return self.mean


def with_its_own_generator(self, batch, out):
    generator = vars(self).setdefault("generator", torch.Generator().manual_seed(0))
    return torch.rand((), generator=generator)


def reseeding(self, batch, out):
    torch.manual_seed(0)
    return torch.rand(())


WEIGHTS = {
    "on the host (test_replaying.py, line": lambda self, batch, out: 1 + batch.y[0].item() / 9,
    "value on the host": lambda self, batch, out: 1 + batch.y.tolist()[0] / 9,
    "reads a tensor's value": lambda self, batch, out: 1 + batch.y.numpy()[0] / 9,
    "shape depends on values": lambda self, batch, out: 1 + len(batch.y[batch.y > 1]) / 9,
    "reads task.step": lambda self, batch, out: 1 + self.task.step // 9,
    "changes batch.rng": lambda self, batch, out: 1 + (batch.rng.random() < 0.1),
    "generator of random": lambda self, batch, out: 1 + 0 * random.random(),
    "generator of numpy.random": lambda self, batch, out: 1 + 0 * np.random.random(),
    "changes self.calls": counted_in_an_attribute,
    "changes self.calls,": counted_by_an_iterator,
    "changes Weighted.calls": counted_in_the_class,
    ".CALLS[": counted_in_a_global,
    "changes optimizer.parameters[4].calls": counted_on_a_tensor,
    "changes self.mean": rebinding_a_tensor,
    "a torch.Generator of its own": with_its_own_generator,
    "uses other numbers": lambda self, batch, out: 1 + 0 * batch.y[0].mul(time.perf_counter()),
    "gave another result": reseeding,
}


def register_weighted(weight):
    @stabgap.register("weighted")
    class Weighted(stabgap.Method):
        weight_of = weight

        def loss(self, batch, out):
            return {"ce": self.weight_of(batch, out) * super().loss(batch, out)["ce"]}


@pytest.mark.parametrize("reason", [*WEIGHTS, "changes calls in"])
def test_a_step_that_cannot_be_replayed_runs_eagerly_and_says_why(reason, own_registry):
    runs = []
    for compiled in (True, False):
        stabgap.registry._entries["method"].pop("weighted", None)
        register_weighted(WEIGHTS.get(reason) or counted_in_a_closure())
        runs.append(Run("weighted", SMALL | {"training.compile": compiled}).through(1))
    (warning,) = warnings_of(runs[0])
    assert "in task 1, the phase 'train' runs eagerly, since its step" in warning
    assert reason in warning
    assert not changed(weights(runs[0].net), weights(runs[1].net))
    assert tables(runs[0].events) == tables(runs[1].events)


def test_a_step_that_reads_a_filling_reservoir_runs_eagerly(own_registry):
    @stabgap.register("reading")
    class Reading(stabgap.registry.find("method", "er").component):
        def loss(self, batch, out):
            return {"ce": super().loss(batch, out)["ce"] / (1 + self.task.memory.offered // 80)}

    run, _ = both_ways("reading", SMALL, tasks=1)
    assert "reads task.memory" in warnings_of(run)[0]


def test_a_step_that_changes_in_a_later_epoch_is_checked_again(own_registry):
    register_weighted(lambda self, batch, out: 1 if self.task.epoch == 1 else reseeding(self, 0, 0))
    run, replayed = both_ways("weighted", SMALL, tasks=1)
    assert replayed[1] and "gave another result" in warnings_of(run)[0]


def test_batches_that_keep_changing_their_shape_run_eagerly(own_registry):
    @stabgap.register("ragged")
    class Ragged(stabgap.Method):
        def phases(self, task):
            draws = [stabgap.Draw(task.data[n : n + 4 + n % 3]) for n in range(20)]
            yield replace(task.phase(self.trainable(task)), plan=lambda rng: draws)

    run, replayed = both_ways("ragged", SMALL, tasks=1)
    assert replayed == {1: 0}
    assert "no 8 batches of one shape in a row" in messages(run.events)[0]


def test_a_failed_capture_leaves_the_run_eager(monkeypatch):
    def fail(recording):
        raise RuntimeError("operation not permitted when stream is capturing\nand more")

    monkeypatch.setattr(graph, "_captured", fail)
    run, replayed = both_ways("finetune", SMALL, tasks=1)
    assert replayed == {1: 0}
    assert "captured (operation not permitted when stream is capturing)." in warnings_of(run)[0]


def set_in_the_plan(change):
    """A method whose `plan` calls `change` before the third epoch."""

    @stabgap.register("planned")
    class Planned(stabgap.Method):
        weight = 1.0

        def phases(self, task):
            self.register_buffer("scale", torch.ones(()))
            (phase,) = super().phases(task)

            def plan(rng):
                if task.epoch == 3:
                    change(self)
                return phase.plan(rng)

            yield replace(phase, plan=plan)

        def loss(self, batch, out):
            return {"ce": self.weight * self.scale * super().loss(batch, out)["ce"]}


CONSTANT_RATE = SMALL | {"training.schedule": "constant", "training.epochs": 4}
CHANGES = {
    "nothing": (lambda self: random.random(), 1),
    "a buffer's value": (lambda self: self.scale.fill_(0.5), 1),
    "a number": (lambda self: setattr(self, "weight", 0.5), 2),
    "which tensor is named": (lambda self: setattr(self, "scale", torch.tensor(0.5)), 2),
    "a hook": (lambda self: self.net.extractor.register_forward_pre_hook(lambda _, x: x[0] / 2), 2),
    "the rate": (lambda self: self.task.optimizer.param_groups[0].update(lr=0.1), 3),
}


@pytest.fixture
def captures(monkeypatch):
    made, captured = [], graph._captured
    monkeypatch.setattr(graph, "_captured", lambda r: made.append(r.device) or captured(r))
    return made


@pytest.mark.parametrize("case", CHANGES)
def test_a_graph_serves_later_epochs_until_python_state_changes(case, own_registry, captures):
    change, graphs = CHANGES[case]
    set_in_the_plan(change)
    run, _ = both_ways("planned", CONSTANT_RATE, tasks=1)
    assert len(captures) == graphs and not warnings_of(run)


def test_a_step_that_reads_the_epoch_is_recorded_in_each(own_registry, captures):
    register_weighted(lambda self, batch, out: 1 / self.task.epoch)
    both_ways("weighted", CONSTANT_RATE, tasks=1)
    assert len(captures) == 4


def test_a_fused_optimiser_reads_a_gradient_of_another_layout_rightly(own_registry):
    @stabgap.register("relaid")
    class Relaid(stabgap.Method):
        def after_backward(self, batch, out):
            for weight in self.net.parameters():
                weight.grad = weight.grad.contiguous()

    settings = COMPILED | {"training.optimizer": "adam", "training.lr": 0.001, "training.epochs": 1}
    relaid, plain = (Run(name, settings).through(1) for name in ("relaid", "finetune"))
    assert not changed(weights(relaid.net), weights(plain.net))


def test_a_graph_is_freed_before_the_next_is_made_and_when_its_run_is_stopped(monkeypatch):
    alive, captured = weakref.WeakSet(), graph._captured
    monkeypatch.setattr(graph, "_captured", lambda r: alive.add(r) or captured(r))
    run = Run(settings=SMALL | {"evaluation.first_steps": 0})
    run.wants_pause = lambda: True
    gc.disable()  # a GPU's memory cannot wait for the collector
    try:
        training = run.train(1)
        counts = [len(alive) for _ in itertools.islice(training, 22)]
        assert [count for count, _ in itertools.groupby(counts)] == [0, 1, 0, 1]
        training.close()
        assert not alive
    finally:
        gc.enable()


def test_a_recording_holds_no_tensor_past_its_last_use():
    x, recording, sizes = torch.ones(3), Recording(CPU), []
    recording.record(lambda: ((x + 1) * 2 - 3).sum())
    alive = weakref.WeakValueDictionary()

    def watched(function):
        def call(*args):
            sizes.append(len(alive))
            alive[len(sizes)] = result = function(*args)
            return result

        return call

    recording.operations = [replace(o, function=watched(o.function)) for o in recording.operations]
    assert recording.run() == 3 and sizes == [0, 1, 1, 1]


@pytest.mark.slow
def test_check_method_says_whether_a_method_can_be_replayed(own_registry):
    settings = {"model.backbone": "mlp", "model.hidden": 32, "training.lr": 0.05}
    settings |= {"training.compile": True, "scenario.stop_after_task": 2}
    check_method("finetune", settings)
    register_weighted(WEIGHTS["reads task.step"])
    with pytest.raises(AssertionError, match=r"runs eagerly, since its step reads task\.step"):
        check_method("weighted", settings | {"training.lr": 0.02})
