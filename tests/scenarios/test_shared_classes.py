"""The columns and class means in each scenario, against their definitions."""

from functools import cache
from statistics import fmean

import pytest
import torch
import torch.nn.functional as F

from support.tiny_runs import MLP, Run, artifacts, attempt, rows, tables, tiny

_NO_SIZES = {"scenario.sizes": None, "scenario.classes": 6, "data.train_per_class": 12}
SCENARIOS = {
    "task": {"scenario.name": "task"},
    "domain": _NO_SIZES | {"scenario.name": "domain", "scenario.rotations": [0, 40, 90]},
    "homogeneous": _NO_SIZES
    | {"scenario.name": "homogeneous", "scenario.shares": [0.5, 0.25, 0.25]},
    "blurry": _NO_SIZES | {"scenario.name": "blurry", "scenario.tasks": 3, "scenario.blur": 0.5},
}
SHARED = ["domain", "homogeneous", "blurry"]
STORED = {"name": "nmc", "fit_on": "stored", "label": "stored"}
USUAL = {
    "memory.per_class": 3,
    "training.batch_size": 16,
    "evaluation.every_steps": 2,
    "evaluation.step_test_per_class": 3,
    "evaluation.classifiers": ["head", "nmc", "nmc_oracle", STORED],
    "evaluation.metrics": ["loss"],
}


def features(run, images, indices):
    return run.net.features(images.in_order(indices))


def head_accuracy(run, task):
    scored = run.data.test_of(task)
    predicted = run.net.head(features(run, run.data.test, scored)).argmax(1).numpy()
    return (predicted == run.data.test.labels[scored]).mean()


@cache
def finished(scenario):
    """The run, and the exemplars that its last task was evaluated with."""
    run = Run(settings=SCENARIOS[scenario] | USUAL).through(2)
    exemplars = run.memory.indices.copy()
    return run.through(3), exemplars


def last(run, table, classifier="head", **where):
    found = rows(run.events, table, classifier=classifier, cadence="epoch", **where)
    return [row for row in found if row["step"] == found[-1]["step"]]


@pytest.mark.parametrize("scenario", SHARED)
def test_each_task_is_scored_on_its_own_test_images(scenario):
    run, _ = finished(scenario)
    expected = [head_accuracy(run, task) for task in (1, 2, 3)]
    assert [row["acc"] for row in last(run, "task_metrics")] == pytest.approx(expected)
    assert len(set(expected)) == 1 if scenario == "homogeneous" else len(set(expected)) > 1
    (row,), by_class = last(run, "metrics"), rows(run.events, "class_metrics", classifier="head")
    assert row["acc"] == pytest.approx(fmean(expected))
    assert fmean(entry["acc"] for entry in by_class[-6:]) == pytest.approx(row["acc_pooled"])


@pytest.mark.parametrize("scenario", ["task", "domain", "homogeneous"])
def test_where_no_image_can_go_to_another_task_nothing_says_that_it_did(scenario):
    run, _ = finished(scenario)
    found = rows(run.events, "metrics")
    assert {row["cadence"] for row in found} == {"epoch", "step"}
    assert all(row["ltb"] is None and row["acc"] == row["acc_task_aware"] for row in found)
    assert not rows(run.events, "confusion")


@pytest.mark.parametrize("scenario", ["task", "blurry"])
def test_task_aware_predictions_choose_among_the_home_tasks_classes(scenario):
    run, _ = finished(scenario)
    data, scored = run.data, run.data.test_through(3)
    logits, labels = run.net.head(features(run, data.test, scored)), data.test.labels[scored]
    homes = data.layout.homes[labels]
    masked = logits.masked_fill(torch.tensor(data.layout.homes != homes[:, None]), -torch.inf)
    right = masked.argmax(1).numpy() == labels
    (row,), (loss,) = last(run, "metrics"), last(run, "scalars")
    assert row["acc_task_aware"] == pytest.approx(
        fmean(right[homes == t].mean() for t in (1, 2, 3))
    )
    assert right.mean() > (logits.argmax(1).numpy() == labels).mean()
    scores = masked if scenario == "task" else logits
    assert loss["value"] == pytest.approx(F.cross_entropy(scores, torch.tensor(labels)).item())
    if scenario == "blurry":
        given = data.layout.homes[logits.argmax(1).numpy()]
        assert row["ltb"] == pytest.approx(fmean((given[homes == t] == 3).mean() for t in (1, 2)))
        cells = rows(run.events, "confusion", classifier="head", task=3)
        assert [cell["images"] for cell in cells] == [
            ((homes == i) & (given == j)).sum() for i in (1, 2, 3) for j in (1, 2, 3)
        ]


@pytest.mark.parametrize("scenario", SHARED)
def test_with_unlimited_memory_nmc_is_the_oracle(scenario):
    run = Run(settings=SCENARIOS[scenario] | USUAL | {"memory.per_class": 1000}).through(3)
    nmc, oracle = (
        [row | {"classifier": ""} for row in rows(run.events, "metrics", classifier=name)]
        for name in ("nmc", "nmc_oracle")
    )
    assert nmc == oracle and nmc[-1]["task"] == 3
    seen = run.data.train_through(3)
    unit, labels = F.normalize(features(run, run.data.train, seen)), run.data.train.labels[seen]
    pooled = F.normalize(torch.stack([unit[labels == c].mean(0) for c in range(6)]))
    torch.testing.assert_close(run.evaluator.means, pooled)


def test_a_class_mean_weighs_each_task_by_its_images_and_not_by_its_exemplars():
    run = Run(settings=SCENARIOS["homogeneous"] | USUAL).through(1)
    exemplars, data = run.memory.indices.copy(), run.data
    run.through(2)

    def mean(indices, label):
        chosen = indices[data.train.labels[indices] == label]
        return F.normalize(features(run, data.train, chosen)).mean(0)

    # Six images of task 1, of which three are kept, and three of task 2.
    expected = [6 * mean(exemplars, c) + 3 * mean(data.train_of(2), c) for c in range(6)]
    torch.testing.assert_close(run.evaluator.means, F.normalize(torch.stack(expected)))


def test_without_a_memory_each_domain_keeps_the_mean_from_its_own_end():
    run, parts = Run(settings=SCENARIOS["domain"] | USUAL | {"memory.per_class": 0}), []
    for task in (1, 2):
        chosen = run.through(task).data.train_of(task)
        unit, labels = (
            F.normalize(features(run, run.data.train, chosen)),
            run.data.train.labels[chosen],
        )
        parts.append(torch.stack([unit[labels == c].mean(0) for c in range(6)]))
    torch.testing.assert_close(run.evaluator.means, F.normalize(sum(parts)))
    nmc, stored = (rows(run.events, "task_metrics", classifier=name) for name in ("nmc", "stored"))
    assert [row["acc"] for row in nmc] == [row["acc"] for row in stored]


@pytest.mark.parametrize("scenario", ["domain", "homogeneous"])
def test_forward_transfer_is_what_a_task_had_gained_before_its_training(scenario):
    settings = SCENARIOS[scenario] | USUAL | MLP
    fresh, run = Run(settings=settings).begin(1), Run(settings=settings)
    gains = [head_accuracy(run.through(t - 1), t) - head_accuracy(fresh, t) for t in (2, 3)]
    found = rows(run.through(3).events, "metrics")
    by_task = {
        r["task"]: r["fwt"] for r in found if (r["classifier"], r["cadence"]) == ("head", "epoch")
    }
    assert by_task == pytest.approx({1: None, 2: gains[0], 3: fmean(gains)})
    assert any(gains)
    assert all((row["fwt"] is None) == (row["task"] == 1) for row in found)


@pytest.mark.parametrize("scenario", ["task", "blurry"])
def test_there_is_no_forward_transfer_to_new_classes(scenario):
    assert {row["fwt"] for row in rows(finished(scenario)[0].events, "metrics")} == {None}


@pytest.mark.parametrize("scenario", ["domain", "blurry"])
def test_classifiers_that_keep_something_resume_exactly(scenario, tmp_path):
    kept = ["nmc", "sdc", "ldc", {"name": "knn", "fit_on": "stored", "k": 3}]
    settings = {"evaluation.classifiers": kept, "training.checkpoint_seconds": 0}
    spec = tiny(settings=SCENARIOS[scenario] | USUAL | settings | {"memory.per_class": 0})
    unbroken = attempt(spec, artifacts=str(tmp_path))
    checkpoint = next(file for file in artifacts(unbroken, "checkpoint") if file["task"] == 2)
    rest = unbroken[[event.data for event in unbroken].index(checkpoint) :]
    resumed = attempt(spec, artifacts=str(tmp_path), checkpoints=[checkpoint["path"]])
    assert tables(resumed) == tables(rest)
    assert artifacts(resumed, "weights") == artifacts(rest, "weights")
    assert min(row["acc"] for row in rows(resumed, "metrics", task_end=True)) > 1 / 6
