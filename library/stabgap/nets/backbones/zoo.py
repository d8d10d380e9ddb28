"""Whole models from torchvision and timm, less their classifier."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from stabgap.errors import DataError, SpecError, suggest
from stabgap.nets.backbone import Backbone
from stabgap.nets.backbones.pretrained import imagenet_input, load_weights, torchvision_model
from stabgap.registry import register


class _Torchvision(Backbone):
    channels, can_be_pretrained = 3, True

    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        return imagenet_input(stated)

    def build(self, channels: int, size: tuple[int, int]) -> Sequence[nn.Module]:
        model = torchvision_model(self.config.backbone, self.config.pretrained)
        model.classifier[-1] = nn.Identity()
        return [model]


@register("vgg11")
class Vgg11(_Torchvision):
    """torchvision's VGG11, without BatchNorm; features are its last 4,096 units."""

    least_size = 32


@register("mobilenet_v2")
class MobileNetV2(_Torchvision):
    """torchvision's MobileNetV2."""


@register("efficientnet_b4")
class EfficientNetB4(_Torchvision):
    """torchvision's EfficientNet-B4."""

    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        usual = imagenet_input(stated)
        return usual and usual | {"data.size": 380}


@register("timm/")
class Timm(Backbone):
    """Any timm model, vision transformers included, as timm/<name>."""

    channels, can_be_pretrained = 3, True

    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        usual = _timm_config(stated["model.backbone"])
        if stated.get("model.pretrained") in (None, False) or usual is None:
            return {}
        size = usual.input_size[-1]
        return {"data.size": size, "data.mean": list(usual.mean), "data.std": list(usual.std)}

    def build(self, channels: int, size: tuple[int, int]) -> Sequence[nn.Module]:
        import timm

        name, pretrained = self.config.backbone.removeprefix("timm/"), self.config.pretrained
        usual = _timm_config(self.config.backbone)
        options: dict[str, Any] = {"img_size": size} if usual and usual.fixed_input_size else {}
        try:
            model = timm.create_model(name, pretrained=pretrained is True, num_classes=0, **options)
        except (OSError, RuntimeError) as error:
            raise DataError(
                f"model.backbone: timm cannot make {name}: {str(error)[:300]}"
            ) from None
        if isinstance(pretrained, str):
            load_weights(model, pretrained)
        return [model]


def _timm_config(backbone: str) -> Any:
    import timm  # slow to import, and most runs do without

    name = backbone.removeprefix("timm/")
    # A prefix such as hf-hub: would fetch an architecture that is not installed.
    if not timm.is_model(name) or ":" in name:
        raise SpecError(
            "model.backbone", f"timm has no {name!r}; {suggest(name, timm.list_models())}"
        )
    try:
        return timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise SpecError("model.backbone", f"{error} Leave out the part after the dot.") from None
