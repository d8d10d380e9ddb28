"""Whole models from torchvision and timm, less their classifier."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from pydantic import Field, model_validator
from torch import nn

from stabgap.errors import DataError, SpecError, suggest
from stabgap.nets.backbone import Backbone
from stabgap.nets.backbones.fitting import load_weights
from stabgap.nets.backbones.pretrained import (
    listed_weights,
    pretrained_input,
    timm_config,
    timm_name,
    torchvision_model,
)
from stabgap.nets.pooling import AdaptivePool
from stabgap.registry import register


class _Torchvision(Backbone):
    channels, can_be_pretrained = 3, True

    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        return pretrained_input(stated)

    def build(self, channels: int, size: tuple[int, int]) -> Sequence[nn.Module]:
        return [torchvision_model(self)]


@register("vgg11")
class Vgg11(_Torchvision):
    """torchvision's VGG11, without BatchNorm; features are its last 4,096 units."""

    least_size = 32

    def build(self, channels: int, size: tuple[int, int]) -> Sequence[nn.Module]:
        model = torchvision_model(self)
        model.avgpool = AdaptivePool(7)
        return [model]


@register("mobilenet_v2")
class MobileNetV2(_Torchvision):
    """torchvision's MobileNetV2."""


@register("efficientnet_b4")
class EfficientNetB4(_Torchvision):
    """torchvision's EfficientNet-B4."""

    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        return pretrained_input(stated, 380, "bicubic")


@register("timm/")
class Timm(Backbone):
    """Any timm model, vision transformers included, as timm/<name>."""

    channels, can_be_pretrained = 3, True

    class Config(Backbone.Config):
        strict: bool = Field(
            True,
            description="Refuse weights that were made for a variant of this backbone, such as "
            "one with QuickGELU or with register tokens.",
        )

        @model_validator(mode="after")
        def _has_the_weights_activation(self) -> Self:
            if not (self.strict and self.pretrained) or "quickgelu" in self.backbone:
                return self
            listed = listed_weights(self.pretrained, self.backbone)
            # The activation has no weights, so nothing else would show the misfit.
            if listed and "QuickGELU" in str(listed.notes):
                right = self.backbone.replace("_clip_", "_clip_quickgelu_")
                raise ValueError(
                    f"these weights were trained with QuickGELU, which {self.backbone} lacks; set "
                    f"model.backbone to {right}, or model.strict to false to use them as they are."
                )
            return self

    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        _check_installed(stated["model.backbone"])
        return pretrained_input(stated)

    def build(self, channels: int, size: tuple[int, int]) -> Sequence[nn.Module]:
        import timm

        backbone, source = self.config.backbone, self.config.pretrained
        usual = timm_config(backbone)
        options: dict[str, Any] = {"img_size": size} if usual and usual.fixed_input_size else {}
        name = timm_name(backbone)
        try:
            model = timm.create_model(name, pretrained=source is True, num_classes=0, **options)
        except Exception as error:  # the hub client's, or any of a thousand models' own
            field = "model.pretrained" if source is True else "model.backbone"
            cause = " ".join(str(error).split())[:300]
            raise DataError(f"{field}: timm cannot make {name} as stated: {cause}") from None
        if isinstance(source, str):
            last = (usual and usual.classifier) or "head"
            left_out = [last] if isinstance(last, str) else last
            key, strict = self.config.weights_key, self.config.strict
            self.notes = [load_weights(model, source, key, left_out, strict=strict)]
        elif source:
            self.notes = [_loaded_by_timm(vars(model)["pretrained_cfg"])]
        try:
            with torch.no_grad():
                model.eval()(torch.zeros(1, channels, *size))
        except (RuntimeError, AssertionError, ValueError) as error:
            fix = f"its own is {usual.input_size[-1]}" if usual else "set another"
            raise SpecError(
                "data.size", f"{backbone} cannot take {size[0]}×{size[1]} ({error}); {fix}."
            ) from None
        return [model.train()]


def _loaded_by_timm(listed: Mapping[str, Any]) -> str:
    name = ".".join(filter(None, (listed["architecture"], listed.get("tag"))))
    return (
        f"Loaded timm's weights {name}. It lists them with {listed['input_size'][-1]} pixels, "
        f"{listed['interpolation']} resizing, mean {list(listed['mean'])} and std "
        f"{list(listed['std'])}."
    )


def _check_installed(backbone: str) -> None:
    import timm

    name = backbone.removeprefix("timm/")
    # A prefix such as hf-hub: would fetch an architecture that is not installed.
    if not timm.is_model(name) or ":" in name:
        raise SpecError(
            "model.backbone", f"timm has no {name!r}; {suggest(name.lower(), timm.list_models())}"
        )
    architecture, _, tag = timm_name(name).partition(".")
    if tag and timm_config(backbone) is None:
        raise SpecError(
            "model.backbone",
            f"timm has no weights {tag!r} for {architecture}; "
            f"{suggest(name, [architecture, *timm.list_pretrained(f'{architecture}.*')])}",
        )
