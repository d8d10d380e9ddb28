"""`Monitor.observe_model`: the same rows as the long form, with no mark on the user's training."""

import random
import runpy
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stabgap
from stabgap.evaluation.monitor import Monitor
from stabgap.runs import folder
from support.tiny_runs import ROOT, changed, weights

TASKS = [[3, 1], [0, 2]]
CLASSIFIERS = ["head", "nmc", "nmc_oracle", "ldc", {"name": "nmc", "layer": 1, "label": "early"}]


class Noisy(TensorDataset):
    def __getitem__(self, index):
        random.random(), np.random.rand(), torch.rand(1)
        return super().__getitem__(index)


def images(classes, seed):
    y = torch.tensor(classes).repeat(12)
    noise = torch.randn(len(y), 1, 4, 4, generator=torch.Generator().manual_seed(seed))
    return noise + torch.eye(4)[y][:, None, None], y


def network():
    torch.manual_seed(0)
    first = nn.Sequential(nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6))
    later = [nn.ReLU(inplace=True), nn.Flatten(), nn.Dropout(0.2), nn.BatchNorm1d(24)]
    return nn.Sequential(first, *later, nn.Linear(24, 4))


def trained(look):
    """The weights and random draws after a plain loop, and what `look` returned in it."""
    model, monitor, found, step = network(), Monitor(None, classifiers=CLASSIFIERS), [], 0
    model[4].eval()
    random.seed(0), np.random.seed(0)
    shuffler, optimiser = torch.Generator(), torch.optim.SGD(model.parameters(), 0.1)
    for task, classes in enumerate(TASKS, 1):
        if look:
            monitor.begin_task(classes)
        so_far, ended = [c for classes in TASKS[:task] for c in classes], deepcopy(model)
        pairs = {"test": images(so_far, 0), "available": images(classes, 1)}
        pairs["seen"] = images(so_far, 2)
        loaders = {name: DataLoader(Noisy(*pair), 7) for name, pair in pairs.items()}
        loaders["available"] = DataLoader(Noisy(*pairs["available"]), 8, True, generator=shuffler)
        for epoch in (1, 2):
            for x, y in loaders["available"]:
                optimiser.zero_grad()
                nn.functional.cross_entropy(model(x), y).backward()
                optimiser.step()
                step += 1
            if look:
                found += look(monitor, model, ended, pairs, loaders, step=step, task_end=epoch == 2)
    draws = (random.random(), np.random.rand(), float(torch.rand(1)))
    return weights(model), (draws, [module.training for module in model.modules()]), found


def short(monitor, model, ended, pairs, loaders, **when):
    return monitor.observe_model(model, **loaders, layers=[model[0]], **when)


def long(monitor, model, ended, pairs, loaders, **when):
    def features(model, x):
        return {None: model[:-1](x), 1: model[0](x).mean((2, 3))}

    model = deepcopy(model).eval()
    samples = {name: (features(model, x), y) for name, (x, y) in pairs.items()}
    before = features(ended.eval(), pairs["available"][0])
    return monitor.observe(**samples, logits=model(pairs["test"][0]), before=before, **when)


def test_the_short_form_gives_the_long_forms_rows():
    found = trained(short)[2]
    assert found == trained(long)[2]
    assert len({row["acc"] for row in found[-5:]}) > 2


def test_the_short_form_leaves_training_as_it_would_have_been():
    watched, unwatched = trained(short), trained(None)
    assert not changed(watched[0], unwatched[0])
    assert watched[1] == unwatched[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: {"head": "classifier"}, "head: the model has no module 'classifier'"),
        (lambda model: {"head": nn.Linear(1, 1)}, "this Linear is not one of the model's"),
        (lambda model: {"layers": []}, "reads layer 1, but layers lists 0"),
        (lambda model: {"test": iter([])}, "test gave no batches"),
        (lambda model: {"test": [{"image": 1}]}, "must each begin with"),
        (lambda model: {"seen": None}, "nmc_oracle needs seen="),
        (lambda model: model.append(nn.Tanh()) and {}, "not that of its last linear layer"),
        (lambda model: model.insert(2, model[1]) and {"layers": ["1"]}, "'1' ran 2 times"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(change, message):
    model, monitor = network(), Monitor(None, classifiers=CLASSIFIERS)
    monitor.begin_task(TASKS[0])
    loaders = {name: [images(TASKS[0], 0)] for name in ("test", "available", "seen")}
    with pytest.raises(stabgap.DataError, match=message):
        monitor.observe_model(model, step=1, **loaders | {"layers": ["0"]} | change(model))
    assert all(module.training and not module._forward_hooks for module in model.modules())


def test_a_named_head_need_not_be_last():
    model, batches = network(), [images(TASKS[0], 0)]
    found = []
    for net, head in ((model, None), (nn.Sequential(model, nn.LogSoftmax(1)), "0.5")):
        monitor = Monitor(None, classifiers=["head", "nmc"], metrics=["ece"])
        monitor.begin_task(TASKS[0])
        found.append(monitor.observe_model(net, step=1, test=batches, available=batches, head=head))
    assert found[0] == found[1]


@pytest.mark.slow
def test_the_example_finds_a_gap_that_is_mostly_the_heads(tmp_path):
    head, _, oracle = runpy.run_path(str(ROOT / "examples" / "plain_loop.py"))["main"](tmp_path)
    assert head["sg"] > 2 * abs(oracle["sg"])
    assert oracle["acc"] > 0.8
    assert folder.read(tmp_path).finished
