"""The page on specs says what the code does."""

import re
from pathlib import Path

import pytest

from stabgap.spec import expand, parse, schema
from stabgap.spec.extends import load
from support.inputs import refusal, runs

DOCS = Path(__file__).parents[2] / "docs"
SPEC, GLOSSARY = ((DOCS / f"{name}.md").read_text("utf-8") for name in ("spec", "glossary"))
EXAMPLES = re.findall(r"```yaml\n(.*?)```", SPEC + GLOSSARY, re.DOTALL)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_every_example_resolves(example):
    assert runs(load(example))


def test_every_section_has_its_table_of_fields():
    assert re.findall(r"generated: fields: (\w+)", SPEC) == ["top", *schema.SECTIONS]


def test_the_sweep_example_gives_the_runs_that_the_page_says():
    found = runs(next(example for example in EXAMPLES if "sweep:" in example))
    labels = [run.variant for run in found]
    assert f"{len(set(labels))} variants and {len(found)} runs" in SPEC
    assert f"`{labels[2]}`" in SPEC


def test_the_example_of_merging_keeps_what_the_page_says():
    rare, deep, scratch = (run.spec for run in runs(next(e for e in EXAMPLES if "rare:" in e)))
    assert (rare.evaluation.split, rare.evaluation.every_epochs) == ("validation", 2)
    assert (deep.model.backbone, deep.model.pretrained) == ("resnet50", True)
    assert scratch.model.pretrained is False


def test_the_quoted_messages_and_limits_are_the_real_ones():
    for more in ({"memory.total": 50}, {"training.epoch": 1}):
        assert ": ".join(refusal({"data": "cifar100"} | more)) in SPEC
    limits = [f"{parse.MAX_BYTES >> 20} MiB", f"{parse.MAX_DEPTH} levels", f"{parse.MAX_VALUES:,}"]
    limits += [f"{expand.MAX_RUNS:,}", f"{expand.MAX_LABEL} bytes"]
    limits += [f"{expand.MAX_STORED >> 20} MiB", schema.MAX_ENTRIES]
    limits += [f"{schema.MAX_EPOCHS:,}", f"{schema.MAX_PASSES:,}"]
    assert [limit for limit in limits if f"| {limit} |" not in SPEC] == []
