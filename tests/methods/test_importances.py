"""SI and MAS: their importances, and the pull that they share."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from stabgap.errors import DivergedError
from stabgap.methods.gradients import gradient_of
from stabgap.methods.importance_penalty import ImportancePenalty
from support.tiny_runs import Run, changed, history, weights

PLAIN_SGD = {"training.momentum": 0, "training.weight_decay": 0, "training.schedule": "constant"}


def followed(settings):
    """An SI run, with each step's starting weights and the gradient there of CE alone."""
    run, steps = Run("si", settings | {"memory.per_class": 20}), []
    usual = run.method.loss

    def loss(batch, out):
        backbone = list(run.net.extractor.parameters())
        slope = gradient_of(run.net, F.cross_entropy(run.net(batch.x).logits, batch.y), backbone)
        steps.append((run.method.position().detach(), slope))
        return usual(batch, out)

    run.method.loss = loss
    return run, steps


def test_under_plain_sgd_sis_path_is_the_rate_times_the_squared_gradients():
    run, steps = followed(PLAIN_SGD)
    method = run.through(1).method
    path = 0.05 * sum(slope**2 for _, slope in steps)
    expected = path / ((method.position() - steps[0][0]) ** 2 + 0.1)
    torch.testing.assert_close(method.importance, expected, atol=1e-6, rtol=1e-3)
    assert expected.max() > 0.01
    assert method.anchor.equal(method.position()) and not method.path.any()


def test_si_credits_the_real_step_with_the_gradient_of_cross_entropy_alone():
    run, steps = followed({"method.strength": 100})
    earlier = run.through(1).method.importance.clone()
    steps.clear()
    method = run.through(2).method
    ends = [start for start, _ in steps[1:]] + [method.position()]
    path = sum(slope * (start - end) for (start, slope), end in zip(steps, ends, strict=True))
    total = earlier + path / ((ends[-1] - steps[0][0]) ** 2 + 0.1)
    torch.testing.assert_close(method.importance, total, atol=1e-6, rtol=1e-3)
    method.path -= 1000
    method.end_task(run.task)
    assert not method.importance.any()


def test_mas_averages_each_images_absolute_gradient_then_each_task_with_the_past():
    run, expected = Run("mas", {"data.train_per_class": 4}), None
    for number in (1, 2):
        x = torch.cat(list(run.through(number).task.images.in_order(run.task.data)))
        backbone = list(run.net.eval().extractor.parameters())
        each = [
            gradient_of(run.net, run.net(one).logits.norm() ** 2, backbone) for one in x.split(1)
        ]
        mean = torch.stack(each).abs().mean(0)
        expected = mean if expected is None else (expected + mean) / 2
        torch.testing.assert_close(run.method.importance, expected, atol=1e-5, rtol=1e-3)
        assert run.method.importance.min() >= 0 and run.method.importance.max() > 0.01


def test_mas_ignores_labels_and_reads_only_its_sample():
    run, passes = Run("mas", {"method.images": 5}).through(1), []
    before = weights(run.method)
    run.task.images.labels = np.roll(run.task.images.labels, 7)
    run.net.register_forward_hook(lambda _, inputs, __: passes.append(len(inputs[0])))
    run.method.end_task(run.task)
    assert not changed(before, weights(run.method)) and passes == [1] * 5


@pytest.mark.parametrize("method", ["si", "mas"])
def test_the_penalty_is_zero_at_the_anchor_and_a_weighted_square_beside_it(method):
    run = Run(method, {"method.strength": 1e-3, "data.train_per_class": 4}).begin(2)
    assert run.method.loss(*run.forward())["anchor"] == 0
    run.method.anchor += 3
    expected = 1e-3 * 9 * run.method.importance.sum()
    torch.testing.assert_close(run.method.loss(*run.forward())["anchor"], expected)


def test_the_cap_keeps_a_stiff_pull_from_diverging(monkeypatch):
    settings = {"method.strength": 1e6, "method.images": 5, "training.epochs": 4}
    settings |= {"evaluation.classifiers": ["head"], "evaluation.every_epochs": 4}
    run = Run("mas", settings)
    anchor = run.through(1).method.anchor.clone()
    assert (run.through(2).method.position() - anchor).abs().max() < 0.1
    monkeypatch.setattr(ImportancePenalty, "stiffness", lambda self: 1e6 * self.importance)
    with pytest.raises(DivergedError):
        Run("mas", settings).through(2)


@pytest.mark.parametrize(
    ("method", "kept"),
    [("si", {"anchor", "importance", "path"}), ("mas", {"anchor", "importance"})],
)
def test_consolidating_changes_no_weight_or_batchnorm_statistic(method, kept):
    _, states = history(method)
    assert changed(states[1, "train"], states[1, "end"]) == kept


@pytest.mark.parametrize("method", ["si", "mas"])
def test_strength_zero_is_finetuning(method):
    plain = history("finetune")[1][2, "end"]
    unheld = Run(method, {"method.strength": 0, "memory.per_class": 20})
    assert not changed(plain, weights(unheld.through(2).method))
    assert changed(plain, history(method)[1][2, "end"])


def test_the_cap_is_where_one_step_of_the_backbone_would_reach_the_anchor():
    method = Run("si", {"training.lr": 0.1, "training.backbone_lr_factor": 0.25}).begin(1).method
    method.importance += 1e9
    assert 0.1 * 0.25 * 2 * method.stiffness().max() == pytest.approx(1)
