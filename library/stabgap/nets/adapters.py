"""AdaptFormer's adapters (Chen et al., 2022): a thin branch beside each block's MLP."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from stabgap.nets.extractors import Extractor, Features
from stabgap.nets.net import Net
from stabgap.nets.vit import Steered

_SCALE = 0.1
_DROPOUT = 0.1


class Adapter(nn.Module):
    def __init__(self, outer: int, inner: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(outer, inner), nn.Linear(inner, outer)
        self.dropout = nn.Dropout(_DROPOUT)
        for parameter in (self.down.bias, self.up.weight, self.up.bias):
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = self.up(self.dropout(self.down(x).relu()))
        return _SCALE * change

    @contextmanager
    def beside_mlp(self, block: Any) -> Iterator[None]:
        entering: list[Tensor] = []
        with (
            block.norm2.register_forward_pre_hook(lambda _, inputs: entering.extend(inputs)),
            block.register_forward_hook(lambda _, __, output: output + self(entering.pop())),
        ):
            yield


class Adapted(Steered):
    """Assign it to `net.extractor`, and train its `adapters`. New ones change no feature."""

    def __init__(self, net: Net, width: int) -> None:
        super().__init__(net)
        self.adapters = nn.ModuleList(Adapter(self.vit.embed_dim, width) for _ in self.vit.blocks)

    def forward(self, x: Tensor) -> Features:
        with self.one_pass() as hooks:
            for adapter, block in zip(self.adapters, self.vit.blocks, strict=True):
                hooks.enter_context(cast(Adapter, adapter).beside_mlp(block))
            return super().forward(x)


class AdaptedAndPlain(Adapted):
    """The adapted features, then the pretrained ones. Training sees zeros for the second half."""

    def plain(self) -> Extractor:
        return self._chain[0]

    def forward(self, x: Tensor, plain: Tensor | None = None) -> Features:
        if plain is None and not self.training:
            plain = self.unsteered(x)
        adapted = super().forward(x)[0]
        features = torch.cat([adapted, torch.zeros_like(adapted) if plain is None else plain], 1)
        return features, [features]
