"""The input that pretrained weights expect, and torchvision's models with theirs."""

from collections.abc import Mapping
from http.client import HTTPException
from typing import Any

from torch import nn
from torchvision import models

from stabgap.errors import DataError
from stabgap.nets.backbone import Backbone
from stabgap.nets.backbones.fitting import load_weights
from stabgap.spec.sections import IMAGENET_STATISTICS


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
    """What timm today calls `timm/<name>`. An older name stands for a model and its weights."""
    import timm  # slow to import, and most runs do without

    architecture, dot, tag = name.removeprefix("timm/").partition(".")
    current: str = timm.models.get_deprecated_models().get(architecture) or architecture
    return current.partition(".")[0] + dot + tag if tag else current


def timm_config(name: str) -> Any:
    """What timm knows, offline, of the weights `timm/<name>`; None if nothing."""
    import timm

    try:
        return timm.models.get_pretrained_cfg(timm_name(name))
    except RuntimeError:  # an unknown tag
        return None


def torchvision_model(backbone: Backbone) -> Any:
    """The model with its last layer, the classifier, taken out."""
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
