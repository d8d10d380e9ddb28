"""Ways to run a network in training: with its statistics left alone, or in less memory.

A recomputed pass must see the network as the first one did. So all that a pass changes for its own
length, such as a prompt's hooks, either happens inside what is recomputed or rules recomputing out.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from stabgap.nets.net import Features, Net, Output
from stabgap.spec.schema import Training

_CONTAINERS = (nn.Sequential, nn.ModuleList)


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
    # Hooks, and weights that were swapped in as AANet's are, may be gone by the backward pass.
    inner = list(block.modules())[1:]
    hooked = any(layer._forward_hooks or layer._forward_pre_hooks for layer in inner)
    if hooked or not all(isinstance(weight, nn.Parameter) for weight in block.parameters()):
        return forward(*inputs, **options)

    def on_copies(*given: Any) -> Any:  # a block may begin with a ReLU that works in place
        return forward(*(v.clone() if isinstance(v, Tensor) else v for v in given), **options)

    return _recomputed(block, on_copies, *inputs)


def _recomputed(module: nn.Module, function: Callable[..., Any], *inputs: Any) -> Any:
    """Call a function of `module` now, and again in the backward pass, in place of storing."""
    if not torch.is_grad_enabled():
        return function(*inputs)
    modes = {layer: layer.training for layer in module.modules()}
    calls = 0

    def call(*given: Any) -> Any:
        nonlocal calls
        calls += 1
        if calls == 1:
            return function(*given)
        with _in_modes(modes), keeping_statistics(module):
            return function(*given)

    return checkpoint(call, *inputs, use_reentrant=False)


@contextmanager
def _in_modes(modes: dict[nn.Module, bool]) -> Iterator[None]:
    before = {layer: layer.training for layer in modes}
    for layer, mode in modes.items():
        layer.training = mode
    try:
        yield
    finally:
        for layer, mode in before.items():
            layer.training = mode
