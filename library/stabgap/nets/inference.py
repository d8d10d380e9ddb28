"""A network made for inference: BatchNorm folded into the convolutions, and weights cast once.

No layer or weight is replaced. A block's `forward` is overridden by that of a shallow copy, which
holds the prepared weights. So the state dict stays the same, and code that reaches into a block,
or keeps a reference to one, finds what it expects.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from stabgap.nets.cpu_kernels.convolutions import LiveConv, WinogradConv
from stabgap.nets.cpu_kernels.narrow_norm import NarrowNorm
from stabgap.nets.net import Fused, Net, evaluating
from stabgap.runtime import HALF_TYPES

# These are matched exactly, since a subclass may compute anything.
_CONVOLUTIONS = (nn.Conv2d, LiveConv, WinogradConv)
_NORMS = (nn.BatchNorm2d, NarrowNorm)
_IDENTITY = nn.Identity()

_KNOWN_PACKAGES = ("stabgap", "timm", "torch", "torchvision", "transformers")
"""Their modules do not change their layers' weights during a pass."""
_NUMBERED_PAIRS = [("conv1", "bn1"), ("conv2", "bn2"), ("conv3", "bn3")]
_PAIRS = {
    "stabgap.nets.backbones.resnet": _NUMBERED_PAIRS,
    "timm.models.resnet": _NUMBERED_PAIRS,
    "torchvision.models.resnet": _NUMBERED_PAIRS,
    "transformers.models.resnet.modeling_resnet": [("convolution", "normalization")],
}
"""For the blocks that each file defines: a convolution, and the norm that alone reads it."""


@contextmanager
def for_inference(net: Net) -> Iterator[None]:
    """Run the network in eval mode, without gradients, and faster. No weight may change inside."""
    overridden: list[nn.Module] = []
    with evaluating(net), torch.no_grad():
        try:
            _prepare(overridden, net)
            yield
        finally:
            _restore(overridden)


def freeze(net: Net) -> Net:
    """Make the network one for inference for good. Only `load_state_dict` may change it then."""
    prepare = partial(_prepare, [])
    prepare(net.requires_grad_(False).eval())
    net.register_load_state_dict_post_hook(prepare)  # type: ignore[no-untyped-call]
    return net


@torch.no_grad()
def _prepare(overridden: list[nn.Module], net: Net, _load_result: object = None) -> None:
    """Override `forward` wherever that is safe and saves work, and list those in `overridden`."""
    _restore(overridden)
    half, left_alone = HALF_TYPES.get(net.precision), _left_alone(net)
    folded: set[nn.Module] = set()
    for module in net.extractor.modules():
        if module in left_alone or module in folded:
            continue
        if half and type(module) in (*_CONVOLUTIONS, nn.Linear):
            faster = _with_weights(module, module.weight, module.bias, half)
        elif pairs := _foldable_pairs(module, left_alone):
            faster = _with_folded_pairs(module, pairs, half)
            folded.update(module.get_submodule(conv) for conv, _ in pairs)
        else:
            continue
        forward = faster.forward
        if half:
            # The module's own method would make a cycle, and keep an old teacher in memory.
            forward = partial(_under_autocast, net.device.type, forward, copy(module).forward)
        module.forward = forward
        overridden.append(module)


def _restore(overridden: list[nn.Module]) -> None:
    while overridden:
        del overridden.pop().forward


def _left_alone(net: Net) -> set[nn.Module]:
    """Find the modules that may run on other weights than those that they hold beforehand."""
    found: set[nn.Module] = set()
    for module in net.modules():
        known = type(module).__module__.partition(".")[0] in _KNOWN_PACKAGES
        if not known or module._forward_pre_hooks or "forward" in vars(module):
            found.update(module.modules())
        elif isinstance(module, Fused):  # it rescales these kernels at each pass
            found.update(module.stable.modules())
    return found


def _foldable_pairs(block: nn.Module, left_alone: set[nn.Module]) -> list[tuple[str, str]]:
    """Name the block's convolutions whose output goes only to a BatchNorm, each with that norm."""
    layers: dict[str, Any] = {
        name: layer
        for name, layer in block._modules.items()
        if layer is not None and layer not in left_alone and not layer._forward_hooks
    }
    in_sequence = type(block).forward is nn.Sequential.forward
    pairs = pairwise(block._modules) if in_sequence else _PAIRS.get(type(block).__module__, [])
    return [
        (conv, norm)
        for conv, norm in pairs
        if type(layers.get(conv)) in _CONVOLUTIONS
        and type(layers.get(norm)) in _NORMS
        and layers[norm].running_mean is not None
    ]


def _with_folded_pairs(
    block: nn.Module, pairs: list[tuple[str, str]], half: torch.dtype | None
) -> nn.Module:
    """Return a shallow copy of the block, whose convolutions do their norms' work too."""
    layers: dict[str, Any] = dict(block._modules)
    for conv_name, norm_name in pairs:
        conv, norm = layers[conv_name], layers[norm_name]
        statistics = norm.running_mean, norm.running_var, norm.eps
        folded = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics, norm.weight, norm.bias)
        layers[conv_name], layers[norm_name] = _with_weights(conv, *folded, half), _IDENTITY
    faster = copy(block)
    faster._modules = layers
    return faster


def _with_weights(layer: nn.Module, weight: Any, bias: Any, half: torch.dtype | None) -> nn.Module:
    """Return a shallow copy of the layer that has these weights, cast to `half` if it is given."""
    faster = copy(layer)
    # Plain attributes hide the parameters, which the copy shares with the layer.
    vars(faster).update(weight=weight.to(half), bias=None if bias is None else bias.to(half))
    return faster


def _under_autocast(
    device: str, faster: Callable[..., Any], usual: Callable[..., Any], *given: Any, **named: Any
) -> Any:
    """Use the cast weights, unless a model has turned autocast off to keep this part precise."""
    return (faster if torch.is_autocast_enabled(device) else usual)(*given, **named)
