"""The cheapest cells of the standard tables, trained in full."""

import os
from pathlib import Path

import pytest

import stabgap
from stabgap.data.sets.small import FashionMnist
from stabgap.recipes import recipes
from stabgap.recipes.tables import LEAST_TOLERANCE, published_tables
from stabgap.spec.parse import read
from stabgap.spec.rewrite import with_overrides
from support.inputs import runs
from support.tiny_runs import rows

pytestmark = pytest.mark.slow

MAMMOTH_ON_FASHION = 80.18
"""DER++ with 500 exemplars and the settings of Seq-MNIST, on Fashion-MNIST, by aimagelab/mammoth at
the tag neurips2020: the mean of five seeds, which range from 79.36 to 80.45."""


@pytest.fixture(scope="module")
def mnist():
    """MNIST is too large to ship, and no test downloads, so it runs where the data is at hand."""
    if not (folder := os.environ.get("TEST_MNIST")):
        pytest.skip("MNIST is not here; set TEST_MNIST to its folder")
    return Path(folder).resolve()


def accuracy(table, cell, *overrides):
    """Return the final accuracy of a cell's first seed, in %."""
    spec = with_overrides(
        read(recipes()[table].text), ["seeds=[0]", "data.download=false", *overrides]
    )
    (run,) = (run for run in runs(spec) if run.variant == cell)
    events = list(stabgap.train(run.spec.model_dump(mode="json"), device="cpu"))
    predictor = run.spec.evaluation.predictor or "head"
    return 100 * rows(events, "metrics", classifier=predictor)[-1]["acc"]


@pytest.mark.parametrize(
    ("table", "cell"),
    [
        ("table-seq-mnist", "er-500"),
        ("table-seq-mnist", "derpp-500"),
        ("table-split-mnist-task", "sgd"),
    ],
)
def test_a_cell_matches_its_published_figure(table, cell, mnist):
    ours = accuracy(table, cell, f"data.path={mnist}")
    assert published_tables()[table].cells[cell].verdict(ours) == "matches", ours


def test_derpp_matches_its_authors_code_on_fashion_mnist(need):
    need(FashionMnist.debian_folder.is_dir(), "Fashion-MNIST")
    ours = accuracy("table-seq-mnist", "derpp-500", "data.name=fashion_mnist")
    assert ours == pytest.approx(MAMMOTH_ON_FASHION, abs=LEAST_TOLERANCE)
