"""Whole models from torchvision and timm, and the input that their pretrained weights expect."""

from collections.abc import Mapping, Sequence
from http.client import HTTPException
from typing import Any, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torchvision import models

from stabgap.errors import DataError, SpecError, suggest
from stabgap.nets.backbones.checkpoints import load_weights
from stabgap.nets.net import Backbone
from stabgap.registry import register
from stabgap.spec.schema import IMAGENET_STATISTICS

_SLOWER_IN_BF16 = (
    *("efficientnet", "efficientvim", "ghostnet", "hardcorenas", "lcnetv2"),
    *("mobilenetv3", "mobilevit", "repghost", "shvit"),
)
"""timm's modules of networks for phones, which a CPU trains up to twice as slowly in bf16."""


def pretrained_input(
    stated: Mapping[str, Any], size: int = 224, interpolation: str = "bilinear"
) -> dict[str, Any]:
    """Return the input that the stated weights expect: as timm lists it, or else ImageNet's."""
    if not (source := stated.get("model.pretrained")):
        return {}
    statistics: dict[str, Any] = IMAGENET_STATISTICS
    if listed := listed_weights(source, stated.get("model.backbone")):
        statistics = {"data.mean": list(listed.mean), "data.std": list(listed.std)}
        size, interpolation = listed.input_size[-1], listed.interpolation
    return statistics | {"data.size": size, "data.interpolation": interpolation}


def listed_weights(source: object, backbone: object) -> Any:
    """Return what timm lists for the weights, or else for the backbone; None if nothing."""
    for name in (source, backbone):
        if isinstance(name, str) and name.startswith("timm/") and (listed := timm_config(name)):
            return listed
    return None


def timm_name(name: str) -> str:
    """Return timm's current name for `timm/<name>`. An older name also stands for weights."""
    import timm  # slow to import, and most runs do without

    architecture, dot, tag = name.removeprefix("timm/").partition(".")
    current: str = timm.models.get_deprecated_models().get(architecture) or architecture
    return current.partition(".")[0] + dot + tag if tag else current


def timm_config(name: str) -> Any:
    """Return what timm knows, offline, of the weights `timm/<name>`; None if nothing."""
    import timm

    try:
        return timm.models.get_pretrained_cfg(timm_name(name))
    except RuntimeError:  # an unknown tag
        return None


def torchvision_model(backbone: Backbone) -> Any:
    """Build torchvision's model, with the stated weights and without its classifier."""
    config = backbone.config
    if config.pretrained is True:
        try:
            model = models.get_model(config.backbone, weights="IMAGENET1K_V1", progress=False)
        except (OSError, RuntimeError, HTTPException) as error:
            raise DataError(
                f"model.pretrained: torchvision's {config.backbone} weights could not be fetched "
                f"({error}); name a hub model, such as timm/resnet18.a1_in1k, or a file."
            ) from None
        backbone.notes = [f"Loaded torchvision's IMAGENET1K_V1 weights for {config.backbone}."]
    else:
        model = models.get_model(config.backbone)
    classifier = "fc" if hasattr(model, "fc") else f"classifier.{len(model.classifier) - 1}"
    model.set_submodule(classifier, nn.Identity())
    if isinstance(config.pretrained, str):
        backbone.notes = [load_weights(model, config.pretrained, config.weights_key, [classifier])]
    return model


# The backbones


class Torchvision(Backbone):
    channels, can_be_pretrained = 3, True

    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        return pretrained_input(stated)

    def build(self, channels: int, size: tuple[int, int]) -> Sequence[nn.Module]:
        return [torchvision_model(self)]


@register("vgg11")
class Vgg11(Torchvision):
    """torchvision's VGG11, without BatchNorm; features are its last 4,096 units."""

    least_size, gains_from_bf16 = 32, True

    def build(self, channels: int, size: tuple[int, int]) -> Sequence[nn.Module]:
        model = torchvision_model(self)
        model.avgpool = AdaptivePool(7)
        return [model]


@register("mobilenet_v2")
class MobileNetV2(Torchvision):
    """torchvision's MobileNetV2."""


@register("efficientnet_b4")
class EfficientNetB4(Torchvision):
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

    def __init__(self, config: Any) -> None:
        import timm

        super().__init__(config)
        name = timm_name(config.backbone)
        self.gains_from_bf16 = not timm.models.is_model_in_modules(name, _SLOWER_IN_BF16)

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


class AdaptivePool(nn.AdaptiveAvgPool2d):
    """Adaptive average pooling, as two matrix products where torch's kernel refuses.

    CUDA has no deterministic backward pass for it, and Apple's GPU takes only sides that divide
    each other.
    """

    def __init__(self, side: int) -> None:
        super().__init__(side)
        self.side = side

    def forward(self, input: Tensor) -> Tensor:
        if input.is_mps or (input.is_cuda and torch.are_deterministic_algorithms_enabled()):
            return pool_by_products(input, self.side)
        return super().forward(input)


def pool_by_products(maps: Tensor, side: int) -> Tensor:
    rows, columns = (_bins(length, side, maps) for length in maps.shape[2:])
    return rows @ maps @ columns.T / rows.sum(1).outer(columns.sum(1))


def _bins(length: int, side: int, like: Tensor) -> Tensor:
    """Return a side × length matrix with 1 where an input position overlaps an output's span."""
    outputs = torch.arange(side, device=like.device)[:, None] * length
    inputs = torch.arange(length, device=like.device) * side
    return ((inputs + side > outputs) & (inputs < outputs + length)).to(like.dtype)
