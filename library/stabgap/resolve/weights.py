"""A spec's pretrained weights, on the machine that has the files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from stabgap import registry
from stabgap.data.source import data_root_of, locate
from stabgap.nets.backbones.checkpoints import weights_file_in
from stabgap.nets.backbones.hugging_face import PREFIX
from stabgap.nets.net import Backbone
from stabgap.spec.schema import RunSpec, names_file


def located_backbone(name: str, root: Path | None) -> str:
    """Give an `hf/` backbone's folder its full path. One that exists is never a hub model."""
    if not name.startswith(PREFIX):
        return name
    source = name.removeprefix(PREFIX)
    folder = locate(source, data_root_of(root))
    return f"{PREFIX}{folder}" if names_file(source) or (folder / "config.json").is_file() else name


def with_weights_located(spec: RunSpec, root: Path) -> RunSpec:
    """Give a file of weights its full path. One that exists is never taken for a hub model."""
    model = spec.model.model_copy(update={"backbone": located_backbone(spec.model.backbone, root)})
    spec = spec.model_copy(update={"model": model})
    if not isinstance(source := spec.model.pretrained, str):
        return spec
    file = locate(source, root)
    if not (spec.model.weights_file or weights_file_in(file).is_file()):
        return spec
    model = spec.model.model_copy(update={"pretrained": str(file)})
    return spec.model_copy(update={"model": model})


def try_weights(spec: RunSpec, root: Path, shape: Sequence[int]) -> list[str]:
    """Fetch and load any pretrained weights as a run would, and return what its log would say."""
    if not (spec.model.pretrained or spec.model.backbone.startswith(PREFIX)):
        return []
    model = with_weights_located(spec, root).model
    backbone: Backbone = registry.find("backbone", model.backbone).component(model)
    size: Any = tuple(shape[1:])
    with torch.random.fork_rng([]):
        backbone.build(backbone.channels or shape[0], size)
    return list(backbone.notes)
