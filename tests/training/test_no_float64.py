"""Runs on a stand-in for Apple's GPU, which has no float64. None of this has met a real one."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

from stabgap import registry, runtime
from stabgap.evaluation.analysis import cka, probe
from support.pretend_cuda import Card
from support.tiny_runs import Run, rows


@contextmanager
def borrowed_gpu():
    """Its tensors say that they are on torch's `meta` device."""
    card, autocast = Card(torch.device("meta"), has_float64=False), torch.autocast
    with (
        patch.object(runtime, "NO_FLOAT64", {"meta"}),
        patch.object(torch, "autocast", lambda _, *more, **named: autocast("cpu", *more, **named)),
        card.working(),
    ):
        yield card.device


def test_the_stand_in_refuses_float64_and_mixing_but_computes():
    with borrowed_gpu() as device:
        x = torch.tensor([1.0, 2.0], device=device)
        with pytest.raises(TypeError, match="no float64"):
            x.double()
        with pytest.raises(RuntimeError, match="mixes"):
            x + torch.ones(2)
        assert runtime.as_float64(x * x).tolist() == [1, 4]


def test_a_probe_in_pieces_is_the_whole_one_and_holds_one_piece_on_the_device(monkeypatch):
    torch.manual_seed(0)
    labels, queries = torch.arange(90) % 3, torch.randn(10, 4)
    features = torch.randn(90, 4) + labels[:, None]
    whole, sent, to = probe.logistic_scores(features, labels, 3, queries), [], torch.Tensor.to

    def noting(tensor, *where, **options):
        sent.append(tensor.numel())
        return to(tensor, *where, **options)

    monkeypatch.setattr(probe, "_PIECE", 160)
    with borrowed_gpu() as device:
        labels, queries = labels.to(device), queries.to(device)
        monkeypatch.setattr(torch.Tensor, "to", noting)
        pieces = probe.logistic_scores(features, labels, 3, queries).cpu()
    torch.testing.assert_close(pieces, whole, atol=0.01, rtol=0)
    assert max(sent) == 160


EVERY_CLASSIFIER = {
    "evaluation.classifiers": [e.name for e in registry.entries("classifier") if e.file is None],
    "evaluation.metrics": ["ece", "loss", "effective_rank", "dormant_units", "weight_norm"],
    "evaluation.explain": True,
    "evaluation.first_steps": 1,
}


@pytest.mark.parametrize(
    ("method", "settings"), [("finetune", EVERY_CLASSIFIER), ("gem", {}), ("agem", {})]
)
def test_a_run_gives_the_rows_that_it_gives_on_a_cpu(method, settings):
    settings = settings | {"training.epochs": 1}
    usual = Run(method, settings).through(2).events
    with borrowed_gpu() as device:
        found = Run(method, settings, device=device).through(2).events
    for table, column in (("metrics", "acc"), ("scalars", "value")):
        expected = [row[column] for row in rows(usual, table)]
        assert [row[column] for row in rows(found, table)] == pytest.approx(expected, rel=1e-3)


def test_cka_is_the_cpus():
    activations = torch.randn(6, 4)
    with borrowed_gpu() as device:
        torch.testing.assert_close(cka.gram(activations.to(device)), cka.gram(activations))
