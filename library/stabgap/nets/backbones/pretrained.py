"""Weights from torchvision, a model hub or a file."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision import models

from stabgap.errors import DataError, some
from stabgap.spec.sections import WEIGHT_FILES

_CLASSIFIER = ("fc.", "classifier.6.", "classifier.1.", "head.")


def imagenet_input(stated: Mapping[str, Any]) -> dict[str, Any]:
    """The input that ImageNet weights expect."""
    if stated.get("model.pretrained") in (None, False):
        return {}
    return {"data.size": 224, "data.mean": [0.485, 0.456, 0.406], "data.std": [0.229, 0.224, 0.225]}


def torchvision_model(name: str, pretrained: bool | str) -> Any:
    if pretrained is True:
        try:
            return models.get_model(name, weights="IMAGENET1K_V1", progress=False)
        except (OSError, RuntimeError) as error:
            raise DataError(
                f"model.pretrained: torchvision's {name} weights could not be fetched ({error}); "
                "name a hub model, such as timm/resnet18.a1_in1k, or a file."
            ) from None
    model = models.get_model(name)
    if pretrained:
        load_weights(model, pretrained)
    return model


def load_weights(model: nn.Module, source: str) -> None:
    """Load all but the classifier, from a file or a hub model's `model.safetensors`."""
    stored, own = _read(source), model.state_dict()
    wanted = [k for k in own if not k.startswith(_CLASSIFIER) and "num_batches" not in k]
    if unfit := [k for k in wanted if k not in stored or stored[k].shape != own[k].shape]:
        raise DataError(
            f"model.pretrained: {source} does not fit this backbone; it lacks, or has another "
            f"shape for, {some(unfit, 4)}. Choose the backbone that the weights were made for."
        )
    model.load_state_dict({key: stored[key] for key in wanted}, strict=False)


def _read(source: str) -> dict[str, Tensor]:
    try:
        if not source.lower().endswith(WEIGHT_FILES):
            from huggingface_hub import hf_hub_download

            return load_file(hf_hub_download(source, "model.safetensors"))
        if Path(source).suffix.lower() == ".safetensors":
            return load_file(source)
        state = torch.load(source, map_location="cpu", weights_only=True)
        return {k.removeprefix("module."): v for k, v in state.get("state_dict", state).items()}
    except pickle.UnpicklingError:
        raise DataError(
            f"model.pretrained: {source} is not a plain state dict; save one."
        ) from None
    except (OSError, ValueError, RuntimeError, SafetensorError, AttributeError) as error:
        raise DataError(f"model.pretrained: cannot load {source}: {str(error)[:300]}") from None
