"""The metrics `ece` and `loss`, and what any metric may return."""

import math

import numpy as np
import pytest
import torch

import stabgap
from evaluation.fitting import doubles
from stabgap.evaluation.entries import build_metrics
from stabgap.evaluation.score_metrics import measure_all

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
