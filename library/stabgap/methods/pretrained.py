"""What the methods for pretrained networks have in common."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from stabgap import registry
from stabgap.errors import SpecError
from stabgap.methods.base import Method
from stabgap.methods.memory import NO_MEMORY
from stabgap.methods.task import Batch
from stabgap.nets.adapters.lora import LowRank
from stabgap.nets.adapters.vit import check_vit
from stabgap.nets.net import Output
from stabgap.spec.schema import RunSpec

# These methods train at low rates, so a head's random start would outlast a short run.
STEERING = NO_MEMORY | {
    "model.head_init": "zeros",
    "training.softmax": "new",
    "training.weight_decay": 0,
}
"""How prompts and LoRA are trained."""
ADAM = STEERING | {"training.optimizer": "adam"}
PromptInit = Literal["small", "wide"]
PROMPT_INIT = "How prompts and keys start: `small`, from 0 to 0.01, or `wide`, from -1 to 1."


def new_prompts(init: PromptInit, *shape: int) -> Tensor:
    """Draw prompts or keys as the code of L2P and DualPrompt does, or as PILOT does (`wide`)."""
    low, high = (0, 0.01) if init == "small" else (-1, 1)
    return torch.empty(shape).uniform_(low, high)


def check_low_rank_vit(spec: RunSpec, rank: int) -> None:
    """Refuse a spec under which LoRA of this rank cannot train on a transformer's attention."""
    if rank > (width := check_vit(spec)):
        raise SpecError(
            "method.rank", f"{rank} is above the transformer's width; use {width} or less."
        )
    if spec.training.backbone_lr_factor != 1:
        raise SpecError(
            "training.backbone_lr_factor",
            f"{spec.method.name} freezes the backbone and trains LoRA at the head's rate; "
            "remove this.",
        )


class FromPretrained(Method):
    """A timm backbone has its pretrained weights and their crop, unless the spec differs."""

    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        defaults = dict(cls.defaults)
        if str(stated.get("model.head", "linear")).lower() != "linear":
            defaults.pop("model.head_init", None)  # a row of zeros has no cosine
        if str(stated.get("model.backbone")).lower().startswith("timm/"):
            defaults["model.pretrained"] = True
            if stated.get("model.pretrained", True):
                defaults |= _resized_crop(stated)
        return defaults


def _resized_crop(stated: Mapping[str, Any]) -> dict[str, Any]:
    """Return the crop of these methods' papers, for a set whose own is a padded one."""
    usual = registry.find("dataset", stated["data.name"]).component.defaults_for(stated)
    asked = str(stated.get("data.augment", "resized_crop")).lower().replace("-", "_")
    if usual.get("data.augment") == "crop_flip" and asked == "resized_crop":
        return {"data.augment": "resized_crop", "data.pad": 0}
    return {}


class ComputedHead(FromPretrained):
    """Its head is computed at each task's end."""

    heads = ("cosine",)
    uses_maps = False
    ignores_softmax = "computes its head, with no updates"

    @classmethod
    def check(cls, spec: RunSpec, sizes: Sequence[int] | None) -> None:
        cause = f"{spec.method.name} computes its head, with no updates"
        if spec.training.head_warmup_epochs:
            raise SpecError("training.head_warmup_epochs", f"{cause} to warm up; remove this.")
        for entry in spec.evaluation.classifiers:
            if isinstance(entry, dict) and entry.get("weights") == "ema":
                raise SpecError(
                    f"evaluation.classifiers.{entry['name']}.weights",
                    f"{cause} to average over; remove this.",
                )


class WithLowRank(Method):
    """Moves the network's weights through `adapters`, which a subclass makes and starts."""

    uses_maps = False
    adapters: Sequence[LowRank]

    def before_step(self, batch: Batch) -> None:
        for adapter in self.adapters:
            adapter.before_forward()

    def after_backward(self, batch: Batch, out: Output) -> None:
        for adapter in self.adapters:
            adapter.after_backward()

    def after_step(self, batch: Batch, out: Output) -> None:
        for adapter in self.adapters:
            adapter.after_update()
