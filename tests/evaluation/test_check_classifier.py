"""`check_classifier` passes every built-in, and names each fault of a plug-in."""

import pytest
import torch

import stabgap
from evaluation.fitting import blobs, fitter
from stabgap import registry
from stabgap.evaluation.classifiers.base import FitData
from stabgap.testing import check_classifier

pytestmark = pytest.mark.usefixtures("own_registry")
BUILT_IN = [entry.name for entry in registry.entries("classifier") if entry.file is None]


class Median(stabgap.Classifier):
    def fit(self, features, labels, classes):
        self.centres = torch.stack([features[labels == c].median(0).values for c in range(classes)])

    def scores(self, features):
        return -torch.cdist(features, self.centres)


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_passes(name):
    assert check_classifier(name) is None


@pytest.mark.parametrize("fit_on", ["available", "seen", "stored"])
def test_a_plug_in_needs_no_code_for_any_fit_on(fit_on):
    assert check_classifier(stabgap.register("median")(Median), {"fit_on": fit_on}) is None


def test_scores_may_be_an_array():
    @stabgap.register("array")
    class Array(Median):
        def scores(self, features):
            return super().scores(features).numpy()

    assert check_classifier(Array) is None


class Labels(Median):
    def scores(self, features):
        return super().scores(features).argmax(1)


class Nested(Median):
    def scores(self, features):
        return super().scores(features).tolist()


class NotANumber(Median):
    def scores(self, features):
        return super().scores(features).sqrt()


class Distances(Median):
    def scores(self, features):
        return -super().scores(features)


class Transductive(Median):
    def scores(self, features):
        scores = super().scores(features)
        return scores - scores.mean(0)


class Accumulating(Median):
    calls = 0

    def fit(self, features, labels, classes):
        self.calls += 1
        super().fit(features + self.calls / 100, labels, classes)


class Unsaved(Median):
    tasks = 0

    def end_task(self, features, labels, classes):
        self.tasks += 1

    def scores(self, features):
        return super().scores(features) + self.tasks


class SilentZero(Median):
    keeps_classes = True

    def fit(self, features, labels, classes):
        means = [features[labels == c].mean(0) for c in range(classes)]
        self.centres = torch.stack(means).nan_to_num(100)


FAULTS = {
    Labels: r"gives shape \(40,\); it must give a tensor of shape \(40, 4\)",
    Nested: "list",
    NotANumber: "no NaN",
    Distances: "does not learn.*highest score must win",
    Transductive: "depend on the others in its batch",
    Accumulating: "an earlier evaluation changes",
    Unsaved: "a resume in task 2 changes",
    SilentZero: "in task 2 it gets 0% of class 0",
}


@pytest.mark.parametrize("faulty", FAULTS)
def test_a_fault_is_named(faulty):
    with pytest.raises(AssertionError, match=FAULTS[faulty]):
        check_classifier(stabgap.register("faulty")(faulty))


def test_an_unregistered_class_is_refused():
    with pytest.raises(stabgap.StabgapError, match="not a registered classifier"):
        check_classifier(Median)


def test_state_that_no_checkpoint_can_hold_is_refused():
    @stabgap.register("listing")
    class Listing(Median):
        def end_task(self, features, labels, classes):
            self.state["sizes"] = [classes]

    with pytest.raises(stabgap.StabgapError, match="keeps 'sizes' in `state`"):
        check_classifier(Listing)


def test_a_plug_in_can_change_neither_the_features_nor_the_random_state():
    @stabgap.register("careless")
    class Careless(Median):
        def fit(self, features, labels, classes):
            super().fit(features.add_(torch.rand_like(features)), labels, classes)

    features, labels = blobs([5, 5])
    found = []
    with torch.random.fork_rng([]):
        for seed in (1, 2):
            state, careless = torch.manual_seed(seed).get_state(), fitter("careless")
            careless.fit(FitData(features, labels, 2))
            found.append(careless.scores(features))
            assert torch.get_rng_state().equal(state)
    assert features.equal(blobs([5, 5])[0])
    assert found[0].equal(found[1])
