"""The share of a run that is done, which the time left is worked out from."""

import pytest
import torch

from stabgap.nets.net import Net
from stabgap.training.progress import task_costs
from support.tiny_runs import ONLINE, Run, events

CASES = {
    "usual": {},
    "late evaluation": {"evaluation.from_task": 3},
    "sparse evaluation": {"evaluation.every_epochs": 2, "training.epochs": 3},
    "long first task": {"training.first_task_epochs": 5},
    "no oracle": {"evaluation.classifiers": ["head", "nmc"]},
    "head alone": {"evaluation.classifiers": ["head"], "keep_weights": "none"},
    "averaged weights": {
        "evaluation.classifiers": ["nmc_oracle", {"name": "nmc", "weights": "ema", "label": "ema"}]
    },
    "no memory": {"memory.total": 0, "evaluation.classifiers": ["head", "nmc_oracle"]},
    "whole memory": {"memory.total": 10_000},
    "default schedule": {"evaluation.first_steps": "auto", "evaluation.step_test_per_class": 4},
    "every other step": {"evaluation.every_steps": 2, "evaluation.step_test_per_class": 5},
    "online": ONLINE | {"evaluation.first_steps": "auto", "memory.total": 0},
}


@pytest.mark.parametrize("case", CASES)
def test_a_task_is_weighed_by_the_images_that_it_will_really_pass(case, monkeypatch):
    passes, embed = [0, 0, 0], Net.embed

    def count_step(run, phase, optimiser, batch):
        passes[run.task.number - 1] += 3 * len(batch.x)

    def count_embedded(net, x):
        if not torch.is_grad_enabled():
            passes[run.task.number - 1] += len(x)
        return embed(net, x)

    monkeypatch.setattr(Net, "embed", count_embedded)
    run = Run("finetune", {"memory.total": 28} | CASES[case], watch=count_step)
    foreseen = task_costs(run.spec, run.data, run.method, 3)
    run.through(3)
    # A task's GMACs are counted on one more image.
    assert [cost + 1 for cost in foreseen] == passes


@pytest.mark.parametrize("first_steps", ["auto", 0])
def test_explaining_counts_as_work(first_steps, monkeypatch):
    passes, embed = [0, 0, 0], Net.embed

    def count_passed(net, x):
        passes[run.task.number - 1] += len(x) * (3 if torch.is_grad_enabled() else 1)
        return embed(net, x)

    settings = {"evaluation.explain": True, "evaluation.first_steps": first_steps}
    run = Run("finetune", settings | {"training.epochs": 4})
    monkeypatch.setattr(Net, "embed", count_passed)
    foreseen = task_costs(run.spec, run.data, run.method, 3)
    run.through(3)
    # The estimate leaves out the little that is done only once in a task.
    assert foreseen == pytest.approx(passes, rel=0.15)


@pytest.mark.parametrize("method", ["finetune", "der"])
def test_the_fraction_rises_to_one_and_no_time_is_left(method):
    found = events(method, {"scenario.stop_after_task": 2, "training.head_warmup_epochs": 1})
    reports = [event.data for event in found if event.kind == "progress"]
    fractions = [report["fraction"] for report in reports]
    assert fractions == sorted(fractions)
    assert 0 < fractions[0] < 1
    assert (fractions[-1], reports[-1]["seconds_left"], reports[-1]["tasks"]) == (1, 0, 2)


@pytest.mark.parametrize(("method", "batches"), [("er", 2), ("derpp", 3)])
def test_replayed_images_count_as_work(method, batches):
    run = Run(method)
    assert run.method.images_drawn(run.spec.training, fresh=96, held=500) == batches * 96
