"""The pages on specs and data describe the product as it is."""

import re
from pathlib import Path

import pytest

from inputs.tools import refusal, resolved, runs
from stabgap import registry
from stabgap.data import decode, decoded, kept, loading, prescaled
from stabgap.spec import expand, parse, sections
from stabgap.spec.sections import SECTIONS, RunSpec

DOCS = Path(__file__).parents[2] / "docs"
SPEC, DATA, OWN, LOADING, PRETRAINED, SWITCHING = (
    (DOCS / f"{name}.md").read_text("utf-8")
    for name in ("spec", "data", "own-data", "loading", "pretrained", "switching")
)
EXAMPLES = re.findall(
    r"```yaml\n(.*?)```", SPEC + DATA + OWN + LOADING + PRETRAINED + SWITCHING, re.DOTALL
)


def rows(page, columns):
    """The table rows of that width that start with a name in backticks."""
    lines = (line.strip("| ").split(" | ") for line in page.splitlines() if line.startswith("| `"))
    return {cells[0].strip("`"): cells[1:] for cells in lines if len(cells) == columns}


def built_in(kind):
    return [entry for entry in registry.entries(kind) if entry.file is None]


def test_every_field_is_listed_with_its_default_and_no_other():
    models = [*SECTIONS.items()]
    models += [("data", entry.component.Config) for entry in built_in("dataset")]
    models += [("model", entry.component.Config) for entry in built_in("backbone")]
    models += [("scenario", entry.component.Config) for entry in built_in("scenario")]
    fields = {k: field for k, field in RunSpec.model_fields.items() if k not in SECTIONS}
    fields |= {f"{s}.{k}": field for s, model in models for k, field in model.model_fields.items()}
    listed = rows(SPEC, 3)
    assert set(listed) == {*fields, "variants", "sweep"}
    for key, field in fields.items():
        default = "required" if field.is_required() else field.default
        assert parse.parse_value(listed[key][0].strip("`")) == default, key


@pytest.mark.parametrize("entry", built_in("dataset"), ids=lambda entry: entry.name)
def test_every_data_set_is_listed_with_its_defaults(entry):
    assert f"`{entry.name}`" in (OWN if entry.component.needs_path else DATA)
    if entry.component.needs_path:
        return
    spec = resolved({"data": entry.name})
    data, (size, augment, statistics, order, backbone) = spec.data, rows(DATA, 6)[entry.name]
    assert int(size) == (data.size or entry.component.side)
    assert augment.startswith(f"`{data.augment}`" + f", pad {data.pad}" * bool(data.pad))
    statistics = statistics.replace("ImageNet's", "0.485, 0.456, 0.406; 0.229, 0.224, 0.225")
    assert [parse.parse_value(f"[{part}]") for part in statistics.split(";")] == [
        data.mean,
        data.std,
    ]
    assert (order, backbone) == (f"`{spec.scenario.class_order}`", f"`{spec.model.backbone}`")


@pytest.mark.parametrize("entry", built_in("backbone"), ids=lambda entry: entry.name)
def test_every_backbone_is_listed(entry):
    name = entry.name + "<name>" * entry.name.endswith("/")
    _, stages, pretrained, _ = rows(DATA.replace("| |", "| 1 |"), 5)[name]
    assert int(stages) == entry.component.stages
    assert (pretrained == "yes") == entry.component.can_be_pretrained


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_every_example_resolves(example):
    assert runs(example)


def test_the_sweep_example_gives_the_runs_that_the_page_says():
    found = runs(next(example for example in EXAMPLES if "variants:" in example))
    labels = [run.variant for run in found]
    assert f"{len(set(labels))} variants and {len(found)} runs" in SPEC
    assert f"`{labels[2]}`" in SPEC


def test_the_quoted_messages_and_limits_are_the_real_ones():
    for more in ({"memory.total": 50}, {"training.epoch": 1}):
        assert ": ".join(refusal({"data": "cifar100"} | more)) in SPEC
    limits = [f"{parse.MAX_BYTES >> 20} MiB", f"{parse.MAX_DEPTH} levels", f"{parse.MAX_VALUES:,}"]
    limits += [f"{expand.MAX_RUNS:,}", f"{expand.MAX_LABEL} bytes"]
    limits += [f"{expand.MAX_STORED >> 20} MiB", sections.MAX_ENTRIES]
    limits += [f"{sections.MAX_EPOCHS:,}", f"{sections.MAX_PASSES:,}"]
    (warning,) = expand.spec_warnings(parse.read(next(e for e in EXAMPLES if "slow:" in e)))
    assert f"{warning['field']}: {warning['message']}" in SPEC
    assert [limit for limit in limits if f"| {limit} |" not in SPEC] == []
    assert f"{decode.MAX_PIXELS:,} pixels" in OWN
    limits = [f"to {loading.HOLD_BYTES >> 30} GiB", f"Past {decoded.CACHE_BYTES >> 30} GiB"]
    limits += [f"{kept.KEEP_BYTES >> 30} GiB", f"quality {prescaled.QUALITY}"]
    assert [limit for limit in limits if limit not in LOADING] == []
