"""Weights from torchvision, a model hub or a file."""

import pickle
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision import models

from stabgap.errors import DataError, some
from stabgap.spec.sections import IMAGENET_STATISTICS, WEIGHT_FILES


def pretrained_input(stated: Mapping[str, Any], size: int = 224) -> dict[str, Any]:
    """The input that the stated weights expect: as timm lists it, or else ImageNet's."""
    source = stated.get("model.pretrained")
    if not source:
        return {}
    for name in (source, stated.get("model.backbone")):
        if isinstance(name, str) and name.startswith("timm/") and (known := timm_config(name)):
            side, mean, std = known.input_size[-1], list(known.mean), list(known.std)
            return {"data.size": side, "data.mean": mean, "data.std": std}
    return IMAGENET_STATISTICS | {"data.size": size}


def timm_config(name: str) -> Any:
    """What timm knows, offline, of the weights `timm/<name>`; None if nothing."""
    import timm  # slow to import, and most runs do without

    try:
        return timm.models.get_pretrained_cfg(name.removeprefix("timm/"))
    except RuntimeError:  # an unknown tag
        return None


def torchvision_model(name: str, pretrained: bool | str) -> Any:
    """The model with its last layer, the classifier, taken out."""
    if pretrained is True:
        try:
            model = models.get_model(name, weights="IMAGENET1K_V1", progress=False)
        except (OSError, RuntimeError, HTTPException) as error:
            raise DataError(
                f"model.pretrained: torchvision's {name} weights could not be fetched ({error}); "
                "name a hub model, such as timm/resnet18.a1_in1k, or a file."
            ) from None
    else:
        model = models.get_model(name)
    classifier = "fc" if hasattr(model, "fc") else f"classifier.{len(model.classifier) - 1}"
    model.set_submodule(classifier, nn.Identity())
    if isinstance(pretrained, str):
        load_weights(model, pretrained, [classifier])
    return model


def load_weights(model: nn.Module, source: str, classifiers: Iterable[str]) -> None:
    """Load all but the named layers, or refuse. timm's own loader lets a misfit pass."""
    own, left_out = model.state_dict(), tuple(f"{name}." for name in classifiers)
    stored = {k: v for k, v in read_weights(source).items() if not k.startswith(left_out)}
    if "pos_embed" in own.keys() & stored.keys():
        stored["pos_embed"] = _positions_for(model, stored["pos_embed"])
    wanted = [key for key in own if "num_batches" not in key]
    unfit = [key for key in wanted if key not in stored or stored[key].shape != own[key].shape]
    # ResNet-34's weights hold all of ResNet-18's, so further layers must be refused too.
    parts = {key.partition(".")[0] for key in own}
    unfit += [key for key in stored if key not in own and key.partition(".")[0] in parts]
    if unfit:
        raise DataError(
            f"model.pretrained: {source} does not fit this backbone; they differ in "
            f"{some(unfit, 4)}. Choose the backbone that the weights were made for."
        )
    model.load_state_dict({key: stored[key] for key in wanted}, strict=False)


def _positions_for(transformer: Any, stored: Tensor) -> Tensor:
    """A position embedding, rescaled to this model's grid of patches where it can be."""
    from timm.layers.pos_embed import resample_abs_pos_embed

    with suppress(AttributeError, TypeError, RuntimeError):  # the caller then reports the misfit
        rows, columns = transformer.patch_embed.grid_size
        others = transformer.pos_embed.shape[1] - rows * columns
        stored = resample_abs_pos_embed(stored, [rows, columns], num_prefix_tokens=others)
    return stored


def read_weights(source: str) -> dict[str, Tensor]:
    """A file's state dict, or a hub model's `model.safetensors`. Never runs pickled code."""
    try:
        if not source.lower().endswith(WEIGHT_FILES):
            from huggingface_hub import hf_hub_download

            state = load_file(hf_hub_download(source, "model.safetensors"))
        elif Path(source).suffix.lower() == ".safetensors":
            state = load_file(source)
        else:
            saved = torch.load(source, map_location="cpu", weights_only=True)
            state = saved.get("state_dict") or saved.get("model") or saved
        named = {re.sub(r"^(module\.|_orig_mod\.)+", "", k): v for k, v in state.items()}
    except pickle.UnpicklingError:
        raise DataError(
            f"model.pretrained: {source} is not a plain state dict; save one."
        ) from None
    except Exception as error:  # the hub client and each file format have errors of their own
        raise DataError(f"model.pretrained: cannot load {source}: {str(error)[:300]}") from None
    # A model that stabgap exported has two classifiers, and may have numbered its one stage.
    kept = {
        key: value
        for key, value in named.items()
        if isinstance(value, Tensor) and not key.startswith(("fc.", "nmc."))
    }
    stage = "stage1." * all(key.startswith("stage1.") for key in kept)
    return {key.removeprefix(stage): value for key, value in kept.items()}
