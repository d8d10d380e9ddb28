"""A spec whose cost has no bound is refused before that cost is paid."""

import tracemalloc

import pytest

from stabgap.spec import expand
from support.inputs import refusal, resolved, runs

MOST = {
    "training.epochs": 100_000,
    "training.first_task_epochs": 100_000,
    "training.warmup_epochs": 100_000,
    "training.head_warmup_epochs": 100_000,
    "analysis_options.probe_epochs": 100_000,
    "analysis_options.cka_passes": 1000,
}
LONG = {"data": {"path": "x" * 500_000}}
MANY = list(range(1, 10_001))


@pytest.mark.parametrize("key", MOST)
def test_a_count_that_multiplies_the_cost_has_a_limit(key):
    assert resolved({"data": "digits", key: MOST[key]})
    field, message = refusal({"data": "digits", key: 100_000_000})
    assert (field, f"equal to {MOST[key]}." in message) == (key, True)


@pytest.mark.parametrize(
    "spec",
    [
        LONG | {"seeds": MANY},
        LONG | {"sweep": {"training.epochs": MANY}},
        LONG | {"variants": {str(n): {} for n in MANY}},
        {"sweep": {"data": [LONG["data"]]}, "seeds": MANY},
        {"variants": {"long": LONG}, "seeds": MANY},
        {f"training.key{n}": 0 for n in MANY} | {"variants": {str(n): {} for n in MANY}},
    ],
    ids=["seeds", "sweep", "variants", "swept", "in a variant", "many keys"],
)
def test_a_large_spec_of_many_runs_is_refused_before_it_is_copied(spec):
    tracemalloc.start()
    try:
        _, message = refusal(spec)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert "limit of 64 MiB an experiment" in message
    assert peak < 20 << 20


def test_the_defaults_that_are_filled_in_count_too():
    entries = [{"name": "slda", "label": n} for n in range(64)]
    spec = {"data": "digits", "evaluation.classifiers": entries, "seeds": MANY}
    assert expand.expand(spec)
    assert "limit of 64 MiB" in refusal(spec)[1]


def test_the_most_runs_of_a_usual_spec_fit():
    spec = {"data": "cifar100", "scenario.class_order": list(range(100)), "seeds": MANY}
    entries = ["head", "nmc", "nmc_oracle", "nmc_euclidean", "knn", "fecam", "slda", "ridge"]
    assert len(runs(spec | {"evaluation.classifiers": entries})) == 10_000


def test_a_grid_whose_size_could_not_be_printed_is_refused():
    grid = {f"method.key{n}": [0, 1, 2] for n in MANY}
    assert "past the limit of 10,000 runs" in refusal({"data": "digits", "sweep": grid})[1]
