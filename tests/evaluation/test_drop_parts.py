"""Both views of a fall, against their definitions and their known answers."""

from collections import defaultdict
from copy import deepcopy
from functools import cache
from itertools import permutations
from math import fsum
from statistics import fmean

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import stabgap
from stabgap.errors import SpecError
from stabgap.evaluation.drop_parts import ALL_CHANGES, CAUSES, cause_parts
from stabgap.evaluation.entries import classifier_entries
from stabgap.evaluation.explainer import ExamplesSoFar, Explainer, Network
from stabgap.evaluation.scoring import ClassLayout, Moment, Observation, Sample, Scorer
from stabgap.resolve.runs import resolve_one
from support.tiny_runs import (
    MLP,
    ONLINE,
    SCENARIOS,
    Run,
    artifacts,
    attempt,
    changed,
    events,
    messages,
    rows,
    tiny,
    weights,
)

EXPLAINED = {"evaluation.explain": True}
STEPS = {"evaluation.first_steps": "auto", "scenario.stop_after_task": 2}
WHEN = ("cadence", "task", "epoch", "step")


def shapley(accuracy):
    """Each cause's mean effect, over the orders in which the four changes could be made."""
    effects = defaultdict(list)
    for order in permutations(CAUSES):
        for n, cause in enumerate(order):
            effects[cause].append(
                accuracy(frozenset(order[:n])) - accuracy(frozenset(order[: n + 1]))
            )
    return {cause: fmean(values) for cause, values in effects.items()}


def views(found):
    """The parts of each view, by the evaluation and the view's name."""
    parts = defaultdict(dict)
    for row in rows(found, "drop_parts"):
        parts[*(row[name] for name in WHEN), row["view"]][row["part"]] = row["value"]
    return parts


def assert_parts_add_up(found):
    def old_accuracy(at, task):
        scored = rows(found, "task_metrics", classifier="head", **{name: at[name] for name in WHEN})
        return fmean(row["acc"] for row in scored if row["eval_task"] < task)

    assert views(found)
    for (*when, _), parts in views(found).items():
        at = dict(zip(WHEN, when, strict=True))
        cadence, task = at["cadence"], at["task"]
        end = rows(found, "metrics", cadence=cadence, task=task - 1, task_end=True)[0]
        fall = old_accuracy(end, task) - old_accuracy(at, task)
        assert fsum(parts.values()) == pytest.approx(fall, abs=1e-14)


def values_of(found, *parts):
    return {row["value"] for row in rows(found, "drop_parts") if row["part"] in parts}


@given(st.lists(st.floats(0, 1), min_size=16, max_size=16), st.sampled_from(CAUSES))
def test_causes_are_shapley_values_and_one_without_effect_gets_zero(values, idle):
    accuracies = dict(zip(ALL_CHANGES, values, strict=True))
    assert cause_parts(accuracies) == pytest.approx(shapley(accuracies.get), abs=1e-14)
    assert cause_parts({changes: accuracies[changes - {idle}] for changes in accuracies})[idle] == 0


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.booleans(), st.booleans(), st.booleans())
def test_known_answers_hold_for_any_module(seed, frozen, normalised, new_classes):
    torch.manual_seed(seed)
    norm = nn.BatchNorm1d(5) if normalised else nn.Identity()
    model = nn.Sequential(nn.Linear(3, 5), norm, nn.Tanh(), nn.Linear(5, 2)).eval()
    tasks = np.arange(40) // 20
    labels = np.arange(40) % 2 + (2 * tasks if new_classes else 0)
    x = torch.randn(40, 3) + torch.randn(4, 3)[labels]
    entries = classifier_entries(["head", "nmc_oracle"])
    scorer, explainer, found = Scorer(entries, []), Explainer(entries, 7), []
    for task in (1, 2):
        count, classes = 20 * task, 2 * task if new_classes else 2
        shape = (np.arange(classes) // 2, None) if new_classes else (None, np.full((task, 2), 10))
        layout = ClassLayout(task, classes, *shape, old_classes=2 * (task - 1))
        model[3] = nn.Linear(5, classes)
        for tensor in [] if frozen else model[:3].state_dict().values():
            tensor.add_(torch.rand(tensor.shape).to(tensor))
        network = Network(model, model[3], model[:3], lambda h, n: model[3](h)[:, :n])
        split = ExamplesSoFar(labels[:count], tasks[:count], lambda plan: (x[p] for p in plan), 8)
        sample = Sample({"live": {None: model[:3](x[:count]).detach()}}, split.labels, split.tasks)
        at, logits = Moment(task, "train", 1, task, task_end=True), model(x[:count]).detach()
        seen = Observation(at, layout, sample, {"live": logits}, seen=sample)
        before = weights(model)
        explanation = explainer.explain(network, seen, split, split)
        explainer.end_task(network, seen, split, split)
        assert not changed(before, weights(model)) and not norm.training
        explained = Observation(**vars(seen) | {"explanation": explanation})
        found.append(stabgap.Event("evaluation", scorer.score([explained], list("abcd"))))

    assert_parts_add_up(found)
    assert len(rows(found, "drop_parts")) == 8
    zero = ["features", "weights", "statistics"] if frozen else []
    zero += [] if normalised else ["statistics"]
    zero += [] if new_classes else ["new_classes"]
    assert values_of(found, *zero) <= {0}


class Plain:
    """The definitions, worked out with copies of whole networks, at the end of task 3."""

    def __init__(self, run, then):
        self.data, self.then, self.now = run.data, then.eval(), deepcopy(run.net).eval()
        self.old_classes = run.data.layout.classes_through(2)

    def inputs(self, split, indices):
        return torch.cat(list(split.in_order(indices))), split.labels[indices]

    def accuracy(self, score):
        found, layout = [], self.data.layout
        for task in (1, 2):
            x, y = self.inputs(self.data.test, self.data.test_of(task))
            among = layout.classes_of(task) if layout.gives_task else range(99)
            answers = score(x)[:, among.start : among.stop].argmax(1) + among.start
            found.append((answers.numpy() == y).mean())
        return fmean(found)

    def oracle(self, net, tasks):
        x, y = self.inputs(self.data.train, self.data.train_through(tasks))
        h = F.normalize(net(x).features)
        means = F.normalize(torch.stack([h[y == c].mean(0) for c in range(y.max() + 1)]))
        return self.accuracy(lambda x: net(x).features @ means.T)

    def refreshed(self, net):
        net = deepcopy(net)
        x, _ = self.inputs(self.data.train, self.data.train_through(2))
        assert len(x) <= self.data.train.inference_batch_size
        torch.optim.swa_utils.update_bn([x], net)
        return net

    def repair(self):
        then, now = self.then, self.now
        d0 = self.accuracy(lambda x: then(x).logits) - self.accuracy(lambda x: now(x).logits)
        d1 = self.oracle(then, 2) - self.oracle(now, 3)
        d2 = self.oracle(then, 2) - self.oracle(now, 2)
        d3 = self.oracle(self.refreshed(then), 2) - self.oracle(self.refreshed(now), 2)
        return {"head": d0 - d1, "competition": d1 - d2, "statistics": d2 - d3, "features": d3}

    def mixed(self, changes):
        def source(cause):
            return self.now if cause in changes else self.then

        backbone = deepcopy(source("weights").extractor)
        backbone.load_state_dict(dict(source("statistics").extractor.named_buffers()), strict=False)

        def score(x):
            h, old = backbone(x)[0], self.old_classes
            new = [self.now.head(h)[:, old:]] if "new_classes" in changes else []
            return torch.cat([source("old_rows").head(h)[:, :old], *new], 1)

        return self.accuracy(score)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_both_views_equal_a_plain_calculation(scenario):
    few = {"data.train_per_class": 12, "training.batch_size": 16, "memory.per_class": 2}
    run = Run(settings=SCENARIOS[scenario] | EXPLAINED | few).through(2)
    then = deepcopy(run.net)
    plain = Plain(run.through(3), then)
    *_, repair, cause = views(run.events).values()
    with torch.no_grad():
        assert repair == pytest.approx(plain.repair(), abs=1e-12)
        assert cause == pytest.approx(shapley(cache(plain.mixed)), abs=1e-12)
    assert cause["weights"] and cause["statistics"]
    assert_parts_add_up(run.events)
    if scenario in ("domain", "homogeneous", "task"):
        assert values_of(run.events, "new_classes") == {0}


@pytest.mark.usefixtures("own_registry")
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_known_answers_hold_in_each_scenario(scenario):
    @stabgap.register("probe")
    class Probe(stabgap.Method):
        supports = frozenset({"task_labels", "shared_classes"})

        def trainable(self, task):
            return list((self.net if task.first else self.net.head).parameters())

    short = SCENARIOS[scenario] | EXPLAINED | STEPS | {"training.epochs": 1}
    frozen, unnormalised = events("probe", short), events(settings=short | MLP)
    assert values_of(frozen, "features", "weights", "statistics") == {0}
    assert values_of(unnormalised, "statistics") == {0} != values_of(unnormalised, "weights")
    assert_parts_add_up(frozen)
    assert_parts_add_up(unnormalised)


def test_a_default_run_has_three_parts_of_the_view_repair_at_each_evaluation():
    found = events(settings=STEPS)
    scored = rows(found, "metrics", classifier="head", task=2)
    expected = [(*(row[name] for name in WHEN), "repair") for row in scored]
    assert list(views(found)) == expected
    assert {tuple(parts) for parts in views(found).values()} == {
        ("head", "competition", "features")
    }
    assert_parts_add_up(found)
    assert not rows(events(settings=MLP | {"evaluation.classifiers": ["head"]}), "drop_parts")


def test_the_trace_has_the_gradients_of_the_cross_entropy():
    run = Run(settings=EXPLAINED | {"training.batch_size": 20}).through(1)
    for item in run.train(2):
        if isinstance(item, stabgap.Event) and rows([item], "metrics"):
            break
    net, gradients = deepcopy(run.net).eval(), []
    for task in (1, 2):
        indices = run.data.train_of(task)
        logits = net(torch.cat(list(run.data.train.in_order(indices)))).logits
        loss = F.cross_entropy(logits, torch.tensor(run.data.train.labels[indices]))
        parts = torch.autograd.grad(loss, list(net.parameters()))
        gradients.append(torch.cat([part.flatten() for part in parts]))
    old, new = gradients
    expected = {"grad_norm_old": old.norm(), "grad_norm_new": new.norm()}
    expected["grad_cosine"] = F.cosine_similarity(old, new, 0)
    found = {row["name"]: row["value"] for row in rows([item], "scalars", classifier="head")}
    assert found == pytest.approx({name: float(v) for name, v in expected.items()}, rel=1e-3)


def assert_only_adds_rows(method, more):
    off = more | {"scenario.stop_after_task": 2}
    plain, explained = (Run(method, s).through(2) for s in (off, off | STEPS | EXPLAINED))
    assert not changed(weights(plain.method), weights(explained.method))
    for table in ("metrics", "task_metrics", "switches", "drop_parts"):
        assert rows(plain.events, table) == rows(explained.events, table, cadence="epoch")
    assert_parts_add_up(explained.events)
    assert bool(rows(explained.events, "drop_parts", view="cause")) != bool(
        messages(explained.events)
    )
    return explained.events


def test_neither_the_schedule_nor_explain_changes_training_or_the_epoch_series():
    found = assert_only_adds_rows("lucir", {"data.augment": "resized_crop"})
    assert rows(found, "drop_parts", view="cause", cadence="step")


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    ["aanet", "aper", "bic", "coda_prompt", "gdumb", "inflora", "l2p", "podnet", "ranpac", "sgm"],
)
def test_nor_under_methods_that_change_the_networks_form(method):
    assert_only_adds_rows(method, {})


@pytest.mark.parametrize(("method", "more"), [("finetune", {}), ("er", ONLINE)], ids=str)
def test_a_resumed_run_gives_the_rest_of_the_rows(method, more, tmp_path):
    saving = {"training.checkpoint_seconds": 0, "memory.total": 12}
    spec = tiny(method, STEPS | EXPLAINED | saving | more)
    unbroken = attempt(spec, artifacts=str(tmp_path))
    files = artifacts(unbroken, "checkpoint")
    inside = [file for file in files if file["task"] == 2 and not file["task_end"]]
    for file in (next(file for file in files if file["task_end"]), inside[len(inside) // 2]):
        rest = unbroken[[event.data for event in unbroken].index(file) :]
        resumed = attempt(spec, artifacts=str(tmp_path), checkpoints=[file["path"]])
        for table in ("metrics", "switches", "drop_parts", "scalars"):
            assert rows(resumed, table) == rows(rest, table) != []


def test_a_backbone_that_grows_has_no_causes_and_the_log_says_why():
    found = events("der", EXPLAINED)
    assert {view for *_, view in views(found)} == {"repair"}
    assert values_of(found, "statistics") != {0}
    assert "Task 3 has no view `cause`, because the backbone has grown" in messages(found)[-1]


@pytest.mark.usefixtures("own_registry")
def test_a_parameter_behind_a_hook_is_a_weight_and_other_hidden_state_is_noticed():
    @stabgap.register("hooked")
    class Hooked(stabgap.Method):
        class Config(stabgap.Method.Config):
            flips: bool = False

        def __init__(self, config, net):
            super().__init__(config, net)
            self.prompt = nn.Parameter(torch.zeros(8, 8))
            net.extractor.register_forward_pre_hook(self.prompted)

        def prompted(self, _, inputs):
            flipped = self.config.flips and len(self.net.head.weights) > 1
            return (-inputs[0] if flipped else inputs[0]) + 30 * self.prompt

        def trainable(self, task):
            return list(self.net.parameters()) if task.first else [self.prompt]

    short = MLP | EXPLAINED | {"scenario.stop_after_task": 2, "training.epochs": 4}
    prompted, flipped = events("hooked", short), events("hooked", short | {"method.flips": True})
    assert values_of(prompted, "old_rows") == {0} != values_of(prompted, "weights")
    assert not rows(flipped, "drop_parts", view="cause")
    assert "do not give the earlier accuracy" in messages(flipped)[-1]


def test_explain_needs_the_head_and_does_without_the_oracle():
    with pytest.raises(SpecError, match="add head to the classifiers"):
        resolve_one(tiny(settings=EXPLAINED | {"evaluation.classifiers": ["nmc"]}))
    found = events(settings=MLP | EXPLAINED | {"evaluation.classifiers": ["head"]})
    assert {view for *_, view in views(found)} == {"cause"}
    assert_parts_add_up(found)
