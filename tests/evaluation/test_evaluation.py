"""What the three classifiers score, and that scoring changes nothing."""

from copy import deepcopy

import numpy as np
import pytest
import torch

import stabgap
from support.tiny_runs import Run, changed, events, rows, tables, weights

AUGMENTED = {"data.augment": "resized_crop", "data.pad": 1, "training.epochs": 3}


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def test_the_same_spec_gives_the_same_rows_and_another_seed_does_not():
    first = tables(events(settings=AUGMENTED))
    torch.rand(3)
    assert tables(events(settings=AUGMENTED)) == first
    assert tables(events(settings=AUGMENTED | {"seeds": [1]}))["losses"] != first["losses"]


@pytest.mark.parametrize(
    "evaluation",
    [
        {"evaluation.classifiers": ["head"]},
        {"evaluation.classifiers": ["nmc_oracle"], "keep_weights": "none"},
        {"evaluation.every_epochs": 2},
        {"evaluation.from_task": 3},
        {"evaluation.first_steps": 5},
    ],
    ids=str,
)
def test_weights_and_accuracies_do_not_depend_on_what_is_evaluated(evaluation):
    usual, other = (Run("icarl", AUGMENTED | more).through(3) for more in ({}, evaluation))
    assert not changed(weights(usual.method), weights(other.method))

    def accuracies(run):
        found = rows(run.events, "metrics", cadence="epoch")
        return {(row["classifier"], row["step"], row["acc"], row["ltb"]) for row in found}

    assert accuracies(other) <= accuracies(usual)
    assert len(accuracies(other)) >= 5


def test_each_classifier_is_what_its_definition_says():
    run = Run(settings={"memory.per_class": 2}).through(1)
    exemplars, data = run.memory.indices, run.data
    run.through(2)
    scored = data.test.of_classes(range(7))
    test, labels = run.net.features(data.test.in_order(scored)), data.test.labels[scored]

    def nearest(indices):
        h, classes = unit(run.task.features(indices).numpy()), data.train.labels[indices]
        means = unit(np.stack([h[classes == label].mean(0) for label in range(7)]))
        return np.linalg.norm(unit(test.numpy())[:, None] - means, axis=2).argmin(1)

    predicted = {
        "head": run.net.head(test).argmax(1).numpy(),
        "nmc": nearest(np.concatenate([exemplars, data.train.of_classes(range(4, 7))])),
        "nmc_oracle": nearest(data.train.of_classes(range(7))),
    }
    assert (predicted["nmc"] != predicted["nmc_oracle"]).any()
    for classifier, answers in predicted.items():
        row = rows(run.events, "metrics", classifier=classifier)[-1]
        assert row["acc_pooled"] == pytest.approx((answers == labels).mean())
        assert row["ltb"] == pytest.approx((answers[labels < 4] >= 4).mean())


def test_an_evaluation_embeds_each_image_once_and_changes_nothing():
    many = ["head", "nmc", "nmc_oracle", "knn", "sdc", {"name": "ridge", "layer": 2}]
    run = Run(settings={"evaluation.first_steps": 1, "evaluation.classifiers": many}).begin(2)
    embedded = []
    next(run.net.extractor.parameters()).data += 0.1
    run.net.extractor.register_forward_hook(lambda _, inputs, __: embedded.append(len(inputs[0])))
    run.method.train()
    before = weights(run.method)
    run.evaluator.evaluate(run.snapshot("train", task_end=True))
    assert sum(embedded) == 7 * (24 + 10)
    assert not changed(before, weights(run.method))
    assert all(module.training for module in run.method.modules())


def test_a_copied_snapshot_is_evaluated_as_it_was_after_training_has_gone_on():
    run, kept = Run(settings={"memory.per_class": 2}).through(1), []
    for item in run.train(2):
        if isinstance(item, stabgap.Event) and rows([item], "metrics", epoch=1):
            kept = [item, deepcopy(run.snapshot("train"))]
    then, snapshot = kept
    assert changed(weights(snapshot.nets["live"]), weights(run.net))
    other = Run(settings={"memory.per_class": 2}).through(1)
    assert other.evaluator.evaluate(snapshot) == then


def test_a_class_without_exemplars_keeps_its_last_mean():
    run = Run(settings={"memory.total": 0}).through(1)
    first = run.evaluator.means.clone()
    assert run.through(3).evaluator.means[:4].equal(first)


def test_rows_count_epochs_on_through_phases_and_end_each_task_once():
    found = rows(events("podnet"), "metrics", classifier="head")
    assert [(r["task"], r["phase"], r["epoch"], r["task_end"]) for r in found[:6]] == [
        (1, "train", 1, False),
        (1, "train", 2, True),
        (2, "train", 1, False),
        (2, "train", 2, False),
        (2, "balance", 3, False),
        (2, "balance", 4, True),
    ]
    # 96 images, then 72 with 80 exemplars, then 140 exemplars, in batches of 32.
    assert [row["step"] for row in found[:6]] == [3, 6, 11, 16, 21, 26]


def test_the_task_end_row_follows_what_ends_the_task():
    run = Run("wa").through(2)
    data = run.data
    scored = data.test.of_classes(range(7))
    predicted = run.net.head(run.net.features(data.test.in_order(scored))).argmax(1).numpy()
    row = rows(run.events, "metrics", classifier="head")[-1]
    assert row["acc_pooled"] == pytest.approx((predicted == data.test.labels[scored]).mean())


def test_the_step_series_scores_a_balanced_subset_after_each_first_update():
    found = events(settings={"evaluation.first_steps": 3, "evaluation.step_test_per_class": 2})
    for classifier in ("head", "nmc", "nmc_oracle"):
        of_task = rows(found, "metrics", cadence="step", classifier=classifier, task=2)
        assert [(row["step"], row["task_end"]) for row in of_task] == [
            (7, False),
            (8, False),
            (9, False),
            (16, True),
        ]
    of_first = rows(found, "task_metrics", cadence="step", eval_task=1)
    assert {row["acc"] * 8 % 1 for row in of_first} == {0}


def test_steps_that_cover_the_whole_task_find_at_least_the_epochs_gap():
    found = events(settings={"evaluation.first_steps": 1000, "training.epochs": 4})
    steps = [row["step"] for row in rows(found, "metrics", cadence="step", classifier="head")]
    assert steps == list(range(1, steps[-1] + 1))
    by_epoch, by_step = (
        rows(found, "metrics", cadence=cadence, classifier="head")[-1]
        for cadence in ("epoch", "step")
    )
    assert by_step["acc"] == by_epoch["acc"]
    assert by_step["min_acc"] <= by_epoch["min_acc"]
    assert by_step["sg"] >= by_epoch["sg"]


def test_training_leaves_the_callers_random_state_alone():
    before = torch.get_rng_state()
    events()
    assert torch.get_rng_state().equal(before)
