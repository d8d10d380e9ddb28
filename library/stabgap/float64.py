"""Where work in float64 runs. Apple's GPU has no such type, so it hands that work to the CPU."""

import torch
from torch import Tensor

LACKING = {"mps"}
"""The types of device that have no float64."""


def device_for(device: torch.device) -> torch.device:
    return torch.device("cpu") if device.type in LACKING else device


def able(tensor: Tensor) -> Tensor:
    """The same values and type, on a device where they can become float64."""
    return tensor.to(device_for(tensor.device))


def of(tensor: Tensor) -> Tensor:
    """In place of `tensor.double()`. The result may be on the CPU."""
    return able(tensor).double()
