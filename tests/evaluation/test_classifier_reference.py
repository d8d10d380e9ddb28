"""The built-in classifiers against their authors' code, and against other libraries."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import NearestCentroid, NearestNeighbors
from torch.testing import assert_close

from evaluation.fitting import blobs, doubles, fitter, reference, scores
from stabgap.evaluation.classifiers import base
from stabgap.evaluation.classifiers.base import FitData
from stabgap.evaluation.classifiers.sdc import semantic_drift

GOLDEN = reference("classifiers")
X, Y, TEST = doubles(GOLDEN["x"]), torch.tensor(GOLDEN["y"]), doubles(GOLDEN["x_test"])


def assert_golden(found, wanted):
    assert_close(found, doubles(wanted), rtol=1e-6, atol=1e-9)


def test_fecam_in_both_forms():
    cnn = doubles(GOLDEN["fecam"]["distances"])
    assert_close(-scores("fecam", X, Y, TEST), cnn, rtol=0, atol=1e-5)
    found = -scores("fecam", X, Y, TEST, form="transformer")
    assert_golden(found, GOLDEN["fecam_vit"]["distances"])


def test_streaming_lda():
    assert_golden(scores("slda", X, Y, TEST, covariance="streaming"), GOLDEN["slda"]["scores"])


@pytest.mark.parametrize("name", ["ridge", "ranpac"])
def test_ridge_on_stored_features_after_each_task(name):
    golden, x, test = GOLDEN[name], X, TEST
    if name == "ranpac":
        x, test = ((raw @ doubles(golden["projection"])).relu() for raw in (X, TEST))
    (strength,) = set(golden["ridge_after_task"])
    ridge = fitter("ridge", fit_on="stored", balanced=False, strength=strength)
    for task, wanted in enumerate(golden["scores_after_task"]):
        given = (x[task == Y // 2], Y[task == Y // 2], 2 * task + 2)
        ridge.fit(FitData(*given))
        assert_golden(ridge.scores(test), wanted)
        ridge.end_task(FitData(*given))


def test_semantic_drift():
    golden = GOLDEN["sdc"]
    given = (doubles(golden[key]) for key in ("prototypes", "before", "after"))
    assert_golden(semantic_drift(*given, golden["sigma"]), golden["shift"])


def dense_fecam(features, test, rooted):
    """One class's distances as the paper has them, with a d × d inverse."""
    samples = features.sqrt() if rooted else F.normalize(features)
    identity = torch.eye(features.shape[1], dtype=torch.float64)
    covariance = samples.T.cov() if len(samples) > 1 else identity
    for _ in range(2 if rooted else 1):
        off = covariance[(identity == 0) & (covariance != 0)]
        added = off.mean() if rooted and len(off) else 0
        covariance = covariance + covariance.diag().mean() * identity + added * (1 - identity)
    deviations = covariance.diag().sqrt()
    inverse = (covariance / deviations.outer(deviations)).inverse()
    if rooted:
        offsets = F.normalize(test.sqrt()) - F.normalize(features.mean(0).sqrt(), dim=0)
    else:
        offsets = F.normalize(test) - samples.mean(0)
    return (offsets @ inverse * offsets).sum(1)


@pytest.mark.parametrize("kind", ["positive", "sparse", "one live feature", "signed"])
def test_fecam_in_low_rank_equals_the_dense_inverse(kind, monkeypatch):
    monkeypatch.setattr(base, "_BLOCK", 500)  # several blocks
    sizes = [1, 2, 3, 11, 12, 13, 60]
    (features, labels), test = blobs(sizes), blobs([4] * 7, seed=1)[0]
    if kind == "sparse":
        features = (features - 0.9).relu()
    elif kind == "one live feature":
        features[:, 1:] = 0
    elif kind == "signed":
        features, test = features - 1, test - 1
    wanted = [dense_fecam(features[labels == c], test, kind != "signed") for c in range(len(sizes))]
    assert_close(-scores("fecam", features, labels, test), torch.stack(wanted, 1))


FEATURES, LABELS = blobs([40, 5, 20, 3])
UNSEEN = blobs([10] * 4, seed=1)[0]
SHARES = 1 / LABELS.bincount()[LABELS].double()


def test_euclidean_nmc_predicts_as_scikit_learn():
    expected = NearestCentroid().fit(FEATURES.numpy(), LABELS.numpy()).predict(UNSEEN.numpy())
    assert scores("nmc_euclidean", FEATURES, LABELS, UNSEEN).argmax(1).tolist() == expected.tolist()


def test_knn_votes_with_scikit_learns_neighbours():
    finder = NearestNeighbors(n_neighbors=20, metric="cosine").fit(FEATURES.numpy())
    near = torch.tensor(finder.kneighbors(UNSEEN.numpy(), return_distance=False))
    votes = (F.one_hot(LABELS) * SHARES[:, None])[near].sum(1)
    assert_close(scores("knn", FEATURES, LABELS, UNSEEN), votes)


def test_balanced_ridge_equals_scikit_learns():
    solver = Ridge(alpha=1, fit_intercept=False)
    solver.fit(FEATURES.numpy(), F.one_hot(LABELS).numpy(), SHARES.numpy())
    assert_close(scores("ridge", FEATURES, LABELS, UNSEEN), doubles(solver.predict(UNSEEN.numpy())))


def test_logistic_equals_scikit_learns():
    solver = LogisticRegression(C=1e4, tol=1e-10, max_iter=1000)
    solver.fit(F.normalize(FEATURES).numpy(), LABELS.numpy(), SHARES.numpy() / 4)
    wanted = doubles(solver.predict_proba(F.normalize(UNSEEN).numpy()))
    assert_close(scores("logistic", FEATURES, LABELS, UNSEEN).softmax(1), wanted, rtol=0, atol=2e-3)


def test_pooled_lda_follows_its_formula():
    groups = [FEATURES[label == LABELS] for label in range(4)]
    pooled = sum(len(group) * group.T.cov(correction=0) for group in groups) / len(FEATURES)
    precision = (0.9 * pooled + 0.1 * torch.eye(12).double()).inverse()
    means = torch.stack([group.mean(0) for group in groups])
    wanted = UNSEEN @ precision @ means.T - (means @ precision @ means.T).diag() / 2
    assert_close(scores("slda", FEATURES, LABELS, UNSEEN, shrinkage=0.1), wanted)
