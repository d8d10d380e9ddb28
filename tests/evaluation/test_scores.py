"""The built-in metrics, and what any metric may return."""

import math

import numpy as np
import pytest
import torch

import stabgap
from evaluation.fitting import doubles
from stabgap.evaluation.entries import build_metrics
from stabgap.evaluation.score_metrics import measure_all
from support.tiny_runs import MLP, Run, rows

SCORES = doubles([[0.9, 0.1], [0.15, 0.85], [0.6, 0.4], [0.3, 0.7]]).log()
LABELS = torch.tensor([0, 0, 0, 1])


def measured(*metrics, scores=SCORES):
    values = measure_all(build_metrics(metrics), scores, LABELS, scores)
    return {name: float(value) for name, value in values.items()}


def test_ece_and_loss_by_hand():
    # Over 0.75: confidences 0.9 and 0.85, with one right. Under it: 0.6 and 0.7, with both right.
    ece = (abs(0.9 + 0.85 - 1) + abs(0.6 + 0.7 - 2)) / 4
    loss = -math.log(0.9 * 0.15 * 0.6 * 0.7) / 4
    assert measured({"name": "ece", "bins": 4}, "loss") == pytest.approx({"ece": ece, "loss": loss})
    assert measured({"name": "ece", "bins": 1})["ece"] == pytest.approx((3.05 - 3) / 4)


def test_certainty_falls_in_the_last_bin():
    certain = doubles([[0, -math.inf]] * 4)
    assert measured("ece", scores=certain) == {"ece": 0.25}


def test_scores_without_a_softmax_give_nan():
    assert math.isnan(measured("ece", scores=torch.full((4, 2), -math.inf))["ece"])


def returning(value):
    @stabgap.register("own")
    class Own(stabgap.Metric):
        def measure(self, scores, labels, features):
            return value

    return measured("loss", "own")


@pytest.mark.usefixtures("own_registry")
def test_any_kind_of_single_number_is_taken():
    found = returning({"a": 1, "b": np.float32(2), "c": torch.tensor([3]), "d é": np.array(4.0)})
    assert list(found.items())[1:] == [("a", 1), ("b", 2), ("c", 3), ("d é", 4)]


@pytest.mark.usefixtures("own_registry")
@pytest.mark.parametrize(
    ("value", "words"),
    [
        (0.5, 'returned 0.5; return {"name": number}'),
        ({"a": torch.ones(2)}, "reduce it to one number"),
        ({"a": np.ones(2)}, "reduce it to one number"),
        ({"a": None}, "reduce it to one number"),
        ({1: 1}, "named a value 1"),
        ({"a\0": 1}, "printable"),
        ({"loss": 1}, "gives 'loss', and so does another"),
    ],
)
def test_anything_else_is_refused_by_name(value, words):
    with pytest.raises(stabgap.StabgapError, match="the metric own") as caught:
        returning(value)
    assert words in str(caught.value)


def of_features(metric, features):
    (value,) = measure_all(build_metrics([metric]), SCORES, LABELS, features).values()
    return float(value)


def test_the_effective_rank_by_hand():
    # Singular values of 2, 1, 1 and 0 are shares of 1/2, 1/4 and 1/4: an entropy of 1.5 bits.
    turn = torch.linalg.qr(torch.randn(4, 4, generator=torch.Generator().manual_seed(0)))[0]
    features = torch.tensor([2.0, 1, 1, 0]).diag() @ turn
    assert of_features("effective_rank", features) == pytest.approx(2**1.5, rel=1e-5)
    assert of_features("effective_rank", torch.ones(4, 3)) == pytest.approx(1)
    assert math.isnan(of_features("effective_rank", torch.zeros(4, 3)))


def test_dormant_units_by_hand():
    # The units' mean absolute values are 0, 0.02, 0.98 and 3, and their mean is 1.
    features = doubles([[0, 0.04, 0.98, -3], [0, 0, 0.98, 3]] * 2)
    assert of_features("dormant_units", features) == 0.5
    assert of_features({"name": "dormant_units", "threshold": 0}, features) == 0.25
    assert of_features("dormant_units", 0 * features) == 1


def test_the_weight_norm_is_that_of_the_network_that_each_classifier_reads():
    averaged = {"name": "head", "weights": "ema", "label": "ema"}
    listed = {"evaluation.classifiers": ["head", averaged], "evaluation.metrics": ["weight_norm"]}
    run = Run(settings=MLP | listed).through(1)
    for classifier, net in (("head", run.net), ("ema", run.ema.net)):
        expected = torch.cat([p.detach().flatten() for p in net.parameters()]).norm().item()
        row = rows(run.events, "scalars", classifier=classifier)[-1]
        assert (row["name"], row["value"]) == ("weight_norm", pytest.approx(expected))
    with pytest.raises(stabgap.StabgapError, match="reads the model's weights"):
        measured("weight_norm")
