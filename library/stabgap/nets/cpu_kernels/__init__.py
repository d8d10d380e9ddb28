"""Layers that compute the same functions as torch's, and do so faster on some CPUs."""

import torch

_MEASURED_TO_WIN = ("AVX2",)
"""With AVX-512 the CIFAR ResNet-18 trained more slowly on them, and others were not measured."""


def win_on(device: torch.device) -> bool:
    """Tell whether these layers beat torch's. No timing decides it, so that runs repeat."""
    return device.type == "cpu" and torch.backends.cpu.get_cpu_capability() in _MEASURED_TO_WIN
