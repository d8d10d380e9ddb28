"""Evaluation fits a small share of memory, and running out names the cause."""

import os

import numpy as np
import pytest
import torch
from torch import nn

import stabgap
from stabgap.runtime import limit_memory, usable_memory
from support.tiny_runs import events, rows

if os.environ.get("GPU_CHECK_DEVICE") == "cpu":
    pytest.skip("a CPU has no share of memory", allow_module_level=True)

SHARE_BYTES = 256 << 20
SETTINGS = {
    "model.backbone": "wide_maps",
    "model.width": None,
    "data.size": 64,
    "data.train_per_class": 4,
    "data.test_per_class": 20,
    "scenario.stop_after_task": 1,
    "training.epochs": 1,
    "training.batch_size": 4,
    "training.precision": "fp32",
}
"""An image's maps take 8 MiB, so the 80 test images at once would take 640."""


@pytest.fixture(autouse=True)
def small_share(device, own_registry, whole_memory_afterwards):
    @stabgap.register("wide_maps")
    class WideMaps(stabgap.Backbone):
        def build(self, channels, size):
            return [nn.Sequential(nn.Conv2d(channels, 256, 1), nn.ReLU(), nn.AvgPool2d(64))]

    limit_memory(device, SHARE_BYTES / usable_memory(torch.device(device)))


def cause_of_failure(device, **settings):
    with pytest.raises(torch.OutOfMemoryError) as caught:
        events(settings=SETTINGS | settings, device=device)
    (note,) = caught.value.__notes__
    return note


def test_evaluation_and_analysis_fit_the_share_and_score_as_on_the_cpu(device):
    here = events(settings=SETTINGS | {"analysis": ["probe"]}, device=device)
    on_cpu = events(settings=SETTINGS, device="cpu")
    accuracies = ([row["acc"] for row in rows(found, "metrics")] for found in (here, on_cpu))
    assert rows(here, "probes") and np.allclose(*accuracies, atol=0.03)


def test_a_training_batch_that_is_too_large_is_named(device):
    large = {"data.train_per_class": 16, "training.batch_size": 64}
    assert "training.batch_size=64; lower that" in cause_of_failure(device, **large)


def test_a_classifier_that_is_too_large_is_named_and_the_batch_size_is_not(device):
    @stabgap.register("greedy")
    class Greedy(stabgap.Classifier):
        def fit(self, features, labels, classes):
            features.new_empty(SHARE_BYTES)

    said = cause_of_failure(device, **{"evaluation.classifiers": ["greedy"]})
    assert "fitted a classifier" in said and "batch" not in said
