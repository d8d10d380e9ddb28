"""`training.softmax`: each method honours it or refuses it."""

from dataclasses import replace

import pytest
import torch

from stabgap import SpecError
from stabgap.resolve.runs import resolve_one
from support.minute import COMPUTED_HEAD
from support.tiny_runs import METHODS, Run, events, rows, tiny

NEW = {"training.softmax": "new"}
OWN_LOSS = ("afc", "ease", "exploit", "podnet", "sgm", "ssil", "fetril", "pass", *COMPUTED_HEAD)


def softmax(method, settings):
    return resolve_one(tiny(method, settings)).training.softmax


@pytest.mark.parametrize("method", ["lwf", "ewc", "si", "mas"])
def test_without_memory_it_defaults_to_new_and_the_spec_wins(method):
    for none in ({}, {"memory.total": None}, {"memory.per_class": 0}, {"memory.total": "0"}):
        assert softmax(method, none) == "new"
        assert softmax(method, none | {"training.softmax": "seen"}) == "seen"
        assert softmax("finetune", none) == "seen"
    for some in ({"memory.total": 50}, {"memory.per_class": 20}, {"memory.per_class": "all"}):
        assert softmax(method, some) == "seen"
    with pytest.raises(SpecError, match=r"memory\.total: 'many' is not allowed"):
        softmax(method, {"memory.total": "many"})


@pytest.mark.parametrize("method", OWN_LOSS)
def test_a_method_that_cannot_honour_it_refuses_it(method):
    with pytest.raises(SpecError, match=rf"training\.softmax: new would change nothing.* {method}"):
        softmax(method, NEW)


@pytest.mark.parametrize("method", [name for name in METHODS if name not in OWN_LOSS])
def test_under_new_a_new_image_leaves_the_old_logits_alone(method):
    run = Run(method, NEW | {"training.epochs": 1}).begin(2)
    batch, whole = run.forward()
    batch.y.clamp_(min=run.task.new.start)
    run.method.before_step(batch)
    out = replace(run.net(batch.x), teacher=whole.teacher)
    terms = run.method.loss(batch, out)
    (slope,) = torch.autograd.grad(terms["ce"] + terms.get("replay", 0), out.logits)
    old, new = slope.tensor_split([run.task.new.start], dim=1)
    assert new.any() and not old.any()


@pytest.mark.parametrize("method", ["aanet", "bic", "der"])
def test_a_phase_that_balances_old_against_new_covers_all_classes(method):
    run = Run(method, NEW | {"training.epochs": 1}).begin(2)
    batch, out = run.forward()
    batch.y.clamp_(min=run.task.new.start)
    loss = list(run.method.phases(run.task))[-1].loss(batch, out)["ce"]
    assert torch.autograd.grad(loss, out.logits)[0][:, : run.task.new.start].all()


@pytest.mark.parametrize("method", ["lwf", "ewc"])
def test_without_memory_the_default_does_not_hand_every_old_image_to_the_new_task(method):
    def last(settings):
        plain = {"memory.total": 0, "scenario.sizes": [5, 5], "data.train_per_class": 100}
        found = events(
            method, plain | {"training.epochs": 5, "evaluation.every_epochs": 5} | settings
        )
        return rows(found, "metrics", classifier="head")[-1]

    usual, over_all = last({}), last({"training.softmax": "seen"})
    assert usual["ltb"] < 0.95 < over_all["ltb"]
    assert usual["acc"] > over_all["acc"]
