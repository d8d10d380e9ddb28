"""Prompts for a frozen transformer: further input tokens, or further keys and values."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stabgap.nets.extractors import Extractor, Features
from stabgap.nets.net import Net
from stabgap.nets.vit import Steered


@dataclass(frozen=True)
class Prompts:
    """What each image of a batch is given."""

    tokens: Tensor | None = None
    """Images × tokens × width. They follow the class token, and the features are their mean."""
    prefixes: Sequence[Tensor] = ()
    """For each block from the first, images × 2 × rows × width: rows of keys, and of values."""


class Prompted(Steered):
    """Assign it to `net.extractor`. `prompter` maps queries, the unprompted features, to `Prompts`.

    An output's `maps` are the features and the queries.
    """

    def __init__(self, net: Net, prompter: nn.Module) -> None:
        super().__init__(net)
        self.prompter = prompter

    def plain(self) -> Extractor:
        return self._chain[0]

    def forward(self, x: Tensor, plain: Tensor | None = None) -> Features:
        vit, queries = self.vit, self.unsteered(x) if plain is None else plain
        prompts: Prompts = self.prompter(queries)
        with self.one_pass() as hooks:
            for number, prefix in enumerate(prompts.prefixes):
                hooks.enter_context(_prefixed(vit.blocks[number].attn, prefix))
            features = vit(x) if prompts.tokens is None else _with_tokens(vit, x, prompts.tokens)
        return self.pool(features), [features, queries]


def similarities(queries: Tensor, keys: Tensor) -> Tensor:
    """Images × keys: the cosines, in float32 under any precision, since they decide a choice."""
    return (F.normalize(queries, dim=1)[:, None] * F.normalize(keys, dim=1)).sum(2)


def _with_tokens(vit: Any, x: Tensor, tokens: Tensor) -> Tensor:
    if vit.pos_embed is not None and not vit.no_embed_class:
        tokens = tokens + vit.pos_embed[:, :1]

    def insert(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return torch.cat([inputs[0][:, :1], tokens, inputs[0][:, 1:]], 1)

    with vit.norm_pre.register_forward_pre_hook(insert):
        outputs = vit.forward_features(x)
    features: Tensor = vit.fc_norm(outputs[:, 1 : 1 + tokens.shape[1]].mean(1))
    return features


@contextmanager
def _prefixed(attention: Any, prefix: Tensor) -> Iterator[None]:
    """Blank tokens enter the layer, are given the prefix as keys and values, and are dropped."""
    keys, values = prefix.unbind(1)
    projected, rows = torch.cat([torch.zeros_like(keys), keys, values], 2), keys.shape[1]

    def pad(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return F.pad(inputs[0], (0, 0, rows, 0))

    def fill(_: nn.Module, __: object, output: Tensor) -> Tensor:
        return torch.cat([projected.to(output.dtype), output[:, rows:]], 1)

    with (
        attention.register_forward_pre_hook(pad),
        attention.qkv.register_forward_hook(fill),
        attention.register_forward_hook(lambda _, __, output: output[:, rows:]),
    ):
        yield
