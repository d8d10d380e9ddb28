"""The form in which each part of a run gives its state to a checkpoint."""

from typing import Any

from torch import Tensor

Tensors = dict[str, Tensor]
FileHeader = dict[str, Any]
"""Plain JSON."""
Saved = tuple[Tensors, FileHeader]


def under(prefix: str, tensors: Tensors) -> Tensors:
    """Put a prefix and a slash before each name."""
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def within(prefix: str, tensors: Tensors) -> Tensors:
    """Return the tensors that were put `under` a prefix, with their former names."""
    start = f"{prefix}/"
    return {name.removeprefix(start): t for name, t in tensors.items() if name.startswith(start)}
