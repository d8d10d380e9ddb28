"""timm's plain vision transformer, and the prompts and adapters that attach to it."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stabgap.errors import SpecError
from stabgap.nets.net import Chain, Extractor, Features, Net
from stabgap.spec.schema import RunSpec

USUAL = "timm/vit_base_patch16_224.augreg_in21k"
_ONE_PASS = threading.RLock()
"""Hooks act on every thread's pass, so one image could otherwise get another's prompts."""


def check_vit(spec: RunSpec, blocks: int = 1) -> int:
    """Refuse any backbone but a plain timm ViT of so many blocks or more, and return its width.

    Call it in a method's `check`. It builds no weights and fetches nothing.

    Args:
        spec: The run's spec.
        blocks: The least number of blocks that the method needs.
    """
    method, backbone = spec.method.name, spec.model.backbone
    if (shape := _depth_and_width(backbone)) is None:
        raise SpecError(
            "model.backbone",
            f"{method} needs one of timm's plain vision transformers, read at its class token, "
            f"and {backbone} is not one; use {USUAL} or the like.",
        )
    depth, width = shape
    if depth < blocks:
        raise SpecError(
            "model.backbone",
            f"{method} is set to use {blocks} blocks, and {backbone} has {depth}; use a deeper "
            "one, or fewer blocks in the method's options.",
        )
    return width


def vit_of(net: Net) -> Any:
    """Return timm's `VisionTransformer` from a network whose spec has passed `check_vit`."""
    return cast(Chain, net.extractor).stages[0]


class Steered(Chain):
    """A frozen transformer with trained parts, which are hooked in for the length of one pass.

    So its weights keep timm's names, and one copy of them serves with and without the parts.
    """

    def __init__(self, net: Net) -> None:
        chain = cast(Chain, net.extractor)
        super().__init__(chain.stages, final_relu=False)
        self._chain = (chain,)  # in a tuple, so that its weights are listed once
        net.fix(self.stages.parameters())

    @property
    def vit(self) -> Any:
        return self.stages[0]

    @torch.no_grad()
    def unsteered(self, x: Tensor) -> Tensor:
        with self.one_pass():
            return self.pool(self.vit(x))

    def new_adapters(self, width: int) -> nn.ModuleList:
        """Return an adapter for each block, with so many hidden units."""
        return nn.ModuleList(Adapter(self.vit.embed_dim, width) for _ in self.vit.blocks)

    def with_adapters(self, x: Tensor, adapters: nn.Module) -> Features:
        with self.one_pass() as hooks:
            for adapter, block in zip(adapters.children(), self.vit.blocks, strict=True):
                hooks.enter_context(cast(Adapter, adapter).beside_mlp(block))
            return super().forward(x)

    @contextmanager
    def one_pass(self) -> Iterator[ExitStack]:
        """Hooks entered into the stack are removed at its end."""
        with _ONE_PASS, ExitStack() as hooks:
            yield hooks


@cache
def _depth_and_width(backbone: str) -> tuple[int, int] | None:
    if not backbone.startswith("timm/"):
        return None
    import timm  # slow to import, and most runs do without

    plain: Any = timm.models.vision_transformer
    try:
        with torch.device("meta"):
            model: Any = timm.create_model(backbone.removeprefix("timm/"), num_classes=0)
    except Exception:  # some other architectures need values to be built
        return None
    if type(model) is not plain.VisionTransformer or model.global_pool != "token":
        return None
    if any(type(b) is not plain.Block or type(b.attn) is not plain.Attention for b in model.blocks):
        return None
    return len(model.blocks), model.embed_dim


# Prompts for a frozen transformer: further input tokens, or further keys and values.


@dataclass(frozen=True)
class Prompts:
    """What each image of a batch is given."""

    tokens: Tensor | None = None
    """Images × tokens × width. They follow the class token, and the features are their mean."""
    prefixes: Sequence[Tensor] = ()
    """For each block from the first, images × 2 × rows × width: rows of keys, and of values."""


class Prompted(Steered):
    """A frozen transformer under prompts. Assign it to `net.extractor`.

    An output's `maps` are the features and the queries, which are the unprompted features.

    Args:
        net: The network, whose spec has passed `check_vit`.
        prompter: A module that maps a batch's queries to `Prompts`.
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
    """Return the cosines of queries and keys, always in float32, since they decide a choice."""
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


# AdaptFormer's adapters (Chen et al., 2022): a thin branch beside each block's MLP.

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
    """A frozen transformer with adapters. Assign it to `net.extractor`, and train its `adapters`.

    Args:
        net: The network, whose spec has passed `check_vit`. New adapters change no feature.
        width: The inner size of each adapter.
    """

    def __init__(self, net: Net, width: int) -> None:
        super().__init__(net)
        self.adapters = self.new_adapters(width)

    def forward(self, x: Tensor) -> Features:
        return self.with_adapters(x, self.adapters)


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


class Subspaces(Steered):
    """The features under each task's adapters, side by side. Make it anew for every task.

    Training sees zeros for all but the newest.

    Args:
        net: The network. If it has subspaces already, this one has those and one more.
        width: The inner size of each new adapter.
    """

    def __init__(self, net: Net, width: int) -> None:
        super().__init__(net)
        net.extractor.training = False  # it lives on as `plain()`, which `eval()` does not reach
        self.adapters: nn.ModuleList = nn.ModuleList()
        if isinstance(net.extractor, Subspaces):
            self.adapters.extend(net.extractor.adapters)
        self.adapters.append(self.new_adapters(width))

    def plain(self) -> Extractor | None:
        # The earlier subspaces never change, so evaluation needs their features only once.
        return self._chain[0] if len(self.adapters) > 1 else None

    def forward(self, x: Tensor, plain: Tensor | None = None) -> Features:
        *earlier, newest = self.adapters
        latest = self.with_adapters(x, newest)[0]
        if plain is not None:
            parts = [plain]
        elif self.training:
            parts = [torch.zeros_like(latest)] * len(earlier)
        else:
            parts = [self.with_adapters(x, adapters)[0] for adapters in earlier]
        features = torch.cat([*parts, latest], 1)
        return features, [features]
