"""The demo shows what it is there to show."""

import pytest

import stabgap
from stabgap.recipes import recipes
from stabgap.spec.parse import read
from support.tiny_runs import rows

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3, 4))]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_heads_gap_is_defined_and_plainly_larger_than_nmcs(seed):
    found = list(stabgap.train(read(recipes()["demo"].text) | {"seeds": [seed]}, device="cpu"))
    head, nmc, oracle = rows(found, "metrics", cadence="epoch", task=5, task_end=True)
    assert head["sg_tasks"] == nmc["sg_tasks"] == oracle["sg_tasks"] == 4
    assert head["sg"] > 0.2
    assert head["sg"] > 2 * max(nmc["sg"], oracle["sg"])
    assert head["acc"] > 0.8  # a gap that closes again, not plain forgetting
