"""Calling a plug-in so that neither training nor another classifier can tell."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from stabgap.any_device import seeded
from stabgap.registry import is_built_in

T = TypeVar("T")


def isolated(hook: Callable[..., T], *arguments: Any) -> T:
    """A plug-in's bound method gets copies of the tensors, and its own seeded random stream."""
    if is_built_in(type(hook.__self__)):  # type: ignore[attr-defined]
        return hook(*arguments)
    copies = [given.clone() if isinstance(given, Tensor) else given for given in arguments]
    device = next(given.device for given in copies if isinstance(given, Tensor))
    with seeded(0, device):
        return hook(*copies)
