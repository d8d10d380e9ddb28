"""Training a batch that does not fit: by accumulation, or by activation checkpointing."""

import pytest
import torch

import stabgap
from stabgap.resolve.runs import resolve_one
from support.tiny_runs import MLP, Run, changed, history, tiny, weights

PIECES = {"training.micro_batch_size": 10}
RECOMPUTE = {"training.activation_checkpointing": True}


@pytest.mark.parametrize("method", ["podnet", "aanet", "dualprompt", "ease"])
def test_activation_checkpointing_gives_the_same_weights_and_statistics(method):
    expected = history(method)[1][2, "end"]
    torch.testing.assert_close(weights(Run(method, RECOMPUTE).through(2).method), expected)


@pytest.mark.parametrize(
    ("method", "settings"), [("derpp", MLP), ("l2p", {}), ("inflora", RECOMPUTE)]
)
def test_without_batchnorm_pieces_give_the_whole_batchs_weights(method, settings):
    settings = settings | {"training.optimizer": "sgd"}  # Adam magnifies rounding near zero
    whole, pieces = (Run(method, settings | more).through(2).net for more in ({}, PIECES))
    torch.testing.assert_close(weights(pieces), weights(whole), atol=2e-5, rtol=1e-4)


def test_batchnorm_normalises_each_piece_and_counts_it_once():
    run = Run(settings=PIECES).through(1)
    assert run.net.extractor.stages[0].bn1.num_batches_tracked == 4 * run.place.step
    assert changed(weights(run.method), history("finetune")[1][1, "end"])


@pytest.mark.parametrize(("saving", "most"), [(PIECES, 0.4), (RECOMPUTE, 0.7)], ids=str)
def test_a_pass_keeps_less_for_its_backward_pass(saving, most):
    def kept_bytes(settings):
        run, kept = Run(settings=settings).begin(1), {}

        def keep(tensor):
            if not isinstance(tensor, torch.nn.Parameter):
                kept[tensor.data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            run.method.training_pass(run.net, torch.randn(64, 1, 8, 8))
        return sum(tensor.nbytes for tensor in kept.values())

    assert kept_bytes(saving) < most * kept_bytes({})


def test_a_compiled_step_cannot_save_memory():
    with pytest.raises(stabgap.SpecError, match=r"cannot go with training\.compile"):
        resolve_one(tiny(settings=PIECES | {"training.compile": True}))
