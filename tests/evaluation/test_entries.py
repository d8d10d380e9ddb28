"""What an entry's `fit_on`, `layer` and `weights` mean in our loop, and that all of it resumes."""

from copy import deepcopy

import numpy as np
import pytest
import torch

import stabgap
from stabgap.evaluation.classifiers.base import Classifier
from stabgap.evaluation.monitor import Monitor
from stabgap.training.checkpoint import TensorFiles, pack
from support.tiny_runs import Run, artifacts, attempt, changed, messages, rows, tiny, weights

EMA = [{"name": name, "weights": "ema", "label": f"{name}_ema"} for name in ("head", "nmc")]
STATEFUL = [
    *("head", "nmc", "sdc", *EMA),
    {"name": "ldc", "layer": 3, "weights": "ema"},
    {"name": "slda", "fit_on": "stored"},
]
RICH = {
    "evaluation.classifiers": STATEFUL,
    "evaluation.metrics": ["loss"],
    "evaluation.first_steps": 1,
    "evaluation.step_train_per_class": 5,
    "evaluation.ema_decay": 0.5,
    "training.checkpoint_seconds": 0,
}


def measured(found):
    return [event.data for event in found if event.kind == "evaluation"]


def curve(run, label):
    return [row | {"classifier": None} for row in rows(run.events, "metrics", classifier=label)]


def averaged(run):
    return weights(run.ema.net)


def test_no_entry_changes_the_training_or_another_entrys_rows(own_registry):
    @stabgap.register("vandal")
    class Vandal(Classifier):
        def fit(self, features, labels, classes):
            self.classes = classes
            features.zero_(), labels.zero_(), np.random.rand()

        def scores(self, features):
            features.zero_()
            return torch.rand(len(features), self.classes)

    numpy = np.random.get_state()[2]
    usual = Run("icarl").through(2)
    rich = Run("icarl", RICH | {"evaluation.classifiers": ["vandal", *STATEFUL]}).through(2)
    assert not changed(weights(usual.method), weights(rich.method))
    assert np.random.get_state()[2] == numpy
    of_nmc = {"classifier": "nmc", "cadence": "epoch"}
    assert rows(rich.events, "metrics", **of_nmc) == rows(usual.events, "metrics", **of_nmc)


@pytest.mark.parametrize("method", ["gdumb", "der"])
def test_a_monitor_given_the_loops_features_makes_the_loops_rows(method):
    """These two reset or widen the network before the evaluator hears of the task."""
    entries = ["head", "nmc", "nmc_oracle", "sdc", {"name": "ldc", "layer": 2}]
    entries += [
        {"name": "ridge", "fit_on": "seen", "layer": 1},
        {"name": "knn", "fit_on": "stored"},
    ]
    run = Run(method, {"evaluation.classifiers": entries, "evaluation.every_epochs": 100})
    monitor, train, test = Monitor(None, classifiers=entries), run.data.train, run.data.test

    @torch.no_grad()
    def pair(net, images, indices):
        final, maps = deepcopy(net).eval().embed(torch.cat(list(images.in_order(indices))))
        stages = {layer: maps[layer - 1].relu().mean((2, 3)) for layer in (1, 2)}
        return stages | {None: final}, images.labels[indices]

    for number in (1, 2, 3):
        ended, held = deepcopy(run.net), run.memory.indices
        task = run.through(number).task
        trained = rows(run.events, "metrics", task=number)
        available = np.union1d(task.data, held)
        tested = pair(run.net, test, test.of_classes(task.seen))
        monitor.begin_task(task.new)
        monitored = monitor.observe(
            **{key: trained[0][key] for key in ("step", "epoch", "task_end")},
            test=tested,
            logits=run.net.head(tested[0][None]),
            available=pair(run.net, train, available),
            seen=pair(run.net, train, train.of_classes(task.seen)),
            before=pair(ended, train, available)[0],
        )
        assert monitored == [row | {"phase": "train"} for row in trained]


def test_the_last_layer_is_the_final_features_and_an_earlier_one_is_not():
    entries = ["nmc", *({"name": "nmc", "layer": n, "label": f"at_{n}"} for n in (1, 4))]
    run = Run(settings={"evaluation.classifiers": entries}).through(2)
    assert curve(run, "nmc") == curve(run, "at_4") != curve(run, "at_1")


@pytest.mark.parametrize(
    "method",
    ["finetune", *(pytest.param(name, marks=pytest.mark.slow) for name in ("der", "aanet"))],
)
def test_an_average_without_decay_gives_the_live_rows(method):
    settings = {"evaluation.classifiers": ["head", "nmc", *EMA], "evaluation.ema_decay": 0}
    run = Run(method, settings).through(3)
    for name in ("head", "nmc"):
        assert curve(run, f"{name}_ema") == curve(run, name)


def test_the_average_follows_its_formula_as_the_head_grows():
    run = Run(settings={"evaluation.classifiers": EMA, "evaluation.ema_decay": 0.95})
    expected, begin = {}, run.ema.begin_task

    def begin_task(number):
        begin(number)
        expected.update(weights(run.net) | expected)

    def watch(*_):
        decay = 0.9 if run.task.first else 0.95
        for name, live in weights(run.net).items():
            mixed = decay * expected[name] + (1 - decay) * live
            expected[name] = mixed if live.is_floating_point() else live

    run.ema.begin_task, run.watch = begin_task, watch
    torch.testing.assert_close(averaged(run.through(2)), expected)
    assert "extractor.stages.0.bn1.running_mean" in changed(expected, weights(run.net))


def test_the_average_follows_tensors_that_are_moved_or_widened():
    run = Run("der", {"evaluation.classifiers": EMA}).through(1)
    before, after = averaged(run), averaged(run.begin(2))
    kernel, old_rows = "0.conv1.weight", before["head.weights.0"]
    assert after[f"extractor.branches.0.{kernel}"].equal(before[f"extractor.stages.{kernel}"])
    assert after["head.weights.0"].equal(torch.cat([old_rows, 0 * old_rows], 1))
    live = weights(run.net)
    assert after[f"extractor.branches.1.{kernel}"].equal(live[f"extractor.branches.1.{kernel}"])


@pytest.mark.parametrize("method", ["exploit", pytest.param("der", marks=pytest.mark.slow)])
def test_every_checkpoint_resumes_to_the_same_rows_and_scalars(method, tmp_path):
    spec = tiny(method, RICH | ({"method.later_epochs": 2} if method == "exploit" else {}))
    unbroken = attempt(spec, artifacts=str(tmp_path))
    assert {row["classifier"] for row in rows(unbroken, "scalars", name="loss")} > {"sdc", "ldc"}
    for checkpoint in artifacts(unbroken, "checkpoint")[:-1]:
        rest = unbroken[[event.data for event in unbroken].index(checkpoint) :]
        resumed = attempt(spec, artifacts=str(tmp_path), checkpoints=[checkpoint["path"]])
        assert measured(resumed) == measured(rest)
        assert artifacts(resumed, "weights") == artifacts(rest[1:], "weights")


def test_a_copied_first_task_brings_what_the_classifiers_kept(tmp_path):
    spec = tiny("finetune", RICH | {"scenario.stop_after_task": 2})
    first, second = (attempt(spec, artifacts=str(tmp_path), shared="shared") for _ in range(2))
    assert any("copied" in message for message in messages(second))
    assert measured(second) == measured(first)


def test_a_checkpoint_of_the_first_release_keeps_its_means_and_says_null_for_the_rest(
    tmp_path, monkeypatch
):
    spec = tiny("finetune", {"memory.total": 0, "training.checkpoint_seconds": 0})
    unbroken, files = attempt(spec, artifacts=str(tmp_path)), TensorFiles(str(tmp_path))
    first_end = next(file for file in artifacts(unbroken, "checkpoint") if file["task_end"])
    tensors, header = files.read(first_end["path"])
    released = ("from_task", "baseline", "best", "lowest", "lowest_in_task")
    header["series"] = {k: {key: v[key] for key in released} for k, v in header["series"].items()}
    tensors["means"] = tensors["evaluator/exported/means"]
    tensors = {name: t for name, t in tensors.items() if not name.startswith("evaluator/")}
    with monkeypatch.context() as patch:
        patch.setattr("stabgap.training.checkpoint.FORMAT", 1)
        path = files.write("old", pack(tensors, header))
    resumed = rows(attempt(spec, artifacts=str(tmp_path), checkpoints=[path]), "metrics")
    lost = dict.fromkeys(["aaa", "wf10", "wf100", "wp10", "wp100"])
    assert resumed == [row | lost for row in rows(unbroken, "metrics") if row["task"] > 1]
