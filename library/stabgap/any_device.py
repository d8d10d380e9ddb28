"""Copying and randomness, which differ between a CPU, NVIDIA's GPUs and Apple's."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

_GPUS = ("cuda", "mps")


def sent(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """On the device, without making the host wait for it."""
    tensor = (
        values if isinstance(values, Tensor) else torch.from_numpy(np.ascontiguousarray(values))
    )
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.pin_memory()
    # Apple's GPU would read the source after it has been freed: PyTorch issue 139550.
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


def random_state(device: torch.device) -> dict[str, Tensor]:
    """torch's, for the CPU and for this device, by their types."""
    state = {"cpu": torch.get_rng_state()}
    if device.type in _GPUS:
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: Mapping[str, Tensor], device: torch.device) -> None:
    """It may be from another type of device."""
    torch.set_rng_state(state["cpu"])
    if device.type in _GPUS and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """torch's draws inside depend on `seed` alone, and no draw outside depends on them."""
    before = random_state(device)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
    try:
        yield
    finally:
        set_random_state(before, device)
