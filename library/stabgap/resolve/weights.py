"""A spec's pretrained weights, on the machine that has the files."""

from collections.abc import Sequence
from pathlib import Path

import torch

from stabgap import registry
from stabgap.data.source import locate
from stabgap.nets.backbones.checkpoints import weights_file_in
from stabgap.nets.net import Backbone
from stabgap.spec.schema import RunSpec


def with_weights_located(spec: RunSpec, root: Path) -> RunSpec:
    """Give a file of weights its full path. One that exists is never taken for a hub model."""
    if not isinstance(source := spec.model.pretrained, str):
        return spec
    file = locate(source, root)
    if not (spec.model.weights_file or weights_file_in(file).is_file()):
        return spec
    model = spec.model.model_copy(update={"pretrained": str(file)})
    return spec.model_copy(update={"model": model})


def try_weights(spec: RunSpec, root: Path, shape: Sequence[int]) -> list[str]:
    """Load a named file or hub model as a run would, and return what its log would say."""
    if not isinstance(spec.model.pretrained, str):
        return []
    model = with_weights_located(spec, root).model
    backbone: Backbone = registry.find("backbone", model.backbone).component(model)
    with torch.random.fork_rng([]):
        backbone.build(backbone.channels or shape[0], (shape[1], shape[2]))
    return list(backbone.notes)
