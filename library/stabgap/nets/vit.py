"""timm's plain vision transformer, to which prompts, adapters and LoRA attach."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor

from stabgap.errors import SpecError
from stabgap.nets.extractors import Chain
from stabgap.nets.net import Net
from stabgap.spec.sections import RunSpec

USUAL = "timm/vit_base_patch16_224.augreg_in21k"
_ONE_PASS = threading.RLock()
"""Hooks act on every thread's pass, so one image could otherwise get another's prompts."""


def check_vit(spec: RunSpec, blocks: int = 1, *, hooked: bool = True) -> int:
    """Refuse any backbone but a plain timm ViT of so many blocks or more, and return its width.

    Call it in a method's `check`. It builds no weights and fetches nothing. Prompts and adapters
    are `hooked` in at each pass, which rules out `training.compile`.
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
    if hooked and spec.training.compile:
        raise SpecError(
            "training.compile",
            f"{method} reaches into the transformer at each pass, which cannot be compiled; "
            "remove this.",
        )
    return width


def vit_of(net: Net) -> Any:
    """timm's `VisionTransformer`, in a network whose spec has passed `check_vit`."""
    return cast(Chain, net.extractor).stages[0]


class Steered(Chain):
    """A frozen transformer with trained parts, which are hooked in for the length of one pass.

    So its weights keep timm's names, and one copy of them serves with and without the parts.
    """

    def __init__(self, net: Net) -> None:
        chain = cast(Chain, net.extractor)
        super().__init__(chain.stages, final_relu=False)
        self._chain = (chain,)  # in a tuple, so that its weights are listed once
        net.fix(chain.parameters())

    @property
    def vit(self) -> Any:
        return self.stages[0]

    @torch.no_grad()
    def unsteered(self, x: Tensor) -> Tensor:
        with self.one_pass():
            return self.pool(self.vit(x))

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
