"""SGM's four parts, each of which can be turned off."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch.func import functional_call

from stabgap.nets.adapters.lora import LowRank
from support.tiny_runs import Run, changed, history, weights


def test_with_every_part_off_it_is_finetuning():
    off = dict.fromkeys(("method.imprint", "method.soft_targets", "method.freeze_old_rows"), False)
    run = Run("sgm", off | {"method.rank": None}).through(3)
    assert not changed(history("finetune")[1][3, "end"], weights(run.method))


def test_new_rows_are_mean_unit_features_and_new_adapters_change_no_feature():
    batch, before = (run := Run("sgm").through(2)).forward()
    run.begin(3)
    for row, h in zip(run.net.head.weights[2], run.task.class_features(), strict=True):
        torch.testing.assert_close(row, (h / h.norm(dim=1, keepdim=True)).mean(0))
    for adapter in run.method.adapters:
        adapter.after_update()
    assert run.net(batch.x).features.equal(before.features)


def test_soft_targets_by_hand():
    method = Run("sgm", {"scenario.sizes": [2, 2], "scenario.classes": 4}).begin(2).method
    method.sums[0] = 2 * torch.tensor([0.5, 0.3, 0.15, 0.05])
    logits = torch.tensor([0.1, 0.2, 0.3, 0.4]).log().expand(4, -1)
    expected = torch.tensor(
        [
            [1, 0.3, 0.15, 0.25],  # an old class: its mean softmax
            [0.25, 1, 0.25, 0.25],  # an old class not yet got right: uniform
            [0.1, 0.2, 1, 0.25],  # a new class, mistaken: its own softmax
            [0.1, 0.2, 0.3, 1],
        ]
    )
    found = method.targets(logits, torch.arange(4))
    torch.testing.assert_close(found, expected / expected.sum(1, keepdim=True))


def test_targets_sum_to_one_peak_at_the_label_and_recall_this_tasks_right_answers():
    cosine = {"model.head": "cosine", "model.head_scale": 5}
    run, outputs, sums = Run("sgm", cosine).through(2), [], torch.zeros(10, 10)

    def watch(run, phase, optimiser, batch):
        for logits, label in zip(outputs[-1], batch.y, strict=True):
            sums[label] += logits.softmax(0) * (logits.argmax() == label)
        targets = run.method.targets(outputs[-1], batch.y)
        torch.testing.assert_close(targets.sum(1), torch.ones(len(targets)))
        assert targets.argmax(1).equal(batch.y)

    run.watch = watch
    run.net.register_forward_hook(lambda _, __, out: outputs.append(out.logits.detach()))
    torch.testing.assert_close(run.through(3).method.sums, sums)
    assert sums[:7].any()


def test_only_the_new_rows_and_the_last_stages_kernels_move():
    _, states = history("sgm")
    moved = {name for name in changed(states[2, "end"], states[3, "end"]) if name[:4] == "net."}
    assert moved == {f"net.extractor.stages.{n}.conv{n + 1}.weight" for n in (2, 3)}
    start = weights(Run("sgm").begin(2).net.head)
    assert changed(start, weights(history("sgm")[0].net.head)) == {"weights.1", "biases.1"}


def test_by_default_the_backbone_moves_and_a_stated_optimiser_is_respected():
    def move(states):
        before, after = (states[task]["extractor.stages.3.conv4.weight"] for task in (0, 1))
        return (after - before).norm() / before.norm()

    def states(settings):
        run = Run("sgm", settings)
        return [weights(run.through(task).net) for task in (1, 2)]

    assert move(states({})) > 100 * move(states({"method.adamw": False}))
    run = Run("sgm", {"training.optimizer": "nesterov"}).through(2)
    assert run.task.optimizer.defaults["nesterov"]


def test_a_tasks_change_has_the_rank_and_needs_no_merging():
    adamw = {"training.optimizer": "adamw", "training.lr": 0.01}
    run = Run("sgm", adamw | {"method.rank": 2, "method.stages": 1})
    kernel = run.net.extractor.stages[3].conv4.weight
    run.through(1)
    before = kernel.detach().clone()
    (adapter,) = run.through(2).method.adapters
    assert torch.linalg.matrix_rank((kernel - before).flatten(1), rtol=1e-3) == 2
    assert kernel.equal(before + adapter.change())


@pytest.mark.parametrize("layer", [torch.nn.Linear(5, 4), torch.nn.Conv2d(5, 4, 3)], ids=str)
def test_the_factors_get_the_gradients_of_an_ordinary_lora_layer(layer):
    layer = deepcopy(layer).to(memory_format=torch.channels_last).requires_grad_(False)
    x = torch.randn(2, *layer.weight.shape[1:])
    adapter = LowRank(layer.weight, 3)
    adapter.start()
    torch.nn.init.normal_(adapter.up)
    adapted = layer.weight + (adapter.up @ adapter.down / 3).view(layer.weight.shape)
    loss = F.softplus(functional_call(layer, {"weight": adapted}, (x,))).sum()
    expected = torch.autograd.grad(loss, [adapter.up, adapter.down])
    adapter.after_update()
    adapter.before_forward()
    F.softplus(layer(x)).sum().backward()
    adapter.after_backward()
    torch.testing.assert_close((adapter.up.grad, adapter.down.grad), expected)
    assert layer.weight.grad is None
