"""Images to features, in eval mode. What a frozen extractor makes of them is computed once."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from copy import copy

import numpy as np
import torch
from torch import Tensor

from stabgap.any_device import sent
from stabgap.data.images import Images
from stabgap.data.source import Indices
from stabgap.learning.feature_cache import Arrays, FeatureCache
from stabgap.learning.identity import identity, same_kernels
from stabgap.measurement.observation import ByLayer, Layer, pooled
from stabgap.nets.net import Net, evaluating

_PIECE_IMAGES, _GPU_PIECE_IMAGES = 32, 128


def embed(net: Net, images: Images, indices: Indices, layers: Sequence[Layer]) -> ByLayer:
    """Without augmentation or gradient, changing nothing."""
    with evaluating(net), torch.no_grad():
        if not net.frozen:
            return _computed(net, images, indices, layers, _plain(net, images, indices))
        pieces = _pieces(images, indices)
        with same_kernels():
            found = _fetched(net, images, pieces, [str(layer) for layer in layers])
    row_of = np.empty(len(images.labels), np.int64)
    row_of[np.concatenate(pieces)] = np.arange(sum(map(len, pieces)))
    whole = {layer: np.concatenate([own[str(layer)] for own in found]) for layer in layers}
    return {layer: sent(own[row_of[indices]], net.device) for layer, own in whole.items()}


def _computed(
    net: Net, images: Images, indices: Indices, layers: Sequence[Layer], plain: Tensor | None
) -> ByLayer:
    """A stage ends in a ReLU if the final features do."""
    parts: dict[Layer, list[Tensor]] = defaultdict(list)
    start = 0
    for x in images.in_order(indices):
        final, maps = net.embed(x) if plain is None else net.embed(x, plain[start:][: len(x)])
        start += len(x)
        for layer in layers:
            if layer is None:
                parts[layer].append(final)
            else:
                stage = maps[layer - 1]
                parts[layer].append(pooled(stage.relu() if net.extractor.final_relu else stage))
    return {layer: torch.cat(parts[layer]) for layer in layers}


def _plain(net: Net, images: Images, indices: Indices) -> Tensor | None:
    """The features of the unchanging network that the extractor also runs, if it has one."""
    if (extractor := net.extractor.plain()) is None:
        return None
    plain = copy(net)
    plain._modules, plain.frozen = {"extractor": extractor}, True
    return embed(plain, images, indices, [None])[None]


def _pieces(images: Images, indices: Indices) -> list[Indices]:
    """The stretches of each class's images that hold these.

    A feature's last bits can depend on its batch. So an image is always embedded in the same
    piece, whatever the class order, whatever else is asked for, and whether or not it is kept.
    """
    size = _GPU_PIECE_IMAGES if images.device.type == "cuda" else _PIECE_IMAGES
    wanted, pieces = np.zeros(len(images.labels), bool), []
    wanted[indices] = True
    for label in np.unique(images.labels[indices]):
        own = np.flatnonzero(images.labels == label)
        starts = np.unique(np.flatnonzero(wanted[own]) // size) * size
        pieces += [own[start : start + size] for start in starts]
    return pieces


def _fetched(net: Net, images: Images, pieces: list[Indices], names: list[str]) -> list[Arrays]:
    """First what no other process is at, so that several share the work, and then the rest."""
    cache, made_by = FeatureCache(), identity(net)
    keys = [hashlib.sha256(made_by + images.content_of(own)).hexdigest()[:32] for own in pieces]
    found = {n: own for n, key in enumerate(keys) if (own := cache.read(key, names))}
    missing = {n: own for n, own in enumerate(pieces) if n not in found}
    # Ahead of any claim, since a process that made two could wait for itself.
    plain = _plain(net, images, np.concatenate([*missing.values()])) if missing else None
    sizes = [len(own) for own in missing.values()]
    plains = {} if plain is None else dict(zip(missing, plain.split(sizes), strict=True))
    every_layer = [None, *range(1, net.backbone.stages + 1)]  # another variant may ask for any
    for wait in (False, True):
        for n in (n for n in missing if n not in found):
            with cache.claim(keys[n], wait=wait) as ours:
                if not ours:
                    continue
                if (arrays := cache.read(keys[n], names)) is None:
                    made = _computed(net, images, pieces[n], every_layer, plains.get(n))
                    arrays = {str(layer): own.cpu().numpy() for layer, own in made.items()}
                    cache.write(keys[n], arrays)
                found[n] = {name: arrays[name] for name in names}
    return [found[n] for n in range(len(pieces))]
