"""`evaluation.classifiers` and `evaluation.metrics` in a spec."""

import hashlib
import re
from pathlib import Path

import pytest

import stabgap
from stabgap import registry
from stabgap.resolve.catalog import describe, plugin_digests
from stabgap.spec.parse import parse_value
from stabgap.testing import check_classifier
from support.inputs import refusal, resolved, runs

PAGE = (Path(__file__).parents[2] / "docs/classifiers.md").read_text("utf-8")
PLAIN = {"fit_on": "available", "layer": None, "weights": "live"}


def spec(entries, **more):
    return {"data": "digits", "evaluation.classifiers": parse_value(entries), **more}


def listed(entries, **more):
    return resolved(spec(entries, **more)).evaluation.classifiers


@pytest.mark.parametrize(
    ("entries", "wanted"),
    [
        ("[nmc_oracle, head, nmc]", ["nmc_oracle", "head", "nmc"]),
        ("[Head, NMC-Oracle]", ["head", "nmc_oracle"]),
        ("nmc", ["nmc"]),
        ("{name: nmc, fit_on: available, label: nmc}", ["nmc"]),
    ],
)
def test_the_first_three_stay_bare_names(entries, wanted):
    assert listed(entries) == wanted


def test_any_other_entry_is_stored_with_every_default_and_resolves_to_itself():
    entries = "[kNN, {Name: NMC, Fit-On: Seen, layer: '2', label: 2}, {name: head, weights: EMA}]"
    found = resolved(spec(entries, **{"evaluation.metrics": ["ECE", "loss"]}))
    assert found.evaluation.classifiers == [
        PLAIN | {"name": "knn", "label": "knn", "k": 20},
        PLAIN | {"name": "nmc", "label": "2", "fit_on": "seen", "layer": 2},
        PLAIN | {"name": "head", "label": "head", "fit_on": None, "weights": "ema"},
    ]
    assert found.evaluation.metrics == [{"name": "ece", "bins": 15}, "loss"]
    assert resolved(found.model_dump(mode="json")) == found


@pytest.mark.parametrize(
    ("entries", "field", "words"),
    [
        ("[]", "", "at least 1"),
        ("[head, HEAD]", "", "two entries have the label 'head'"),
        ("[nmc, {name: nmc, layer: 2}]", "", "two entries have the label 'nmc'"),
        ("[knn, {name: ridge, label: ' knn'}]", "", "two entries have the label 'knn'"),
        ("[fekam]", "", "did you mean fecam?"),
        ("[{knn: {k: 5}}]", "", "names no classifier"),
        ("[[head]]", "", "not allowed"),
        ("[{name: knn, kk: 5}]", ".knn.kk", "did you mean k?"),
        ("[{name: knn, k: true}]", ".knn.k", "should be a number"),
        ("[{name: knn, label: ''}]", ".knn.label", "1 to 100 printable"),
        ('[{name: knn, label: "a\\nb"}]', ".knn.label", "1 to 100 printable"),
        ("[{name: knn, fit_on: }]", ".knn.fit_on", "has no value"),
        ("[{name: nmc, layer: 0}]", ".nmc.layer", "greater than or equal to 1"),
        ("[{name: nmc, layer: 5}]", ".nmc.layer", "small has no stage 5; its last is 4"),
        ("[{name: head, layer: 2}]", ".head.layer", "the head is trained"),
        ("[{name: head, fit_on: seen}]", ".head.fit_on", "the head is trained"),
        ("[{name: nmc_oracle, fit_on: stored}]", ".nmc_oracle.fit_on", "should be 'seen'"),
        ("[{name: sdc, fit_on: seen}]", ".sdc.fit_on", "should be 'stored'"),
        ("[{name: logistic, iterations: 1e9}]", ".logistic.iterations", "equal to 1000"),
        (str([{"name": "knn", "label": n} for n in range(65)]), "", "limit of 64"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_entry_is_refused_at_submission(entries, field, words):
    found = refusal(spec(entries))
    assert found[0] == f"evaluation.classifiers{field}"
    assert words in found[1]


def test_a_bad_metric_is_refused():
    for metrics, words in ((["ece", "ECE"], "ece is repeated"), (["los"], "did you mean loss?")):
        field, message = refusal({"data": "digits", "evaluation.metrics": metrics})
        assert (field, words in message) == ("evaluation.metrics", True)


def test_without_a_memory_a_classifier_must_get_earlier_classes_from_somewhere():
    none = {"memory.total": 0}
    assert "write {name: knn, fit_on: stored}" in refusal(spec("[knn]", **none))[1]
    entries = "[nmc, nmc_euclidean, sdc, {name: knn, fit_on: stored}, {name: slda, fit_on: seen}]"
    assert len(listed(entries, **none)) == 5
    assert listed("[knn]", **none, **{"scenario.tasks": 1})


@pytest.mark.usefixtures("own_registry")
def test_plug_ins_are_in_the_catalog_and_among_a_runs_hashes():
    @stabgap.register("own")
    class Own(stabgap.Classifier):
        """Mine."""

        class Config(stabgap.Classifier.Config):
            seed: int = 3

    @stabgap.register("own")
    class OwnMetric(stabgap.Metric): ...

    digest = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:16]
    found = resolved(spec("[knn, {name: own, seed: 4}]", **{"evaluation.metrics": "own"}))
    assert found.evaluation.classifiers[1]["seed"] == 4
    assert plugin_digests(found) == {"classifier own": digest, "metric own": digest}
    mine = next(entry for entry in describe()["classifiers"] if entry["name"] == "own")
    assert (mine["summary"], list(mine["options"]), mine["plugin"]) == ("Mine.", ["seed"], digest)
    assert {"ece", "loss", "own"} <= {entry["name"] for entry in describe()["metrics"]}


def test_the_page_lists_every_built_in_with_its_options_and_their_defaults():
    catalog = describe()
    for entry in (e for e in catalog["classifiers"] + catalog["metrics"] if not e["plugin"]):
        (row,) = re.findall(rf"^\| `{entry['name']}` \|.*", PAGE, re.MULTILINE)
        stated = {k: parse_value(v) for k, v in re.findall(r"`(\w+): (\S+)`", row.split("|")[-2])}
        assert stated == {name: option["default"] for name, option in entry["options"].items()}


@pytest.mark.usefixtures("own_registry")
def test_the_pages_examples_work():
    for code in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(code, {"__name__": "page"})
    of_page = [e.name for e in registry.entries("classifier") if e.component.__module__ == "page"]
    assert [check_classifier(name) for name in of_page] == [None, None]
    examples = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
    assert examples
    assert all(map(runs, examples))
