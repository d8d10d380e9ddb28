"""Methods, scenarios, classifiers, analyses, resumes and exports, on vectors and on text."""

import numpy as np
import pandas as pd
import pytest

import stabgap
from stabgap import registry
from stabgap.resolve.runs import resolve_one
from stabgap.spec.keys import nest
from support.encoders import sentences, write_csv
from support.tiny_runs import METHODS, SHORT_PHASES, artifacts, attempt, messages, rows, tables

PAIRS = sentences(10)
VECTORS = np.random.default_rng(0).normal(size=(40, 5)) + 4 * np.eye(5)[np.arange(40) // 10] + 50
ON_VITS = {"aper", "coda_prompt", "dualprompt", "ease", "inflora", "l2p", "sd_lora"}
ON_STAGES = {"aanet", "afc", "pder", "podnet"}
REFUSED = {"mlp": ON_VITS | {"pass"}, "text": ON_VITS | ON_STAGES | {"pass"}}
REFUSED["none"] = REFUSED["text"]
OPTIONS = {"pder": {"method.branch_point": 2}, "ranpac": {"method.projection": 32}}
OPTIONS |= {name: {"method.later_epochs": 1} for name in ("exploit", "fetril")}


@pytest.fixture(scope="module")
def spec_for(tmp_path_factory, tiny_bert):
    """Makes a spec of `text`, or of vectors under the backbone `mlp` or `none`."""
    folder, domains = tmp_path_factory.mktemp("inputs"), ["east", "west"] * 20
    labelled = [(label, domain) for (_, label), domain in zip(PAIRS, domains, strict=True)]
    for name, header, inputs in (
        ("texts.csv", ["text"], [[sentence] for sentence, _ in PAIRS]),
        ("vectors.csv", "abcde", VECTORS.tolist()),
    ):
        table = [[*x, *rest] for x, rest in zip(inputs, labelled, strict=True)]
        write_csv(folder / name, [*header, "label", "domain"], table)
    vectors = {"data.path": str(folder / "vectors.csv")}
    kinds = {
        "text": {"data.path": str(folder / "texts.csv"), "model.backbone": str(tiny_bert)},
        "mlp": vectors | {"model.backbone": "mlp", "model.hidden": 8},
        "none": vectors | {"model.backbone": "none"},
    }
    usual = {"scenario.tasks": 2, "training.epochs": 1, "training.batch_size": 8}
    usual |= {"resources.cpus": 1, "resources.gpus": 0}

    def spec(kind, settings):
        keys = usual | kinds[kind] | settings
        return nest({key: value for key, value in keys.items() if value is not None})

    return spec


@pytest.mark.parametrize("kind", REFUSED)
@pytest.mark.parametrize("method", METHODS)
def test_each_method_trains_or_is_refused_at_submission(spec_for, kind, method):
    options = {} if method in {*ON_VITS, "ranpac"} else SHORT_PHASES.get(method, {})
    options = {key: value for key, value in options.items() if key.startswith("method.")}
    spec = spec_for(kind, {"method.name": method} | options | OPTIONS.get(method, {}))
    if method in REFUSED[kind]:
        with pytest.raises(stabgap.SpecError, match=method):
            resolve_one(spec)
        return
    found = list(stabgap.train(spec))
    assert found[-1].kind == "finished"
    assert rows(found, "metrics", task=2, classifier="head")
    assert "image" not in " ".join(messages(found))


@pytest.mark.parametrize("kind", ["mlp", "text"])
@pytest.mark.parametrize(
    "settings",
    [
        {"scenario.name": "task"},
        {"scenario.name": "domain", "scenario.domains": "all", "scenario.tasks": None},
        {"scenario.name": "homogeneous"},
        {"scenario.name": "blurry"},
        {"training.online": True, "method.name": "er"},
        {"memory.per_class": 2, "memory.selection": "herding"},
    ],
    ids=lambda settings: str(next(iter(settings.values()))),
)
def test_scenarios_and_memories_that_need_no_pixels_work(spec_for, kind, settings):
    found = list(stabgap.train(spec_for(kind, settings)))
    assert {row["task"] for row in rows(found, "metrics")} == {1, 2}


@pytest.mark.parametrize("kind", ["mlp", "text"])
def test_every_classifier_layer_and_analysis_gives_rows(spec_for, kind, tmp_path):
    built_in = [entry.name for entry in registry.entries("classifier") if entry.file is None]
    classifiers = [*built_in, {"name": "nmc", "layer": 1, "label": "first"}]
    classifiers += [{"name": "head", "weights": "ema", "label": "averaged"}]
    settings = {"evaluation.classifiers": classifiers, "analysis": ["probe", "cka", "tsne"]}
    found = attempt(spec_for(kind, settings), artifacts=str(tmp_path))
    assert len({row["classifier"] for row in rows(found, "metrics")}) == len(classifiers)
    assert rows(found, "probes") and rows(found, "tsne")
    same = rows(found, "cka", task=1)
    assert [row["cka"] for row in same] == pytest.approx([1, 1])
    assert kind != "text" or [row["layer"] for row in same] == ["blocks.1", "blocks.2"]
    too_deep = {"evaluation.classifiers": [{"name": "nmc", "layer": 3}]}
    with pytest.raises(stabgap.SpecError, match="its last is 2"):
        resolve_one(spec_for(kind, too_deep))


@pytest.mark.parametrize("kind", REFUSED)
def test_a_fall_is_explained(spec_for, kind):
    found = list(stabgap.train(spec_for(kind, {"evaluation.explain": True, "training.lr": 0.01})))
    parts = rows(found, "drop_parts")
    assert {row["view"] for row in parts} == {"repair", "cause"}
    # No backbone here normalises by batch, and one has no weights either.
    unchanging = ("statistics", "weights", "features") if kind == "none" else ("statistics",)
    assert {row["value"] for row in parts if row["part"] in unchanging} == {0}


@pytest.mark.parametrize("saving", [{"micro_batch_size": 4}, {"activation_checkpointing": True}])
def test_an_encoder_trains_with_less_memory(spec_for, saving):
    settings = {f"training.{key}": value for key, value in saving.items()}
    assert rows(list(stabgap.train(spec_for("text", settings))), "losses", task=2)


@pytest.mark.parametrize("kind", ["mlp", "text"])
def test_a_resumed_run_equals_an_unbroken_one(spec_for, kind, tmp_path):
    spec = spec_for(kind, {"training.epochs": 2, "training.checkpoint_seconds": 0})
    whole = attempt(spec, artifacts=str(tmp_path))
    saved = next(a for a in artifacts(whole, "checkpoint") if (a["task"], a["epoch"]) == (2, 1))
    resumed = attempt(spec, artifacts=str(tmp_path), checkpoints=[saved["path"]])
    for name, table in tables(resumed).items():
        assert table and table == tables(whole)[name][-len(table) :]
    assert artifacts(resumed, "weights")[-1]["path"] == artifacts(whole, "weights")[-1]["path"]


@pytest.mark.parametrize("kind", REFUSED)
def test_an_exported_model_predicts_from_raw_examples(spec_for, kind, tmp_path):
    settings = {"training.epochs": 3, "training.lr": 0.01}
    found = list(stabgap.train(spec_for(kind, settings), artifacts=tmp_path))
    model = stabgap.load(tmp_path / artifacts(found, "weights")[-1]["path"])
    examples = [sentence for sentence, _ in PAIRS] if kind == "text" else VECTORS
    predicted = model.predict(examples, "nmc")
    assert np.mean(np.array(predicted) == [label for _, label in PAIRS]) > 0.75
    assert model.predict(examples[0], "nmc") == predicted[:1]
    assert model.predict([]) == []
    with pytest.raises(stabgap.DataError, match="this model takes"):
        model.predict([[1.0, 2.0]])
    with pytest.raises(stabgap.DataError, match="this model takes"):
        model.predict(pd.DataFrame({"text": ["my card"]}))
    if kind != "text":
        frame = pd.DataFrame(VECTORS, columns=list("abcde"))
        assert model.predict(frame[list("edcba")].assign(label=0), "nmc") == predicted
