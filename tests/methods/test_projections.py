"""A-GEM and GEM: the projections, and that a real step takes them."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from stabgap.errors import DivergedError
from stabgap.methods import agem, gem
from stabgap.methods.gradients import flat, gradient_of
from stabgap.training.optimizers import PhaseOptimizer, train_only
from support.tiny_runs import REFERENCE, Run, history, rows

GOLDEN = json.loads((REFERENCE / "projections.json").read_text())
PLAIN_SGD = {"training.momentum": 0, "training.weight_decay": 0, "training.epochs": 1}


def randoms(*shape, seed):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@pytest.mark.parametrize("case", GOLDEN["agem"])
def test_agem_matches_mammoth(case):
    found = agem.project(torch.tensor(case["gradient"]), torch.tensor(case["reference"]))
    assert found.tolist() == pytest.approx(case["result"], abs=1e-5)


@pytest.mark.parametrize("columns", [4, 1 << 20])
@pytest.mark.parametrize("case", GOLDEN["gem"])
def test_gem_matches_quadprog(case, columns, monkeypatch):
    monkeypatch.setattr(gem, "_COLUMNS", columns)
    gradient, old = torch.tensor(case["gradient"]), torch.tensor(case["task_gradients"])
    found = gem.project(gradient, old, case["margin"])
    assert found.tolist() == pytest.approx(case["result"], abs=1e-5)


def test_agem_never_opposes_the_reference_and_leaves_agreement_alone():
    for seed in range(20):
        gradient, reference = randoms(2, 9, seed=seed)
        found = agem.project(gradient, reference)
        assert found @ reference >= -1e-12
        assert found.equal(gradient) == (gradient @ reference >= 0)
    assert agem.project(gradient, 0 * reference).equal(gradient)


@pytest.mark.parametrize("margin", [0, 0.5])
def test_gem_opposes_no_task_by_more_than_its_ridge(margin):
    for seed in range(20):
        gradient, old = randoms(9, seed=seed), randoms(4, 9, seed=100 + seed)
        found = gem.project(gradient, old, margin)
        v = torch.linalg.lstsq(old.T, found - gradient).solution
        assert (old @ found >= -1e-3 * v - 1e-9).all()
        assert found.equal(gradient) or (v >= margin - 1e-9).all()


def test_gem_with_one_task_and_no_margin_is_agem():
    for seed in range(10):
        gradient, reference = randoms(2, 9, seed=seed)
        one = gem.project(gradient, reference[None], 0)
        torch.testing.assert_close(one, agem.project(gradient, reference), atol=2e-3, rtol=0)


def test_gem_bears_huge_gradients_that_are_parallel():
    reference = 1e12 * randoms(9, seed=0)
    found = gem.project(-reference, reference.expand(3, -1), 0)
    assert found.norm() < 1e-3 * reference.norm()


def test_a_diverging_gem_run_is_reported_as_one():
    with pytest.raises(DivergedError):
        run = Run("gem", {"training.epochs": 1}).through(1)
        run.net.head.weights[0].data.fill_(torch.inf)
        run.through(2)


@pytest.mark.parametrize(
    ("method", "options"),
    [("agem", {}), ("agem", {"method.stream_weight": 0.99}), ("gem", {"method.margin": 0.25})],
)
def test_a_step_follows_the_projected_gradient(method, options):
    # No BatchNorm, so that the test's own passes see what the step's do.
    mlp = {"model.backbone": "mlp", "model.width": None, "model.hidden": 16, "training.lr": 0.1}
    run = Run(method, PLAIN_SGD | mlp | options).begin(3)
    (phase,) = run.method.phases(run.task)
    batch = next(run.task.batches(phase.plan(np.random.default_rng(0))))
    weights, optimiser = list(run.net.parameters()), PhaseOptimizer("train", run.method, phase)
    train_only(run.method, weights)
    optimiser.begin_epoch(0)

    def slope(classes):
        chosen = torch.isin(batch.y, torch.tensor(classes))
        assert chosen.sum() == (32 if classes == run.task.new else 20 * len(classes))
        return gradient_of(
            run.net, F.cross_entropy(run.net(batch.x[chosen]).logits, batch.y[chosen]), weights
        )

    gradient, share = slope(run.task.new), options.get("method.stream_weight", 1)
    if method == "agem":
        gradient = share * gradient + (1 - share) * slope(run.task.old)
        expected = agem.project(gradient, slope(run.task.old))
    else:
        expected = gem.project(gradient, torch.stack([*map(slope, run.task.earlier)]), 0.25)
    assert (expected - gradient).norm() > 0.05 * gradient.norm()
    before = flat(weights).detach()
    run.step(phase, optimiser, batch)
    torch.testing.assert_close((before - flat(weights)) / 0.1, expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("method", ["agem", "gem"])
def test_exemplars_reach_neither_the_loss_nor_batchnorm(method):
    run, states = history(method)
    assert {row["term"] for row in rows(run.events, "losses")} == {"ce"}
    assert states[3, "end"]["net.extractor.stages.0.bn1.num_batches_tracked"] == run.place.step
    shares = rows(run.events, "scalars", name="projected")
    assert {row["task"] for row in shares} == {2, 3}
    assert 0 < max(row["value"] for row in shares) <= 1


@pytest.mark.parametrize(("method", "sizes"), [("agem", [32, 70]), ("gem", [32, 70, 60])])
def test_a_step_draws_at_most_the_reference_size(method, sizes):
    run = Run(method, {"method.reference_size": 70, "training.epochs": 1}).begin(3)
    (phase,) = run.method.phases(run.task)
    draw = phase.plan(np.random.default_rng(0))[0]
    assert list(draw.parts.values()) == sizes and len(set(draw.indices)) == sum(sizes)
    assert set(draw.indices[32:]) <= set(run.task.replay)
