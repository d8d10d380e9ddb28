"""The worked example, and that `check_method` finds the faults that it says it finds."""

import re
import runpy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import stabgap
from stabgap.testing import check_method
from stabgap.training.checkpoint import TensorFiles, rebuild
from support.tiny_runs import CPU, ROOT, Run, artifacts, changed, events, rows, weights

EXAMPLE = ROOT / "examples" / "simplecil.py"
NARROW = {"model.width": 8}
pytestmark = pytest.mark.usefixtures("own_registry")


@pytest.fixture
def simplecil(own_registry):
    return runpy.run_path(str(EXAMPLE))["SimpleCIL"]


def test_simplecil_is_short_and_passes_the_checks(simplecil):
    assert len(EXAMPLE.read_text().splitlines()) < 50
    check_method(simplecil)


def test_simplecils_rows_are_class_means_whatever_the_order_of_tasks(simplecil):
    def rows_by_class(order):
        settings = {"scenario.class_order": order, "method.train_first_task": False}
        run = Run("simplecil", settings)
        before = weights(run.net.extractor)
        assert not changed(before, weights(run.through(3).net.extractor))
        last = run.task.features(run.task.images.of_classes(range(9, 10)))
        torch.testing.assert_close(run.net.head.weights[2][-1], last.mean(0))
        return dict(zip(order, torch.cat(list(run.net.head.weights)), strict=True))

    forwards, backwards = list(range(10)), list(range(9, -1, -1))
    torch.testing.assert_close(rows_by_class(forwards), rows_by_class(backwards))


@pytest.fixture
def documented(tmp_path):
    page = (ROOT / "docs" / "plugins.md").read_text()
    (file := tmp_path / "page.py").write_text(
        "\n".join(re.findall(r"```python\n(.*?)```", page, re.S))
    )
    runpy.run_path(str(file))


def test_the_pages_frozen_backbone_moves_only_its_head(documented):
    run = Run("frozen_backbone").through(1)
    before = weights(run.net)
    assert changed(before, weights(run.through(2).net)) == {"head.weights.0", "head.biases.0"}


def test_the_pages_optimiser_and_two_views_train(documented):
    settings = {"training.optimizer": {"name": "rmsprop", "alpha": 0.9}, "training.lr": 0.001}
    run = Run("two_views", settings | {"data.augment": "crop_flip", "data.pad": 1}).through(1)
    assert run.task.optimizer.defaults["alpha"] == 0.9
    assert all(row["value"] > 0 for row in rows(run.events, "losses", term="agree"))


def test_the_pages_draws_have_named_parts(documented):
    parts = []
    run = Run("fixed_replay", watch=lambda run, phase, optimizer, batch: parts.append(batch.parts))
    assert {row["term"] for row in rows(run.through(2).events, "losses", task=2)} == {
        "stream",
        "replay",
    }
    assert parts[0] == {} and parts[-1] == {"stream": 8, "replay": 16}


def test_the_pages_phases_alternate_and_keep_their_optimisers(documented):
    steps = []

    def watch(run, phase, optimizer, batch):
        steps.append((run.place.epoch, phase.name, optimizer))

    Run("alternating", {"training.epochs": 4}, watch).through(1)
    assert list({epoch: name for epoch, name, _ in steps}.values()) == ["train", "head"] * 4
    assert len({optimizer for *_, optimizer in steps}) == 2


class NeverLearns(stabgap.Method):
    def loss(self, batch, out):
        return {"ce": out.logits.sum() * 0}


class StopsLearning(stabgap.Method):
    def phases(self, task):
        return super().phases(task) if task.first else []


class ReadsAValue(stabgap.Method):
    def after_step(self, batch, out):
        out.logits.max().item()


class IndexesByMask(stabgap.Method):
    def loss(self, batch, out):
        return super().loss(batch, out) | {"old": out.logits[batch.y < 4].sum() * 0}


class MakesACpuTensor(stabgap.Method):
    def loss(self, batch, out):
        ones = torch.ones(1, out.logits.shape[1])
        return super().loss(batch, out) | {"sum": nn.functional.linear(out.logits, ones).sum() * 0}


class PeeksAtOldImages(stabgap.Method):
    def end_task(self, task):
        task.features(task.images.of_classes(task.seen))


class CountsEvaluations(stabgap.Method):
    def __init__(self, config, net):
        super().__init__(config, net)
        self.calls = nn.Buffer(torch.zeros(()))
        net.head.register_forward_pre_hook(lambda *_: [self.calls.add_(1), None][1])


class KeepsStateInAnAttribute(stabgap.Method):
    steps = 0

    def loss(self, batch, out):
        self.steps += 1
        return {"ce": super().loss(batch, out)["ce"] * (1 + 1 / self.steps)}


class SetsAnAttributeLater(stabgap.Method):
    def end_task(self, task):
        self.centre = task.features(task.data).mean(0)

    def loss(self, batch, out):
        pull = 0 if self.task.first else (out.features @ self.centre).mean()
        return {"ce": super().loss(batch, out)["ce"] + 1e-3 * pull}


class PlansByItsWeights(stabgap.Method):
    def phases(self, task):
        (phase,) = super().phases(task)

        def plan(rng):
            seed = int(self.net.head.weights[0].detach().abs().sum() * 1e6)
            return phase.plan(np.random.default_rng(seed))

        yield replace(phase, plan=plan)


class GrowsWithData(stabgap.Method):
    def begin_task(self, task):
        self.seen = nn.Buffer(task.class_directions())


class RebuildsOtherwise(stabgap.Method):
    def end_task(self, task):
        if task.number == 3:
            self.net.head.extra = nn.Buffer(torch.ones(1))


FAULTS = {
    NeverLearns: "does not learn",
    StopsLearning: "does not learn",
    ReadsAValue: "would wait for a GPU",
    IndexesByMask: "would wait for a GPU",
    MakesACpuTensor: "was given a tensor on the CPU",
    PeeksAtOldImages: "task 2 reads 80 training images",
    CountsEvaluations: "calls differs between two runs",
    KeepsStateInAnAttribute: "of task 1 changes .*; training sets self.steps, which no checkpoint",
    SetsAnAttributeLater: r"task 2 fails .*sets self.centre, which .*self.centre = torch.nn.Buffer",
    PlansByItsWeights: "a resume from phase 'train' of task 1 changes [^;]*; keep whatever",
    GrowsWithData: "a resume from phase 'train' of task 1 fails",
    RebuildsOtherwise: "head.extra differs in the rebuilt network",
}


@pytest.mark.parametrize("method", FAULTS, ids=lambda method: method.__name__)
def test_check_method_names_the_fault(method):
    with pytest.raises(AssertionError, match=FAULTS[method]):
        check_method(stabgap.register("faulty")(method), NARROW)


def test_check_method_explains_an_unregistered_class_and_a_bad_option():
    with pytest.raises(stabgap.StabgapError, match=r"stabgap\.register"):
        check_method(NeverLearns)
    with pytest.raises(stabgap.SpecError, match="did you mean strength"):
        check_method("lwf", {"method.strenght": 1})


def test_a_phase_without_images_is_explained():
    @stabgap.register("replays")
    class Replays(stabgap.Method):
        def phases(self, task):
            yield task.phase(self.trainable(task), task.replay)

    with pytest.raises(stabgap.StabgapError, match="'train' of replays has no images in task 1"):
        events("replays")


@pytest.mark.parametrize("method", ["finetune", "podnet", "afc", "aanet", "pder"])
def test_a_backbone_with_unnamed_layers_and_a_vector_stage_trains_and_is_stored(method, tmp_path):
    @stabgap.register("plain")
    class Plain(stabgap.Backbone):
        stages = 3

        def build(self, channels, size):
            first, second = (nn.Sequential(nn.Conv2d(n, 4, 3), nn.ReLU()) for n in (channels, 4))
            return [first, second, nn.Sequential(nn.Flatten(), nn.Linear(64, 16))]

    settings = {"model.backbone": "plain", "model.width": None, "analysis": ["cka"]}
    settings |= {"method.branch_point": 2} if method == "pder" else {}
    found = events(method, settings, artifacts=tmp_path)
    _, stored = rebuild(
        *TensorFiles(str(tmp_path)).read(artifacts(found, "weights")[-1]["path"]), CPU
    )
    assert not changed(weights(stored), weights(Run(method, settings).through(3).net))
    assert [row["layer"] for row in rows(found, "cka", task=1)] == [
        "stage1.0",
        "stage2.0",
        "stage3.1",
    ]
