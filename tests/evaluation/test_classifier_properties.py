"""What each built-in classifier promises, and what `fit_on` means for any."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import stabgap
from evaluation.fitting import blobs, doubles, fitter, scores
from stabgap.evaluation.classifiers.base import FitData, Parts
from stabgap.evaluation.classifiers.sdc import semantic_drift

FEATURES, LABELS = blobs([30, 8, 30, 20])
TEST = blobs([10] * 4, seed=1)[0]
FIRST, SECOND = ((FEATURES[task], LABELS[task]) for task in (LABELS < 2, LABELS >= 2))
REFITTED = ["nmc", "nmc_euclidean", "knn", "fecam", "slda", "ridge", "logistic"]


def after_two_tasks(name, second=SECOND, drift=None, **options):
    fitted = fitter(name, **options)
    fitted.end_task(FitData(*FIRST, 2))
    fitted.fit(FitData(*second, 4, drift))
    return fitted


def test_euclidean_nmc_ignores_a_shift_and_nmc_a_scale():
    plain = scores("nmc_euclidean", FEATURES, LABELS, TEST)
    assert_close(scores("nmc_euclidean", FEATURES - 7, LABELS, TEST - 7), plain)
    scaled = FEATURES * torch.arange(1, len(LABELS) + 1)[:, None]
    assert_close(scores("nmc", scaled, LABELS, TEST), scores("nmc", FEATURES, LABELS, TEST))


def test_lda_with_full_shrinkage_is_euclidean_nmc():
    lda = scores("slda", FEATURES, LABELS, TEST, shrinkage=1)
    nmc = scores("nmc_euclidean", FEATURES, LABELS, TEST)
    assert_close(2 * lda - TEST.square().sum(1, keepdim=True), nmc)


def test_fecam_with_one_image_a_class_is_nmc_on_the_roots():
    features, labels = blobs([1] * 4)
    wanted = scores("nmc", features.sqrt(), labels, TEST.sqrt())
    assert_close(scores("fecam", features, labels, TEST), wanted)
    assert_close(scores("fecam", features.repeat(3, 1), labels.repeat(3), TEST), wanted)


def test_fecam_refuses_the_root_of_a_negative_feature():
    with pytest.raises(stabgap.StabgapError, match="use form: transformer"):
        scores("fecam", FEATURES - 1, LABELS, TEST, form="cnn")


def test_one_neighbour_gives_fitted_images_their_own_labels():
    assert scores("knn", FEATURES, LABELS, FEATURES, k=1).argmax(1).equal(LABELS)


def test_a_tied_vote_goes_to_the_lowest_class():
    features, labels = blobs([10, 7, 3, 49])  # ten tenths, added one by one, fall short of 1
    assert scores("knn", features, labels, TEST, k=1000).unique().tolist() == [1]
    assert not scores("knn", features, labels, TEST, k=1000).argmax(1).any()


@pytest.mark.parametrize("name", ["ridge", "logistic"])
def test_duplicating_a_class_changes_no_balanced_fit(name):
    rows = torch.cat([torch.arange(len(LABELS)), *[(LABELS == 1).nonzero()[:, 0]] * 3])
    found = scores(name, FEATURES[rows], LABELS[rows], TEST)
    assert_close(found, scores(name, FEATURES, LABELS, TEST), rtol=0, atol=1e-4)


def test_the_order_of_tasks_is_irrelevant_to_ridge():
    swapped = fitter("ridge", fit_on="stored")
    swapped.end_task(FitData(SECOND[0], SECOND[1] - 2, 2))
    swapped.fit(FitData(FIRST[0], FIRST[1] + 2, 4))
    wanted = after_two_tasks("ridge", fit_on="stored").scores(TEST)
    assert_close(swapped.scores(TEST).roll(2, 1), wanted)


@pytest.mark.parametrize("name", REFITTED)
def test_stored_ignores_exemplars_and_equals_the_oracle_while_features_stand_still(name):
    moved = torch.where(LABELS[:, None] < 2, FEATURES.flip(1), FEATURES)
    found = after_two_tasks(name, (moved, LABELS), fit_on="stored").scores(TEST)
    assert_close(found, scores(name, FEATURES, LABELS, TEST, fit_on="seen"), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", [*REFITTED, "sdc", "ldc"])
def test_what_is_stored_survives_features_that_widen(name):
    now, test = F.pad(SECOND[0], (0, 3), value=0.1), F.pad(TEST, (0, 3), value=0.1)
    fitted = after_two_tasks(name, (now, SECOND[1]), (SECOND[0], now), fit_on="stored")
    assert fitted.scores(test).shape == (40, 4)
    assert fitted.scores(test).isfinite().all()


@pytest.mark.parametrize("name", [*REFITTED, "aligned"])
def test_old_classes_keep_their_images_when_the_network_grows_a_copy_of_itself(name):
    test, labels = blobs([50] * 4, seed=1)
    grown = after_two_tasks(name, (SECOND[0].repeat(1, 2), SECOND[1]), fit_on="stored")
    plain = after_two_tasks(name, fit_on="stored")
    right = (grown.scores(test.repeat(1, 2)).argmax(1) == labels).double()
    as_before = (plain.scores(test).argmax(1) == labels).double()
    assert right[labels < 2].mean() >= as_before[labels < 2].mean() - 0.1
    assert right.mean() >= as_before.mean() - 0.1


@pytest.mark.parametrize("name", REFITTED)
def test_features_that_have_all_died_give_scores_and_no_nan(name):
    assert scores(name, 0 * FEATURES, LABELS, 0 * TEST).isfinite().all()


@pytest.mark.parametrize("name", REFITTED)
def test_inference_mode_changes_nothing(name):
    with torch.inference_mode():
        found = scores(name, FEATURES.clone(), LABELS.clone(), TEST.clone())
    assert found.equal(scores(name, FEATURES, LABELS, TEST))


@pytest.mark.parametrize("name", REFITTED)
def test_a_class_without_features_keeps_its_mean_or_is_an_error(name):
    if name.startswith("nmc"):
        assert after_two_tasks(name).scores(TEST).equal(scores(name, FEATURES, LABELS, TEST))
    else:
        with pytest.raises(stabgap.StabgapError, match=r"no features of 2 of the 4 .*0, 1"):
            after_two_tasks(name)
    with pytest.raises(stabgap.StabgapError, match=f"the classifier {name} has no features of"):
        fitter(name).fit(FitData(*SECOND, 4))


def test_sdc_recovers_a_constant_drift_however_far_the_images_are():
    means, shift = doubles([[100.0] * 12, [0.0] * 12]), torch.linspace(-1, 1, 12).double()
    assert_close(semantic_drift(means, FEATURES, FEATURES + shift, 0.3), shift.expand(2, -1))


def test_sdc_follows_a_turn_of_the_features_that_stored_means_miss():
    turn = torch.matrix_exp(0.05 * (torch.ones(12, 12).triu() - torch.ones(12, 12).tril())).double()
    second, wanted = (SECOND[0] @ turn, SECOND[1]), scores("nmc", FEATURES, LABELS, TEST)
    drift = (SECOND[0], second[0])
    errors = [
        (after_two_tasks(name, second, drift, fit_on="stored").scores(TEST @ turn) - wanted).norm()
        for name in ("sdc", "nmc")
    ]
    assert errors[0] < errors[1] / 2


@pytest.mark.parametrize(("name", "plain"), [("sdc", "nmc"), ("ldc", "nmc_euclidean")])
def test_an_unchanged_backbone_moves_no_mean(name, plain):
    found = after_two_tasks(name, drift=(SECOND[0], SECOND[0])).scores(TEST)
    assert_close(found, scores(plain, FEATURES, LABELS, TEST))


def test_ldc_learns_the_features_that_a_network_has_grown():
    extra = torch.rand(12, 3, generator=torch.Generator().manual_seed(0)).double()
    grown = torch.cat([torch.eye(12).double(), extra], 1)
    now = SECOND[0] @ grown
    ldc = after_two_tasks("ldc", (now, SECOND[1]), (SECOND[0], now), strength=1e-12)
    wanted = scores("nmc_euclidean", FEATURES @ grown, LABELS, TEST @ grown)
    assert_close(ldc.scores(TEST @ grown), wanted)


def test_ldc_recovers_a_linear_drift_and_saves_it_only_at_the_tasks_end():
    change = torch.randn(12, 12, generator=torch.Generator().manual_seed(0)).double()
    second = (SECOND[0] @ change, SECOND[1])
    drift = (SECOND[0], second[0])
    ldc = after_two_tasks("ldc", second, drift, strength=1e-12)
    wanted = scores("nmc_euclidean", FEATURES @ change, LABELS, TEST @ change)
    assert_close(ldc.scores(TEST @ change), wanted)
    means = torch.stack([FEATURES[label == LABELS].mean(0) for label in range(4)])
    assert_close(ldc.state_dict()["means"], means[:2])
    ldc.end_task(FitData(*second, 4, drift))
    assert_close(ldc.state_dict()["means"], means @ change)


def test_ldcs_ridge_is_a_share_of_the_mean_square_and_pulls_towards_the_identity():
    before, now, identity = SECOND[0], SECOND[0].flip(1), torch.eye(12).double()
    ridge = 0.5 * before.square().sum(0).mean() * identity
    change = torch.linalg.solve(before.T @ before + ridge, before.T @ now + ridge)
    ldc = after_two_tasks("ldc", (now, SECOND[1]), (before, now), strength=0.5)
    old = torch.stack([FEATURES[label == LABELS].mean(0) for label in range(2)])
    assert_close(ldc.classifier.means[:2], old @ change)


def test_a_mean_over_tasks_weighs_each_by_its_share():
    features, labels = torch.tensor([[4.0], [8.0], [20.0]]), torch.zeros(3, dtype=torch.int64)
    parts = Parts(torch.tensor([0, 1, 1]), labels[:2], torch.tensor([0.75, 0.25]))
    (euclidean := fitter("nmc_euclidean")).fit(FitData(features, labels, 1, parts=parts))
    assert euclidean.classifier.means.tolist() == [[0.75 * 4 + 0.25 * 14]]
