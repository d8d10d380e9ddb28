"""Prompts, prefixes and adapters, each against the same sum written out."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import stabgap
from stabgap.nets.adapters import Adapted
from stabgap.nets.adapters.vit import Prompted, Prompts, check_vit, vit_of
from stabgap.resolve.runs import resolve_one
from support.minute import VIT
from support.tiny_runs import Run, tiny

X = torch.randn(3, 3, 8, 8, generator=torch.Generator().manual_seed(0))


class Given(nn.Module):
    def __init__(self, **prompts):
        super().__init__()
        self.prompts = Prompts(**prompts)

    def forward(self, queries):
        return self.prompts


@pytest.fixture
def net():
    return Run("finetune", VIT).net.eval()


def tokens_of(vit):
    return torch.cat([vit.cls_token.expand(3, -1, -1), vit.patch_embed(X)], 1) + vit.pos_embed


def test_prompt_tokens_follow_the_class_token_at_its_position_and_are_averaged(net):
    vit, prompts = vit_of(net), torch.randn(3, 2, 32)
    x = tokens_of(vit)
    x = torch.cat([x[:, :1], prompts + vit.pos_embed[:, :1], x[:, 1:]], 1)
    features, (_, queries) = Prompted(net, Given(tokens=prompts))(X)
    assert_close(features, vit.norm(vit.blocks(x))[:, 1:3].mean(1))
    assert_close(queries, vit(X))


def test_a_prefix_comes_before_the_projected_keys_and_values(net):
    vit, prefix = vit_of(net), torch.randn(3, 2, 4, 32)
    x, (first, second) = tokens_of(vit), vit.blocks
    q, k, v = first.attn.qkv(first.norm1(x)).chunk(3, 2)
    k, v = torch.cat([prefix[:, 0], k], 1), torch.cat([prefix[:, 1], v], 1)
    heads = zip(q.chunk(2, 2), k.chunk(2, 2), v.chunk(2, 2), strict=True)
    x = x + first.attn.proj(torch.cat([(a @ b.mT / 4).softmax(2) @ c for a, b, c in heads], 2))
    x = x + first.mlp(first.norm2(x))
    assert_close(Prompted(net, Given(prefixes=[prefix]))(X)[0], vit.norm(second(x))[:, 0])


def test_an_adapter_stands_beside_the_mlp_and_changes_nothing_when_new(net):
    vit, adapted = vit_of(net), Adapted(net, 4).eval()
    assert adapted(X)[0].equal(vit(X))
    x = tokens_of(vit)
    for block, adapter in zip(vit.blocks, adapted.adapters, strict=True):
        nn.init.normal_(adapter.up.weight)
        x = x + block.attn(block.norm1(x))
        x = x + block.mlp(block.norm2(x)) + 0.1 * adapter.up(F.relu(adapter.down(x)))
    assert_close(adapted(X)[0], vit.norm(x)[:, 0])


def test_a_pass_that_fails_leaves_the_transformer_as_it_was(net):
    before = net.features([X])
    too_narrow = Given(prefixes=[torch.zeros(3, 2, 1, 32), torch.zeros(3, 2, 1, 5)])
    with pytest.raises(RuntimeError):
        Prompted(net, too_narrow)(X)
    assert net.features([X]).equal(before)


@pytest.mark.parametrize(
    ("backbone", "width"),
    [
        ("timm/vit_base_patch16_224.augreg_in21k", 768),
        ("timm/test_vit2", None),  # no class token
        ("timm/deit_tiny_distilled_patch16_224", None),
        ("timm/test_resnet", None),
        ("resnet18", None),
    ],
)
def test_only_a_plain_vit_is_accepted(backbone, width):
    spec = resolve_one(tiny("finetune", VIT | {"model.backbone": backbone}))
    if width:
        assert check_vit(spec, 12) == width
    else:
        with pytest.raises(stabgap.SpecError, match=f"{backbone} is not one; use timm/vit_base"):
            check_vit(spec)
