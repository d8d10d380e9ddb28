"""A built-in classifier or metric behaves the same when it is copied into a user's file."""

import inspect
import runpy

import pytest
import torch

import stabgap
from stabgap.evaluation import score_metrics
from stabgap.evaluation.classifiers import knn

pytestmark = pytest.mark.usefixtures("own_registry")


def run_copy(source, folder):
    (file := folder / "copied.py").write_text(source.replace('@register("', '@register("copied_'))
    return runpy.run_path(str(file))


def test_a_copied_classifier_gives_the_same_rows_from_uncopied_tensors(tmp_path):
    copied, given = run_copy(inspect.getsource(knn), tmp_path)["KNN"], []
    scores = copied.scores
    copied.scores = lambda self, features: given.append(features) or scores(self, features)
    features = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
    sample = features, torch.arange(12) % 3
    monitor = stabgap.Monitor(None, classifiers=["knn", "copied_knn"])
    monitor.begin_task(range(3))
    built_in, copy = monitor.observe(step=1, test=sample, available=sample)
    assert copy | {"classifier": "knn"} == built_in
    assert given[0].data_ptr() == features.data_ptr()


def test_a_copied_metric_needs_no_features_either(tmp_path):
    imports = "from stabgap.evaluation.score_metrics import F, Metric, Tensor, register\n"
    run_copy(imports + inspect.getsource(score_metrics.CrossEntropy), tmp_path)
    monitor = stabgap.Monitor(None, classifiers=["head"], metrics=["copied_loss"])
    monitor.begin_task([0, 1])
    (row,) = monitor.observe(step=1, test=(None, [0, 1]), logits=torch.eye(2))
    assert row["acc"] == 1
