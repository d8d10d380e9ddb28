"""EASE and SD-LoRA, against values worked out by hand or by plain layers."""

from copy import deepcopy
from math import exp

import pytest
import torch
import torch.nn.functional as F
from torch.func import functional_call
from torch.testing import assert_close

from stabgap.methods.ease import complete
from stabgap.nets.adapters.vit import vit_of
from support.tiny_runs import Run, changed, history


def test_ease_estimates_an_old_mean_from_the_classes_that_resemble_it():
    means = torch.zeros(4, 3, 2)  # the tasks have classes 0, then 1, then 2 and 3
    means[0, 0] = torch.tensor([3.0, 0])
    means[1, :2] = torch.tensor([[2.0, 0], [1, 0]])
    means[2] = torch.tensor([[0.0, 5], [0, 2], [10, 0]])
    means[3] = torch.tensor([[-1.0, 0], [4, 0], [0, 20]])
    known = means.clone()
    complete(means, [range(1), range(1, 2), range(2, 4)])

    def mixture(cosines, rows):
        return sum(exp(c) * torch.tensor(row) for c, row in zip(cosines, rows, strict=True)) / sum(
            map(exp, cosines)
        )

    known[0, 1] = mixture([1, 0, -1], [[1, 0], [0, 2], [4, 0]])
    known[0, 2] = mixture([0, -1], [[10, 0], [0, 20]])
    known[1, 2] = mixture([0, 1], [[10, 0], [0, 20]])
    assert_close(means, known)


def test_ease_scores_a_class_by_its_own_subspace_and_a_tenth_of_the_others_mean():
    run = history("ease")[0]
    head, features = run.net.head, run.task.features(run.task.data)
    rows, h = torch.cat(list(head.weights)).view(10, 3, 32), features.view(-1, 3, 32)
    for label, home in [(0, 0), (5, 1), (9, 2)]:
        cosines = F.cosine_similarity(h, rows[label], dim=2)
        others = (cosines.sum(1) - cosines[:, home]) / 2
        assert_close(head(features)[:, label], head.scale * (cosines[:, home] + 0.1 * others))
    labels = run.data.train.labels[run.task.data]
    assert_close(rows[9], h[labels == 9].mean(0))


def test_ease_trains_a_cosine_head_on_its_newest_adapters_alone():
    run = Run("ease").begin(2)
    batch, out = run.forward()
    newest = F.normalize(run.net.head.weights[1][:, 32:])
    expected = F.cross_entropy(F.normalize(out.features[:, 32:]) @ newest.T, batch.y - 4)
    assert_close(run.method.loss(batch, out)["ce"], expected)
    assert_close(out.features[:, 32:], vit_of(run.net)(batch.x.expand(-1, 3, -1, -1)))
    assert not run.net.train()(batch.x).features[:, :32].any()
    _, states = history("ease")
    assert not [name for name in changed(states[2, "end"], states[3, "end"]) if "extractor" in name]


def test_ease_embeds_by_its_earlier_adapters_only_once():
    run = history("ease")[0]
    net, x, passes = deepcopy(run.net).eval(), torch.randn(2, 3, 8, 8), []
    earlier, usual = net.extractor.plain()(x)[0], net.embed(x)[0]
    vit_of(net).patch_embed.register_forward_hook(lambda *_: passes.append(1))
    assert net.embed(x, earlier)[0].equal(usual)
    assert (len(passes), earlier.shape) == (1, (2, 64))


def test_sd_lora_has_the_weights_and_gradients_of_its_formula():
    run = Run("sd_lora", {"model.head_init": "random"})
    start = [block.attn.qkv.weight.detach().clone() for block in vit_of(run.net).blocks]
    method = run.begin(3).method
    assert method.magnitudes.tolist() == pytest.approx([0.8] * 3)
    with torch.no_grad():
        method.magnitudes.copy_(torch.tensor([0.5, 1.5, 2.0]))
        for adapter in method.adapters:
            adapter.up.normal_(std=0.1)
            adapter.after_update()

    def change(adapter, matrix):
        pairs = zip(adapter.ups, adapter.downs, strict=True)
        *old, (b, a) = [(up[matrix], down[matrix]) for up, down in pairs]
        directions = [b @ a / (b.norm() * a.norm()) for b, a in old]
        return sum(m * d for m, d in zip(method.magnitudes, [*directions, b @ a], strict=True))

    batch, out = run.forward()
    formula = {
        f"extractor.stages.0.blocks.{n}.attn.qkv.weight": start[n]
        + torch.cat([change(adapter, 0), torch.zeros(32, 32), change(adapter, 1)])
        for n, adapter in enumerate(method.adapters)
    }
    logits = functional_call(run.net, formula, (batch.x,)).logits
    assert_close(out.logits, logits)
    trained = [method.magnitudes, method.adapters[0].up, method.adapters[1].down]
    expected = torch.autograd.grad(F.cross_entropy(logits[:, 7:], batch.y - 7), trained)
    method.loss(batch, out)["ce"].backward()
    method.after_backward(batch, out)
    assert_close([parameter.grad for parameter in trained], list(expected))


def test_sd_lora_keeps_the_earlier_directions_and_rows_and_the_keys():
    _, states = history("sd_lora")
    before, after = states[2, "end"], states[3, "end"]
    moved = changed(before, after)
    qkv = [f"net.extractor.stages.0.blocks.{n}.attn.qkv.weight" for n in (0, 1)]
    assert sorted(name for name in moved if name.startswith("net.")) == qkv
    assert not [name for name in moved if ".ups." in name or ".downs." in name]
    assert after[qkv[0]][32:64].equal(before[qkv[0]][32:64])
    assert (after["magnitudes"] != 0.8).all()
