"""Centred kernel alignment between two networks, layer by layer."""

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from stabgap import seeds
from stabgap.data.inputs import Indices, Inputs
from stabgap.errors import DataError
from stabgap.nets.backbones.encoders import BlockOutput, TextEncoder
from stabgap.nets.backbones.resnet import Residual
from stabgap.nets.cpu_kernels.convolutions import LiveConv
from stabgap.nets.net import Expanding, Fused, Net, published_name
from stabgap.runs.events import CkaValues
from stabgap.runtime import as_float64
from stabgap.spec.schema import RunSpec

_LAYERS = (nn.Conv2d, LiveConv, nn.Linear, nn.BatchNorm2d, nn.LayerNorm, Residual, BlockOutput)
LayerKey = tuple[str, str]
"""A branch, and a layer's name in the unbranched network."""


def gram(activations: Tensor) -> Tensor:
    flat = activations.flatten(1).float()
    # HSIC ignores a shift, and removing it first keeps float32 accurate.
    flat = flat - flat.mean(0)
    with torch.autocast(flat.device.type, enabled=False):
        return as_float64(flat @ flat.T)


def unbiased_hsic(k: Tensor, m: Tensor) -> Tensor:
    """Return HSIC₁ of two Gram matrices whose diagonals are zero."""
    n = len(k)
    totals = k.sum() * m.sum() / ((n - 1) * (n - 2))
    return ((k * m).sum() + totals - 2 * k.sum(0) @ m.sum(0) / (n - 2)) / (n * (n - 3))


class MiniBatchCka:
    """Keeps CKA as three running sums, so that memory does not grow with the data."""

    def __init__(self) -> None:
        self.sums: Tensor | int = 0

    def add(self, k: Tensor, m: Tensor) -> None:
        k, m = k.fill_diagonal_(0), m.fill_diagonal_(0)
        self.sums = self.sums + torch.stack([unbiased_hsic(*p) for p in ((k, m), (k, k), (m, m))])

    def value(self) -> float | None:
        """Return the CKA, or None for a layer whose output does not vary."""
        shared, first, second = torch.as_tensor(self.sums).tolist()
        return shared / math.sqrt(first * second) if first > 0 and second > 0 else None


def compare(
    spec: RunSpec,
    nets: Mapping[int, Net],
    reference: Net,
    inputs: tuple[Inputs, Inputs],
    indices: Indices,
) -> dict[int, list[CkaValues]]:
    """Return the mini-batch CKA of each layer with the reference's layer of that name.

    `nets` and the result are keyed by task. One pass through the reference serves them all.
    """
    if len(indices) < 4:
        raise DataError("CKA needs four or more test examples in the first task; add some.")
    options = spec.analysis_options
    size = min(options.cka_batch_size, len(indices))
    # Passes over a single batch would all give the same sums.
    passes = options.cka_passes if size < len(indices) else 1
    plan = [
        batch
        for number in range(passes)
        for order in [seeds.generator(spec.seed, "cka", number).permutation(indices)]
        for batch in np.split(order[: len(order) // size * size], len(order) // size)
    ]
    sums: dict[int, dict[LayerKey, MiniBatchCka]] = {task: {} for task in nets}
    for x, x_reference in zip(*(split.batches(plan) for split in inputs), strict=True):
        reference_grams = _grams(reference, x_reference)
        # Where the reference has branches too, its last one stands for it.
        by_name = {layer: matrix for (_, layer), matrix in reference_grams.items()}
        for task, net in nets.items():
            # A backbone may change its input in place.
            grams = reference_grams if net is reference else _grams(net, x.clone())
            for key, matrix in grams.items():
                if (other := reference_grams.get(key, by_name.get(key[1]))) is not None:
                    sums[task].setdefault(key, MiniBatchCka()).add(matrix, other)
    if not all(sums.values()):
        raise DataError("the two networks have no layer in common; compare runs of one backbone.")
    order = {layer: n for n, layer in enumerate(by_name, 1)}
    return {
        task: [
            {"branch": branch, "layer": layer, "layer_index": order[layer], "cka": cka.value()}
            for (branch, layer), cka in by_layer.items()
        ]
        for task, by_layer in sums.items()
    }


def _grams(net: Net, x: Tensor) -> dict[LayerKey, Tensor]:
    grams: dict[LayerKey, Tensor] = {}

    def record(keys: list[LayerKey], _: nn.Module, __: object, output: Tensor) -> None:
        if len(output) == len(x):  # windowed attention folds windows into the batch
            grams.update(dict.fromkeys(keys, gram(output)))

    with ExitStack() as hooks:
        for module, keys in _layers(net):
            hooks.enter_context(module.register_forward_hook(partial(record, keys)))
        net.features([x])
    return grams


def _layers(net: Net) -> Iterable[tuple[nn.Module, list[LayerKey]]]:
    extractor = net.extractor
    branches = len(extractor.branches) if isinstance(extractor, Expanding) else 1
    texts = [module.model for module in extractor.modules() if isinstance(module, TextEncoder)]
    padded = {module for model in texts for module in model.modules()}
    for path, module in extractor.named_modules():
        if module in padded or not isinstance(module, _LAYERS):
            continue
        name = published_name(path)
        if match := re.fullmatch(r"(?:branches\.(\d+)|(stable|plastic))\.(.*)", name):
            yield module, [(match[2] or str(int(match[1]) + 1), match[3])]
        else:  # a shared trunk belongs to every branch
            yield module, [(str(branch + 1), name) for branch in range(branches)]
    if isinstance(extractor, Fused):
        for mixed, stage in zip(extractor.mixed, extractor.stable, strict=True):
            named = [name for name, module in stage.named_modules() if isinstance(module, _LAYERS)]
            # A stage's output is that of its last outermost layer.
            last = [name for name in named if not any(name.startswith(f"{n}.") for n in named)][-1]
            yield mixed, [("fused", last)]
