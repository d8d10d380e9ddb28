"""Evaluating in the middle of another's training, and leaving no trace in it or in its output."""

from __future__ import annotations

import io
import logging
import random
import warnings
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, Iterator

import numpy as np
import torch
from torch import Tensor, nn


@contextmanager
def undisturbed(learner: Any) -> Iterator[None]:
    """Print nothing within the block, and then undo what it did to the learner and to randomness.

    A code base's evaluation may switch modes, draw random numbers, move BatchNorm's statistics,
    merge adapters into weights, or cache class means. So this restores the attributes of the
    learner and of each module that it holds, with their lists, dictionaries and tensors.
    """
    with ExitStack() as undo:
        _keep_random_state(undo)
        _keep_attributes(undo, learner)
        _silence(undo)
        yield


def _keep_random_state(undo: ExitStack) -> None:
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    if torch.cuda.is_initialized():
        undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
    undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())


def _keep_attributes(undo: ExitStack, learner: Any) -> None:
    waiting, visited = [vars(learner)], {id(learner)}
    while waiting:
        value: Any = waiting.pop()
        if id(value) in visited:
            continue
        visited.add(id(value))
        if isinstance(value, nn.Module):
            waiting.append(vars(value))
        elif isinstance(value, dict):
            undo.callback(_restore_dict, value, list(value.items()))
            waiting.extend(value.values())
        elif isinstance(value, (list, tuple)):
            if isinstance(value, list):
                undo.callback(value.__setitem__, slice(None), list(value))
            waiting.extend(value)
        elif isinstance(value, Tensor) and value.layout == torch.strided:
            # The copy is on the host, so that it takes none of the GPU's memory.
            undo.callback(_restore_tensor, value, value.data, value.data.to("cpu", copy=True))
        elif isinstance(value, (torch.Generator, np.random.RandomState)):
            generator: Any = value
            undo.callback(generator.set_state, generator.get_state())
        elif isinstance(value, np.random.Generator):
            undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)


def _restore_dict(mapping: dict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    same = len(mapping) == len(items) and all(
        key in mapping and mapping[key] is value for key, value in items
    )
    if not same:
        mapping.clear()
        mapping.update(items)


def _restore_tensor(tensor: Tensor, data: Tensor, values: Tensor) -> None:
    if tensor.data_ptr() != data.data_ptr() or tensor.shape != data.shape:
        tensor.data = data
    if not torch.equal(data.cpu(), values):
        data.copy_(values)


def _silence(undo: ExitStack) -> None:
    undo.enter_context(redirect_stdout(io.StringIO()))
    undo.enter_context(redirect_stderr(io.StringIO()))
    undo.callback(logging.disable, logging.root.manager.disable)
    logging.disable(logging.CRITICAL)
    # `catch_warnings` would make Python forget which warnings it has shown, and show them again.
    filters: Any = warnings.filters
    undo.callback(filters.__setitem__, slice(None), list(filters))
    filters.insert(0, ("ignore", None, Warning, None, 0))
