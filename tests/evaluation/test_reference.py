"""Against values computed by the stability-gap paper's own code."""

import json
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch

import stabgap
from evaluation.fitting import fitter
from evaluation.series import Outcome, counted, observe
from stabgap.evaluation.classifiers.base import FitData
from stabgap.evaluation.metrics import Series
from support.tiny_runs import REFERENCE, full_batch_cka, rows

FASHION = Path("/usr/share/datasets/fashion-mnist")


def reference(name):
    return json.loads((REFERENCE / f"{name}.json").read_text())


def near(value):
    return None if value is None else pytest.approx(value, abs=1e-6)


@pytest.mark.parametrize("name", ["trace-1", "trace-2"])
def test_metrics_reproduce_a_trace(name):
    trace, series, ends = reference(name), Series(), 0
    images = trace["test_images_per_task"]
    for epoch in trace["epochs"]:
        correct = [round(acc * images) for acc in epoch["accuracy"]]
        confusion = [[round(share * images) for share in row] for row in epoch["task_confusion"]]
        last = epoch["epoch"] == trace["epochs_per_task"] - 1
        row, by_task = observe(series, Outcome(correct, correct, confusion), task_end=last)
        assert row["acc"] == near(fmean(epoch["accuracy"]))
        assert row["min_acc_in_task"] == near(epoch["min_acc"])
        assert row["wc_acc_in_task"] == near(epoch["wc_acc"])
        assert row["ltb"] == near(epoch["task_recency_bias"])
        if last and epoch["task"]:
            logged = trace["task_ends"][ends]
            gaps = logged["stability_gap_normal"]
            defined = [gap for gap in gaps if gap is not None]
            assert [cells["sg"] for cells in by_task[:-1]] == [near(gap) for gap in gaps]
            assert row["sg_tasks"] == len(defined)
            assert row["sg"] == near(logged["sg_normal_avg"] or fmean(defined))
            ends += 1
    assert ends == len(trace["task_ends"]) == 4


def test_nmc_reproduces_prototypes_distances_and_predictions():
    case = reference("nmc")
    features, labels = torch.tensor(case["train_features"]), torch.tensor(case["train_labels"])
    (nmc := fitter("nmc")).fit(FitData(features, labels, 6))
    means, scores = nmc.classifier.means, nmc.scores(torch.tensor(case["query_features"]))
    np.testing.assert_allclose(means, case["prototypes"], atol=1e-6, rtol=0)
    np.testing.assert_allclose(-scores, case["squared_distances"], atol=1e-6, rtol=0)
    assert scores.argmax(1).tolist() == case["pred_task_agnostic"]
    # With its predictions as the labels, ours are all right only if they are the same.
    aware = counted(scores, np.array(case["pred_task_aware"]), [2, 2, 2])
    assert sum(aware.correct_task_aware) == len(scores)


@pytest.mark.parametrize("case", reference("cka")["cases"], ids=lambda case: case["name"])
def test_full_batch_cka(case):
    assert full_batch_cka(torch.tensor(case["x"]), torch.tensor(case["y"])) == near(case["cka"])


@pytest.mark.slow
def test_fashion_mnist_lies_within_two_deviations_of_the_papers_code(need):
    need(FASHION.is_dir(), "Debian's dataset-fashion-mnist")
    spec = {
        "data": {"name": "fashion_mnist", "train_per_class": 500, "test_per_class": 200}
        | {"path": str(FASHION), "download": False},
        "scenario": {"tasks": 5},
        "model": {"backbone": "lenet", "head_init": "zeros"},
        "memory": {"total": 200, "rounding": "ceil"},
        "training": {"epochs": 5, "batch_size": 64, "lr": 0.05, "schedule": "linear"}
        | {"momentum": 0, "weight_decay": 0},
        "evaluation": {"first_steps": 0},
        "resources": {"gpus": 0},
    }
    columns = ("acc", "min_acc_in_task", "sg", "ltb")
    published = {
        "nmc": [(56.1, 3.1), (43.3, 5.1), (17.3, 7.3), (9.9, 4.5)],
        "nmc_oracle": [(56.5, 3.6), (44.9, 4.6), (12.4, 10.6), (9.1, 4.0)],
    }
    runs = [list(stabgap.train(spec | {"seeds": [seed]})) for seed in range(5)]
    for classifier, listed in published.items():
        finals = [rows(run, "metrics", classifier=classifier)[-1] for run in runs]
        measured = [100 * fmean(row[column] for row in finals) for column in columns]
        print(classifier, dict(zip(columns, np.round(measured, 1).tolist(), strict=True)))
        assert measured == [pytest.approx(mean, abs=2 * std) for mean, std in listed]
