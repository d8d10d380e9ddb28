"""Ways to run a network in training: with its statistics left alone, or in less memory."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from stabgap.nets.net import Features, Net, Output
from stabgap.spec.schema import Training

_CONTAINERS = (nn.Sequential, nn.ModuleList)
_Wiring = dict[nn.Module, dict[str, Any]]


@contextmanager
def keeping_statistics(module: nn.Module) -> Iterator[None]:
    """Discard what happens meanwhile to the buffers of submodules that are in training mode.

    BatchNorm still normalises by the batch. The block works on copies, since writing the old values
    back would spoil a backward pass that has yet to run.
    """
    originals = [
        (layer, name, buffer)
        for layer in module.modules()
        if layer.training
        for name, buffer in layer.named_buffers(recurse=False)
    ]
    for layer, name, buffer in originals:
        setattr(layer, name, buffer.clone())
    try:
        yield
    finally:
        for layer, name, buffer in originals:
            setattr(layer, name, buffer)


def training_pass(net: Net, x: Tensor, *, training: Training, maps: bool) -> Output:
    """Run a batch through the network, saving memory in the ways that `training` asks for.

    Without `maps`, a pass that saves memory drops the stages' outputs.
    """
    if not (training.micro_batch_size or training.activation_checkpointing):
        out: Output = net(x)
        return out

    def embed(inputs: Tensor) -> Features:
        with _recomputing_blocks(net) if training.activation_checkpointing else nullcontext():
            features, stages = net.embed(inputs)
        return features, stages if maps else []

    # BatchNorm cannot train on one example, so no piece has only one.
    count = min(math.ceil(len(x) / (training.micro_batch_size or len(x))), len(x) // 2)
    features, stages = _in_pieces(net, embed, x, count) if count > 1 else embed(x)
    return Output(net.head.training_logits(features), features, stages)


def _in_pieces(net: Net, embed: Callable[[Tensor], Features], x: Tensor, count: int) -> Features:
    """Embed a batch so that only one piece's activations are held at a time.

    The loss still sees the whole batch, so no method needs to know. The backward pass starts with
    the last piece, and computes each earlier one again when it gets there.
    """
    # Every count-th row, so that each piece has its share of the stream and of the exemplars.
    pieces = [x[start::count].clone() for start in range(count)]
    results = [_recomputed(net, embed, piece) for piece in pieces[:-1]] + [embed(pieces[-1])]
    rows = torch.arange(len(x), device=x.device)
    order = torch.cat([rows[start::count] for start in range(count)]).argsort()
    features, stages = zip(*results, strict=True)
    maps = [torch.cat(stage)[order] for stage in zip(*stages, strict=True)]
    return torch.cat(features)[order], maps


@contextmanager
def _recomputing_blocks(net: Net) -> Iterator[None]:
    """Make each block of the backbone keep only its input for the backward pass."""
    with ExitStack() as patches:
        for block in dict.fromkeys(_blocks(net.extractor)):
            block.forward = partial(_through_block, block, block.forward)
            patches.callback(delattr, block, "forward")
        yield


def _blocks(module: nn.Module) -> list[nn.Module]:
    """Find the innermost groups of layers that stand in a sequence, such as residual blocks."""
    found = []
    for child in module.children():
        if inner := _blocks(child):
            found += inner
        elif isinstance(module, _CONTAINERS) and list(child.children()):
            found.append(child)
    # A list is never called, and a `forward` that is an attribute is someone else's to keep.
    return [b for b in found if not isinstance(b, nn.ModuleList) and "forward" not in vars(b)]


def _through_block(
    block: nn.Module, forward: Callable[..., Any], *inputs: Any, **options: Any
) -> Any:
    def on_copies(*given: Any) -> Any:  # a block may begin with a ReLU that works in place
        return forward(*(v.clone() if isinstance(v, Tensor) else v for v in given), **options)

    return _recomputed(block, on_copies, *inputs)


def _recomputed(module: nn.Module, function: Callable[..., Any], *inputs: Any) -> Any:
    """Call a function of `module` now, and again in the backward pass, in place of storing."""
    if not torch.is_grad_enabled():
        return function(*inputs)
    wiring = {
        layer: {name: copy(value) for name, value in attributes.items()}
        for layer, attributes in _wiring(module).items()
    }
    calls = 0

    def call(*given: Any) -> Any:
        nonlocal calls
        calls += 1
        if calls == 1:
            return function(*given)
        with _wired(wiring, module), keeping_statistics(module):
            return function(*given)

    return checkpoint(call, *inputs, use_reentrant=False)


def _wiring(module: nn.Module) -> _Wiring:
    """Note what may differ by the backward pass, in each layer of a module.

    That is its mode, its hooks, such as a prompt's, and swapped-in weights, such as AANet's.
    """
    return {
        layer: {
            name: value
            for name, value in vars(layer).items()
            if name in ("training", "_parameters") or name.startswith("_forward_")
        }
        for layer in module.modules()
    }


@contextmanager
def _wired(wiring: _Wiring, module: nn.Module) -> Iterator[None]:
    before = _wiring(module)
    for layer, attributes in wiring.items():
        vars(layer).update(attributes)
    try:
        yield
    finally:
        for layer, attributes in before.items():
            vars(layer).update(attributes)
