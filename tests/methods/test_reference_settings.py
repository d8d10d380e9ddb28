"""The settings that make methods compute what their reference code does."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from stabgap import SpecError
from stabgap.methods import gradients
from stabgap.methods.gradients import flat, gradient_of, gradients_by_batch, squared_gradients
from stabgap.resolve.runs import resolve_one, resolve_stored
from stabgap.schedules import lr_factor
from stabgap.spec.keys import flatten, nest
from stabgap.spec.schema import Training
from support.tiny_runs import MLP, SCENARIOS, Run, changed, rows, tiny, weights

QUICK = MLP | {"training.epochs": 1, "evaluation.classifiers": ["head"]}
ALL = {"model.head_classes": "all"}


def first_plan(run):
    return next(iter(run.method.phases(run.task))).plan(np.random.default_rng(0))


def as_released(method, settings, lacking):
    """Resolve a spec that was stored before these keys existed."""
    stored = flatten(resolve_one(tiny(method, settings)).model_dump(mode="json"))
    lacking = {"data.keep_overlap", *lacking}
    return resolve_stored(nest({key: v for key, v in stored.items() if key not in lacking}))


# The predictor


def test_a_declared_predictor_is_always_scored_and_the_spec_can_choose_another():
    def evaluation(method, **stated):
        found = resolve_one(tiny(method) | {"evaluation": stated}).evaluation
        labels = [
            entry if isinstance(entry, str) else entry["label"] for entry in found.classifiers
        ]
        return found.predictor, labels

    assert evaluation("icarl", classifiers=["head"]) == ("nme", ["head", "nme"])
    assert evaluation("icarl", classifiers=["nmc"], predictor="NMC") == ("nmc", ["nmc"])
    assert evaluation("finetune", classifiers=["nmc"]) == (None, ["nmc"])
    labelled = [{"name": "knn", "label": "mine"}]
    assert evaluation("finetune", classifiers=labelled, predictor="mine") == ("mine", ["mine"])
    with pytest.raises(SpecError, match=r"evaluation\.predictor: 'mien' .*mine"):
        evaluation("finetune", classifiers=labelled, predictor="mien")


def test_nme_takes_every_mean_from_the_memory_that_the_task_leaves():
    run = Run("icarl", QUICK | {"memory.total": 14, "evaluation.classifiers": ["nmc"]}).through(2)
    kept, test = run.memory.indices, run.data.test
    unit, labels = F.normalize(run.task.features(kept)), run.data.train.labels[kept]
    means = F.normalize(torch.stack([unit[labels == c].mean(0) for c in range(7)]))
    scored = test.of_classes(range(7))
    nearest = torch.cdist(F.normalize(run.net.features(test.in_order(scored))), means).argmin(1)
    nmc, nme = (rows(run.events, "metrics", classifier=name)[-1] for name in ("nmc", "nme"))
    assert np.bincount(labels).tolist() == [2] * 7
    assert nme["acc_pooled"] == pytest.approx((nearest.numpy() == test.labels[scored]).mean())
    assert nme["acc_pooled"] != nmc["acc_pooled"]


def test_nme_is_refused_without_exemplars():
    with pytest.raises(SpecError, match="keeps none"):
        resolve_one(tiny("lwf", {"evaluation.classifiers": ["nme"]}))


# The head


def test_rows_made_ahead_train_from_the_start_and_are_not_predicted():
    run = Run("finetune", QUICK | ALL).begin(1)
    batch, before = run.forward()
    assert before.logits.shape[1] == 10 and run.net.head(before.features).shape[1] == 4
    trained = run.net.head.future["biases1"].detach().clone()
    run = Run("finetune", QUICK | ALL).through(1)
    assert (run.net.head.future["biases1"] < trained).all()
    ended = run.net(batch.x).logits
    torch.testing.assert_close(run.begin(2).net(batch.x).logits, ended)


@pytest.mark.parametrize(
    "method", ["lwf", "icarl", "bic", "der", "podnet", "sgm", "fetril", "gdumb", "gem", "ewc"]
)
def test_other_methods_work_with_rows_made_ahead(method):
    run = Run(method, ALL | {"training.epochs": 1, "evaluation.classifiers": ["head"]}).through(2)
    assert run.net.head(torch.zeros(1, run.net.head.dim)).shape == (1, 7)
    assert run.teacher is None or run.teacher(run.net.example()).logits.shape == (1, 4)


def test_derpp_holds_targets_for_the_classes_still_to_come():
    method = Run("derpp", QUICK | {"memory.total": 20}).through(1).method
    assert method.covered.shape == (20, 10) and method.covered.all()
    assert method.logits[:, 4:].all()


@pytest.mark.parametrize(
    ("rule", "bound"), [("xavier", (6 / (32 + 10)) ** 0.5), ("lecun", (3 / 32) ** 0.5)]
)
def test_a_heads_rows_are_uniform_within_their_rules_bound(rule, bound):
    head = Run(settings=QUICK | {"model.head_init": rule}).begin(1).net.head
    assert 0.95 * bound < head.weights[0].abs().max() <= bound and not head.biases[0].any()


def test_a_backbone_starts_as_model_init_says():
    dense = Run(settings=QUICK | {"model.init": "xavier"}).net.extractor.stages[0][1]
    assert dense.weight.abs().max().item() == pytest.approx((6 / (64 + 32)) ** 0.5, rel=0.01)
    assert not dense.bias.any()
    resnet = {"model.backbone": "resnet32", "model.width": None, "model.init": "torch"}
    conv = Run(settings=resnet).net.extractor.stages[0].layer1[0].conv1
    assert conv.weight.abs().max().item() == pytest.approx(1 / 12, rel=0.01)


def test_resnet32_with_padded_shortcuts_has_pycils_parameters():
    resnet = {"model.backbone": "resnet32", "model.width": None, "model.shortcut": "zeros"}
    extractor = Run(settings=resnet).net.extractor
    assert sum(p.numel() for p in extractor.parameters()) == 463_504
    x = torch.randn(2, 16, 4, 4)
    pooled = F.avg_pool2d(x, 1, 2)
    assert extractor.stages[1].layer2[0].downsample(x).equal(torch.cat([pooled, 0 * pooled], 1))


@pytest.mark.parametrize("method", ["lwf", "ewc", "si", "mas", "finetune"])
def test_under_new_without_memory_the_old_rows_stay_as_they_were(method):
    settings = QUICK | {"training.softmax": "new", "memory.total": 0}

    def moved(more):
        run = Run(method, settings | more).through(1)
        return changed(weights(run.net.head), weights(run.through(2).net.head))

    assert moved({}) == set()
    both = {"weights.0", "biases.0"}
    assert moved({"training.freeze_old_rows": False}) == moved({"memory.total": 10}) == both


# Schedules and batches


@pytest.mark.parametrize("epochs", [5, 20, 31, 32, 100])
def test_restarts_end_near_the_lowest_rate_whatever_the_epochs(epochs):
    factors = [lr_factor(Training(epochs=epochs, schedule="restarts"), n) for n in range(epochs)]
    last_restart = max(n for n, factor in enumerate(factors) if factor == 1)
    assert factors[-1] < 0.3 and epochs - last_restart >= epochs / 2
    assert factors[last_restart:] == sorted(factors[last_restart:], reverse=True)


def test_the_first_task_has_its_own_milestones_and_decay():
    first = {"training.first_task_milestones": [1], "training.first_task_weight_decay": 0}
    run, found = Run(settings=QUICK | first | {"training.milestones": [3]}), []
    for number in (1, 2):
        run.learner.enter(number)
        (phase,) = run.method.phases(run.task)
        found.append((phase.training.milestones, phase.training.weight_decay))
    assert found == [([1], 0), ([3], 5e-4)]


@pytest.mark.parametrize("method", ["er", "er_ace", "derpp"])
def test_a_replayed_batch_has_its_own_size(method):
    run = Run(method, QUICK | {"method.replay_batch_size": 50}).begin(2)
    stream, *replayed = first_plan(run)[0].parts.values()
    assert stream == 32 and set(replayed) == {50}


def test_by_task_keeps_room_for_the_tasks_to_come():
    memory = {"memory.total": 20, "memory.selection": "by_task"}
    run = Run("agem", QUICK | SCENARIOS["domain"] | memory).through(2)
    assert np.bincount(run.task.origins[run.memory.indices]).tolist() == [0, 6, 6]


@pytest.mark.parametrize(("method", "more"), [("finetune", {}), ("gem", {"method.replay": True})])
def test_oversampled_exemplars_are_about_as_many_as_the_new_images(method, more):
    run = Run(method, QUICK | {"memory.total": 16, "memory.oversample": True} | more).begin(2)
    trained = [draw.indices[: draw.parts.get("stream")] for draw in first_plan(run)]
    counts = np.bincount(np.concatenate(trained))
    assert set(counts[run.task.replay]) == {72 // 16} and set(counts[run.task.data]) == {1}


# Losses and importances


def test_icarls_sigmoid_loss_takes_the_old_targets_from_the_teacher():
    run = Run("icarl", QUICK | {"method.loss": "sigmoid"}).begin(2)
    batch, out = run.forward()
    p, targets = out.logits.sigmoid(), F.one_hot(batch.y, 7).float()
    targets[:, :4] = out.teacher.logits.sigmoid()
    expected = -(targets * p.log() + (1 - targets) * (1 - p).log()).mean()
    torch.testing.assert_close(run.method.loss(batch, out), {"bce": expected})
    assert run.spec.model.head == "linear"
    with pytest.raises(SpecError, match="share classes"):
        resolve_one(tiny("icarl", SCENARIOS["domain"] | {"method.loss": "sigmoid"}))


def test_lwf_can_distil_all_old_classes_in_one_softmax():
    run = Run("lwf", QUICK | {"method.by_task": False}).begin(3)
    batch, out = run.forward()
    out.logits = out.logits + torch.arange(10.0)
    student, teacher = (z[:, :7].div(2).log_softmax(1) for z in (out.logits, out.teacher.logits))
    expected = 4 * (teacher.exp() * (teacher - student)).sum(1).mean()
    torch.testing.assert_close(run.method.loss(batch, out)["kd"], expected)


@pytest.mark.parametrize("fisher", ["prediction", "label"])
def test_ewc_can_sum_each_images_squared_gradient_over_the_tasks(fisher):
    options = {"fisher": fisher, "accumulate": "sum", "decay": 1, "fisher_cap": None, "strength": 1}
    stated = {f"method.{key}": value for key, value in options.items()}
    run, expected = Run("ewc", QUICK | SCENARIOS["domain"] | stated), 0
    for number in (1, 2):
        task, parameters = run.through(number).task, list(run.net.parameters())
        x = torch.cat(list(task.images.in_order(task.data)))
        for one, label in zip(x.split(1), task.images.labels[task.data], strict=True):
            logs = run.net(one).logits[0].log_softmax(0)
            chosen = logs.max() if fisher == "prediction" else logs[label]
            weight = 1 if fisher == "prediction" else chosen.exp().detach()
            expected += weight * gradient_of(run.net, chosen, parameters) ** 2 / len(x)
    torch.testing.assert_close(run.method.fisher, expected, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("method", ["ewc", "si", "mas"])
def test_the_head_is_held_where_tasks_share_it_or_the_spec_asks(method):
    def unheld(settings):
        run = Run(method, QUICK | settings).through(2)
        assert run.method.anchor.equal(run.method.position())
        return len(flat(run.net.parameters())) - len(run.method.anchor)

    assert unheld({}) == 7 * 33
    assert unheld(SCENARIOS["domain"]) == unheld({"method.anchor_head": True}) == 0


@pytest.mark.parametrize("more", [{}, ALL, {"model.head_bias": False}], ids=str)
def test_one_pass_through_an_mlp_gives_the_gradients_of_many(more, monkeypatch):
    run = Run(settings=QUICK | more).begin(2)
    batch, _ = run.forward()
    net, parameters = run.net, list(run.net.parameters())
    batches = list(zip(batch.x.split(12), batch.y.split(12), strict=True))

    def both():
        losses = torch.nn.CrossEntropyLoss(reduction="none")
        return (
            gradients_by_batch(net, batches, F.cross_entropy, parameters),
            squared_gradients(net, batch.x, batch.y, losses, parameters),
        )

    assert gradients._is_dense(net, parameters)
    at_once = both()
    monkeypatch.setattr(gradients, "_is_dense", lambda *_: False)
    torch.testing.assert_close(at_once, both(), atol=1e-5, rtol=1e-4)


def test_a_stored_run_keeps_what_its_method_computed():
    assert as_released("derpp", {}, {"model.head_classes"}).model.head_classes == "seen"
    assert not as_released("ewc", {}, {"training.freeze_old_rows"}).training.freeze_old_rows
    assert (
        as_released("si", SCENARIOS["domain"], {"method.anchor_head"}).method.anchor_head is False
    )
    assert not as_released("gdumb", {}, {"training.finish_restarts"}).training.finish_restarts
    listed = {"evaluation.classifiers": ["head", "nmc"], "evaluation.predictor": "head"}
    icarl = as_released("icarl", listed, {"evaluation.predictor"}).evaluation
    assert (icarl.predictor, icarl.classifiers) == ("nmc", ["head", "nmc"])
