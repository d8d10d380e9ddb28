"""The pages on data describe the product as it is."""

import re
from pathlib import Path

import pytest

from stabgap import registry
from stabgap.data import cache
from stabgap.data.images import cached, decoding, loading
from stabgap.data.kinds import kind_of
from stabgap.spec import extends, parse
from support.encoders import tiny_bert, tiny_hub  # noqa: F401
from support.inputs import resolved, runs

pytestmark = pytest.mark.usefixtures("tiny_hub")
DOCS = Path(__file__).parents[2] / "docs"
DATA, USERS_DATA, TEXT = (
    (DOCS / f"{name}.md").read_text("utf-8") for name in ("data", "own-data", "text-and-vectors")
)
EXAMPLES = re.findall(r"```yaml\n(.*?)```", DATA + USERS_DATA + TEXT, re.DOTALL)


def rows(page, columns):
    """The table rows of that width that start with a name in backticks."""
    lines = (line.strip("| ").split(" | ") for line in page.splitlines() if line.startswith("| `"))
    return {cells[0].strip("`"): cells[1:] for cells in lines if len(cells) == columns}


def built_in(kind):
    return [entry for entry in registry.entries(kind) if entry.file is None]


@pytest.mark.parametrize("entry", built_in("dataset"), ids=lambda entry: entry.name)
def test_every_data_set_is_listed_with_its_defaults(entry):
    assert f"`{entry.name}`" in (USERS_DATA if entry.component.needs_path else DATA)
    if entry.component.needs_path:
        return
    spec = resolved({"data": entry.name})
    if not kind_of(spec.data).has_pixels:
        classes, tasks, *_ = rows(TEXT, 5)[entry.name]
        assert (int(classes), int(tasks)) == (entry.component.classes, spec.scenario.tasks)
        return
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
    assert runs(extends.load(example))


def test_the_quoted_limits_are_the_real_ones():
    assert f"{decoding.MAX_PIXELS:,} pixels" in USERS_DATA
    assert f"to {loading.HOLD_BYTES >> 30} GiB" in USERS_DATA
    assert f"quality {cached.QUALITY}" in USERS_DATA
    assert f"is {cache.DEFAULT_GB} by default" in USERS_DATA
