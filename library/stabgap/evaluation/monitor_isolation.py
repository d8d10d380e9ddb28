"""Evaluating a user's model so that their training goes on as if nothing had happened."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from stabgap.runtime import separate_randomness

_HARMLESS_TRAIN = ("torch.", "transformers.modeling_utils")
"""Where `train` and `eval` are known to change no weights."""


@contextmanager
def undisturbed(
    seed: int, models: Iterable[nn.Module], loaders: Iterable[Any], *, any_code: bool = False
) -> Iterator[None]:
    """Put models in eval mode without gradient, and afterwards undo whatever the block did to them.

    Args:
        seed: For the block's own random numbers.
        models: Their modes, attributes, buffers and gradients are restored.
        loaders: Loaders or generators, whose random state is restored with the global one.
        any_code: The block may do more than call the models, so their parameters are saved too.
    """
    models = list(models)
    with ExitStack() as stack:
        device = device_of(*models)
        stack.enter_context(separate_randomness(seed, device, _generators(loaders)))
        stack.enter_context(torch.inference_mode(False))  # `explain` takes gradients
        stack.enter_context(torch.no_grad())
        # Within one autocast block, training would reuse the weights cast here, with no gradient.
        stack.callback(torch.clear_autocast_cache)
        for model in models:
            stack.enter_context(_restored(model, parameters=any_code or _has_own_modes(model)))
            if _train_sets_the_mode(model):
                # Only its own `train` can undo what its `eval` does outside its modules.
                stack.callback(model.train if model.training else model.eval)
                model.eval()
            for module in model.modules():  # in case its `train` leaves some in training mode
                module.training = False
        yield


@contextmanager
def uncompiled() -> Iterator[None]:
    """Run compiled code as plain Python. A compiled graph would skip hooks, or compile again."""
    if "torch._dynamo" not in sys.modules:  # then nothing is compiled, and importing it is slow
        yield
        return
    with torch.compiler.set_stance("force_eager"):
        yield


def device_of(*models: nn.Module) -> torch.device:
    tensors = chain.from_iterable(chain(model.parameters(), model.buffers()) for model in models)
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def _generators(loaders: Iterable[Any]) -> list[torch.Generator]:
    """Find the generators that reading the loaders draws from, which training may share."""
    owners = list(loaders)
    owners += [getattr(owner, "batch_sampler", None) for owner in owners]
    owners += [getattr(owner, "sampler", None) for owner in owners]
    found = [*owners, *(getattr(owner, "generator", None) for owner in owners)]
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def _train_sets_the_mode(model: nn.Module) -> bool:
    """Return False for a model whose `train` is a training loop, which needs arguments."""
    try:
        inspect.signature(model.train).bind()
    except TypeError:
        return False
    return True


def _has_own_modes(model: nn.Module) -> bool:
    """Return whether a change of mode may change weights, as merging an adapter does."""
    kinds = {type(module) for module in model.modules()}
    methods = [method for kind in kinds for method in (kind.train, kind.eval)]
    return not all(method.__module__.startswith(_HARMLESS_TRAIN) for method in methods)


@contextmanager
def _restored(model: nn.Module, *, parameters: bool) -> Iterator[None]:
    # A lazy module builds itself in its first pass, which cannot be undone.
    built = [module for module in model.modules() if not isinstance(module, LazyModuleMixin)]
    tables: list[dict[str, Any]] = [
        table
        for module in built
        for table in (vars(module), module._parameters, module._buffers, module._modules)
        if isinstance(table, dict)
    ]
    contents = [(table, dict(table)) for table in tables]
    modes = [(module, module.training) for module in model.modules()]
    gradients = [(p, p.requires_grad, p.grad) for p in model.parameters() if not is_lazy(p)]
    values = [(t, t.data, t.detach().clone()) for t in _dense(model.buffers())]
    if parameters:  # on the host, since the device may have no room for a second model
        values += [(p, p.data, p.detach().to("cpu", copy=True)) for p in _dense(model.parameters())]
    for parameter, _, _ in gradients:
        parameter.grad = None
    try:
        yield
    finally:
        for table, content in contents:
            table.clear()
            table.update(content)
        for module, training in modes:
            module.training = training
        # Through `data`, so that a backward pass which is still to come sees no change.
        for tensor, data, saved in values:
            tensor.data = data
            if not torch.equal(data.to(saved.device), saved):
                data.copy_(saved)
        for parameter, trains, gradient in gradients:
            parameter.requires_grad, parameter.grad = trains, gradient


def _dense(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if not is_lazy(tensor) and tensor.layout == torch.strided]
