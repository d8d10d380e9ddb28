"""Runs on a stand-in for Apple's GPU, which has no float64. None of this has met a real one."""

import pytest
import torch

from science.borrowed import borrowed_gpu
from stabgap import float64
from stabgap.analysis import probe


def test_the_stand_in_refuses_float64_and_mixing_but_computes():
    with borrowed_gpu() as device:
        x = torch.tensor([1.0, 2.0], device=device)
        with pytest.raises(TypeError, match="no float64"):
            x.double()
        with pytest.raises(RuntimeError, match="mixes"):
            x + torch.ones(2)
        assert float64.of(x * x).tolist() == [1, 4]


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
