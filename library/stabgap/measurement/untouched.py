"""What measuring must leave as it found it."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from stabgap.any_device import seeded


@contextmanager
def own_randomness(
    seed: int, device: torch.device, generators: Iterable[torch.Generator] = ()
) -> Iterator[None]:
    """Draws inside depend on `seed` alone, and no draw outside depends on them."""
    python, numpy = random.getstate(), np.random.get_state()
    states = [(generator, generator.get_state()) for generator in generators]
    with seeded(seed, device):
        try:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
            for generator, state in states:
                generator.set_state(state)


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """By the flags alone: a model's own `train` may do more, such as merging adapters."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        for module, _ in modes:
            module.training = False
        yield
    finally:
        for module, training in modes:
            module.training = training
