"""The manual's generated tables are those that the code gives."""

import runpy
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
regenerated = runpy.run_path(str(DOCS / "generate.py"))["regenerated"]


def test_every_page_is_current():
    pages = {file.name: file.read_text() for file in DOCS.glob("*.md")}
    outdated = [name for name, text in pages.items() if regenerated(text) != text]
    assert not outdated, "run python docs/generate.py"


@pytest.mark.parametrize(
    ("region", "row"),
    [
        ("options", "| `serve` | `--host` | `127.0.0.1` |"),
        ("settings", "| `STABGAP_MAX_RETRIES` | `5` |"),
        ("fields: training", "| `training.batch_size` | `128` |"),
        ("fields: top", "| `seeds` | `[0]` |"),
    ],
)
def test_a_region_is_replaced_and_the_rest_of_its_page_is_kept(region, row):
    page = regenerated(f"before\n<!-- generated: {region} -->\noutdated\n<!-- end -->\nafter\n")
    assert row in page and "outdated" not in page
    assert page.startswith("before\n") and page.endswith("<!-- end -->\nafter\n")
