"""Schedules, optimisers, and the two modifiers that combine with any method."""

import pytest
import torch

from stabgap.schedules import lr_factor
from stabgap.spec.schema import Training
from stabgap.testing import check_method
from support.minute import COMPUTED_HEAD
from support.tiny_runs import METHODS, Run, changed, history, rows, weights


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({"schedule": "constant"}, [1, 1, 1, 1]),
        ({"schedule": "linear"}, [1, 0.7525, 0.505, 0.2575]),
        ({"schedule": "cosine"}, [1, 0.853553, 0.5, 0.146447]),
        ({"schedule": "quarter_cosine"}, [1, 0.868632, 0.509041, 0.015707]),
        ({"schedule": "quarter_cosine"}, [1]),
        ({"schedule": "polynomial", "power": 2}, [1, 0.5625, 0.25, 0.0625]),
        ({"schedule": "step"}, [1, 1, 0.1, 0.01]),
        ({"schedule": "step", "milestones": [1, 3], "gamma": 0.5}, [1, 0.5, 0.5, 0.25]),
        ({"schedule": "step", "milestones": [1], "warmup_epochs": 2}, [1 / 3, 2 / 3, 1, 0.1]),
        ({"schedule": "cosine", "warmup_epochs": 2}, [1 / 3, 2 / 3, 1, 0.5]),
        ({"schedule": "cosine", "warmup_epochs": 9}, [0.5, 1]),
        ({"schedule": "restarts"}, [0.1, 1, 1, 0.505, 1, 0.855018, 0.505, 0.154982]),
        ({"schedule": "restarts"}, [0.1, 1, 1, 0.855018, 0.505, 0.154982]),
        ({"schedule": "restarts", "finish_restarts": False}, [0.1, 1, 1, 0.505, 1, 0.855018]),
    ],
    ids=str,
)
def test_schedules(settings, factors):
    training = Training(epochs=len(factors), **settings)
    found = [lr_factor(training, epoch) for epoch in range(len(factors))]
    assert found == pytest.approx(factors, abs=1e-6)


@pytest.mark.parametrize(
    ("settings", "make"),
    [
        ({}, lambda p: torch.optim.SGD(p, 0.05, momentum=0.9, weight_decay=5e-4)),
        ({"training.optimizer": "adamw"}, lambda p: torch.optim.AdamW(p, 0.05, weight_decay=5e-4)),
        (
            {"training.optimizer": "nesterov"},
            lambda p: torch.optim.SGD(p, 0.05, momentum=0.9, weight_decay=5e-4, nesterov=True),
        ),
    ],
    ids=["sgd", "adamw", "nesterov"],
)
def test_the_loop_equals_a_textbook_loop_on_the_same_batches(settings, make):
    batches, settings = [], settings | {"training.clip_norm": 0.5}
    ours = Run("finetune", settings, lambda *step: batches.append(step[-1])).through(1)
    net = Run("finetune", settings).begin(1).net
    optimiser = make(net.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 2)
    for epoch in (batches[:3], batches[3:]):
        for batch in epoch:
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(net(batch.x).logits, batch.y).backward()
            torch.nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            optimiser.step()
        schedule.step()
    torch.testing.assert_close(weights(ours.net), weights(net), atol=1e-4, rtol=1e-4)


def test_clipping_by_value_bounds_every_update():
    run = Run(
        "finetune",
        {"training.clip_value": 1e-3, "training.momentum": 0, "training.weight_decay": 0},
    )
    before = [p.clone() for p in run.net.extractor.parameters()]
    after = run.through(1).net.extractor.parameters()
    most = max((a - b).abs().max().item() for a, b in zip(after, before, strict=True))
    assert most == pytest.approx(1e-3 * 3 * (0.05 + 0.025), rel=0.01)


def test_the_first_task_can_have_its_own_epochs():
    found = Run("finetune", {"training.first_task_epochs": 3}).through(2).events
    assert [row["epoch"] for row in rows(found, "losses")] == [1, 2, 3, 1, 2]


@pytest.mark.parametrize("method", ["finetune", "lucir", "der"])
def test_slow_learner_keeps_its_ratio_at_every_step_and_batchnorm_moving(method):
    ratios = []

    def watch(run, phase, optimiser, batch):
        if phase.name == "train":
            rates = {p: g["lr"] for g in optimiser.inner.param_groups for p in g["params"]}
            head = rates[run.net.head.weights[-1]]
            ratios.extend(rates[p] / head for p in run.net.extractor.parameters() if p in rates)

    run = Run(method, {"training.backbone_lr_factor": 0.1}, watch)
    before = weights(run.net)
    assert "extractor.stages.0.bn1.running_mean" in changed(before, weights(run.through(1).net))
    run.through(2)
    assert ratios == pytest.approx([0.1] * (6 + 10) * 12)


def test_modifiers_at_their_neutral_values_are_the_base_method():
    neutral = {"training.backbone_lr_factor": 1, "training.head_warmup_epochs": 0}
    run = Run("lwf", neutral | {"training.head_warmup_lr": 9}).through(3)
    assert not changed(history("lwf")[1][3, "end"], weights(run.method))


@pytest.mark.parametrize(
    "method", [name for name in METHODS if name not in (*COMPUTED_HEAD, "ease")]
)
def test_head_warmup_trains_the_new_rows_alone_and_is_not_counted(method):
    warmed, labels = [], set()

    def watch(run, phase, optimiser, batch):
        if phase.name == "head_warmup":
            warmed.append(weights(run.method))
            labels.update(batch.y.tolist())

    settings = {"training.head_warmup_epochs": 2}
    before = weights(Run(method, settings).begin(2).method)
    run = Run(method, settings, watch).through(2)
    assert changed(before, warmed[-1]) - {"net.head.biases.1"} == {"net.head.weights.1"}
    assert (len(warmed), labels) == (6, {4, 5, 6})

    def places(found):
        return [(r["phase"], r["epoch"], r["step"]) for r in rows(found, "metrics", task=2)]

    assert places(run.events) == places(history(method)[0].events)


def test_both_modifiers_and_adamw_pass_the_shared_checks():
    modifiers = {"training.head_warmup_epochs": 2, "training.backbone_lr_factor": 0.5}
    adamw = {"training.optimizer": "adamw", "training.lr": 0.01, "training.clip_norm": 1}
    check_method("lwf", modifiers | adamw | {"model.width": 8})
