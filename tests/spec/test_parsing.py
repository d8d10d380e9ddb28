"""Specs as people type and save them, and the limits on a spec."""

import codecs
import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stabgap import SpecError
from stabgap.errors import DivergedError
from stabgap.spec.parse import MAX_BYTES, read
from stabgap.spec.schema import SECTIONS
from support.inputs import refusal, resolved, runs

TEXT = "name: café\ndata: digits\ntraining:\n  lr: 0.001\n"
DOCUMENT = {"name": "café", "data": "digits", "training": {"lr": 0.001}}
SAVED = {
    "utf-8": TEXT.encode(),
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "utf-16 unmarked": TEXT.encode("utf-16-le"),
    "no-break spaces": TEXT.replace(" ", "\xa0").encode(),
    "exponent": TEXT.replace("0.001", "1e-3").encode(),
    "document markers": f"---\n# a note\n{TEXT}...\n".encode(),
    "json": json.dumps(DOCUMENT).encode(),
    "json with tabs": json.dumps(DOCUMENT, indent="\t").encode("utf-8-sig"),
    "json in utf-16": json.dumps(DOCUMENT, ensure_ascii=False).encode("utf-16"),
    "json with a last comma": json.dumps(DOCUMENT).replace("}}", "},}").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(form, tmp_path):
    (file := tmp_path / "spec.yaml").write_bytes(SAVED[form])
    assert read(file) == read(str(file)) == read(SAVED[form]) == DOCUMENT


@pytest.mark.slow
def test_the_command_line_and_the_rest_api_read_specs_alike(sqlite_service, tmp_path):
    typed = "Data: CIFAR-100\r\nMethod: LwF\r\nModel: ResNet18\r\nseed: 3\r\ntraining.lr: 1e-3\r\n"
    for raw in (typed.encode("utf-16"), typed.encode("utf-8-sig")):
        (file := tmp_path / "spec.yaml").write_bytes(raw)
        posted = sqlite_service.http.post("/v1/experiments?dry_run=true", content=raw).json()
        assert posted == json.loads(
            sqlite_service.cli("submit", file, "--dry-run", "--json").stdout
        )
        assert posted["runs"][0]["spec"] == resolved(raw).model_dump(mode="json")
    file.write_text(repeated := "data: digits\ndata: mnist\n")
    refused = sqlite_service.http.post("/v1/experiments", content=repeated)
    command = sqlite_service.cli("submit", file)
    assert (refused.status_code, command.returncode) == (422, 1)
    assert "repeated on line 2" in refused.text
    assert "repeated on line 2" in command.stderr


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("Method: LwF", "method: lwf"),
        ("method: DER++", "method: derpp"),
        ("method: SS-IL", "method: ssil"),
        ("model: ResNet18", "model: resnet18"),
        ("model: {Backbone: ResNet-18}", "model: resnet18"),
        ("model: MobileNetV2", "model: mobilenet_v2"),
        ("model: {pretrained: no}", "model: {pretrained: false}"),
        ("model: {pretrained: yes}", "model: {pretrained: true}"),
        ("seed: 3", "seeds: [3]"),
        (
            "training: {Batch-Size: 64, optimizer: AdamW}",
            "training: {batch_size: 64, optimizer: adamw}",
        ),
        ("training: {lr: '0.1', epochs: 5.0}", "training: {lr: 0.1, epochs: 5}"),
        ("training: {epochs: 010, lr: .5}", "training: {epochs: 10, lr: 0.5}"),
        ("training.epochs: 3", "training: {epochs: 3}"),
        ("memory: {total: 2_000}", "memory: {total: 2000}"),
        ("memory: {total: 2e3}", "memory: {total: 2000}"),
        ("evaluation: {classifiers: NMC}", "evaluation: {classifiers: [nmc]}"),
        ("scenario: {class_order: iCaRL}", "scenario: {class_order: icarl}"),
        ("analysis:\ntraining:", "analysis: []"),
    ],
)
def test_spellings_resolve_alike(typed, plain):
    assert resolved(f"data: CIFAR-100\n{typed}") == resolved(f"data: cifar100\n{plain}")


@pytest.mark.parametrize("word", ["2024_01", "007", "2024-01-31", "no", "12:30", "Table-2", "2024"])
def test_names_tags_and_paths_are_kept_as_typed(word):
    spec = resolved(f"name: {word}\ntags: {word}\ndata:\n  path: {word}")
    assert (spec.name, spec.tags, spec.data.path) == (word, [word], word)


def test_a_quoted_size_brings_the_same_defaults():
    assert resolved("data: {name: imagenet, size: '112'}").data.resize == 128


def test_anchors_and_merges_work():
    text = (
        "data: digits\nvariants:\n  a: &a {method: lwf, training.lr: 1}\n  b: {<<: *a, method: ewc}"
    )
    assert [(r.spec.method.name, r.spec.training.lr) for r in runs(text)] == [
        ("lwf", 1),
        ("ewc", 1),
    ]


def test_a_notebook_may_pass_numpy_values_and_ranges():
    spec = {"data": "digits", "seeds": range(2), "sweep": {"training.lr": np.array([0.5, 1])}}
    assert len(runs(spec)) == 4


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("data: digits\ndata: mnist", "repeated on line 2"),
        ("data: digits\ntraining:\n  lr: 1\n  lr: 2", "repeated on line 4"),
        ('{"data": "digits", "data": "mnist"}', "repeated"),
        ("data: digits\nData: mnist", "repeated"),
        ("data: digits\nseed: 1\nseeds: [2]", "repeated"),
        ("data: digits\ntraining:\n\tlr: 1", "indent with spaces"),
        ("```yaml\ndata: digits\n```", "remove the ``` lines"),
        ('// mine\n{\n  "data": "digits"\n}', "start comments with #"),
        ("data: [digits", "not valid JSON or YAML at line 1"),
        ("data: digits\n---\ndata: mnist", "another document"),
        ("data: digits\nname: café".encode("cp1252"), "line 2 is not UTF-8"),
        ("", "the shortest is `data: digits`"),
        ("- data: digits", "a spec is a mapping"),
        ("data: digits\n[a]: 1", "a key on line 2 is a list"),
        ("data: !!python/name:os.getcwd ''", "could not determine a constructor"),
        ("data: !!binary aGk=", "plain values"),
        ('{"data": "digits", "name": "a\\u0000"}', "NUL"),
        ("missing.yaml", "cannot read the spec missing.yaml"),
    ],
)
def test_an_unreadable_or_ambiguous_spec_is_refused_with_the_cause(spec, words):
    assert words in refusal(spec)[1]


def _aliases(first, later):
    levels = [f"k{n}: &k{n} {later(f'*k{n - 1}')}" for n in range(1, 12)]
    return "\n".join([f"k0: &k0 {first}", *levels])


LIMITS = {
    "bytes": ("data: digits\n#" + "x" * MAX_BYTES, "1,048,576 bytes"),
    "deep json": ('{"data":' + "[" * 100_000 + "]" * 100_000 + "}", "16 levels"),
    "deep yaml": ("data: " + "[" * 100_000, "16 levels"),
    "just too deep": ("data: " + "[" * 16 + "1" + "]" * 16, "16 levels"),
    "an alias of itself": ("data: &a [*a]", "16 levels"),
    "aliases": (_aliases("[0]", lambda alias: f"[{', '.join([alias] * 9)}]"), "200,000 values"),
    "merges": (_aliases("{a: 1}", lambda alias: f"{{<<: [{', '.join([alias] * 9)}]}}"), "unknown"),
    "grid": (
        {"data": "digits", "sweep": {f"training.{k}": range(1, 1001) for k in ("lr", "epochs")}},
        "1,000,000 runs exceed the limit of 10,000",
    ),
    "seeds × grid": (
        {"data": "digits", "seeds": range(5001), "sweep": {"training.lr": [1, 2]}},
        "10,002 runs",
    ),
}


@pytest.mark.parametrize("limit", LIMITS)
def test_a_spec_past_a_limit_is_refused(limit):
    spec, words = LIMITS[limit]
    assert words in refusal(spec)[1]


def test_the_largest_experiment_is_accepted():
    assert (
        len(runs({"data": "digits", "seeds": range(2500), "sweep": {"priority": range(4)}}))
        == 10_000
    )


KEYS = [f"{section}.{name}" for section, model in SECTIONS.items() for name in model.model_fields]
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
VALUES = st.recursive(
    SCALARS | st.sampled_from([0, 1, 2, 5, "digits", "npz", "lwf", "all", "resnet18"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=4,
)
TOP = [*KEYS, *SECTIONS, "variants", "sweep", "seeds", "tags", "name", "analysis"]


@given(st.lists(st.tuples(st.sampled_from(TOP), VALUES), min_size=8, max_size=8))
def test_any_value_anywhere_is_refused_or_resolves_to_a_spec_that_resolves_to_itself(pairs):
    for key, value in pairs:
        try:
            found = runs({"data": "digits"} | {key: value})
        except SpecError as error:
            assert str(error)
            continue
        assert resolved(found[0].spec.model_dump(mode="json")) == found[0].spec


@pytest.mark.parametrize("error", [SpecError("a", "b", ("c", "d")), DivergedError("x", 2, 7)])
def test_errors_survive_the_trip_between_processes(error):
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
