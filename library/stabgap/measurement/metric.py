"""What an entry of `evaluation.metrics` names."""

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import Field
from torch import Tensor

from stabgap.errors import StabgapError
from stabgap.measurement.isolation import isolated
from stabgap.registry import Component
from stabgap.spec.base import Section

MAX_NAME = 100


class Metric(Component):
    """Subclass, write `measure`, and decorate with `stabgap.register`."""

    kind = "metric"

    class Config(Section):
        name: str = Field(description="The metric. Its own options stand beside it.")

    def __init__(self, config: Any) -> None:
        self.config = config

    def measure(
        self, scores: Tensor, labels: Tensor, features: Tensor
    ) -> Mapping[str, Tensor | float]:
        """Named numbers, from one classifier's N × classes scores on the test images so far."""
        raise NotImplementedError(f"{type(self).__name__} needs a `measure` method")


def measure_all(
    metrics: Iterable[Metric], scores: Tensor, labels: Tensor, features: Tensor
) -> dict[str, Tensor | float]:
    """A tensor stays on its device, so that nothing here waits for it."""
    values: dict[str, Tensor | float] = {}
    for metric in metrics:
        who = f"the metric {metric.config.name}"
        given: Any = isolated(metric.measure, scores, labels, features)
        if not isinstance(given, Mapping):
            raise StabgapError(f'{who} returned {reprlib.repr(given)}; return {{"name": number}}.')
        for name, value in given.items():
            if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME and name.isprintable()):
                raise StabgapError(
                    f"{who} named a value {reprlib.repr(name)}; "
                    f"use 1 to {MAX_NAME} printable characters."
                )
            if name in values:
                raise StabgapError(f"{who} gives {name!r}, and so does another; rename one.")
            values[name] = _number(value, f"{who} gave {name!r}")
    return values


def _number(value: Any, where: str) -> Tensor | float:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        return value.detach().reshape(()).clone()
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise StabgapError(
            f"{where} as {reprlib.repr(value)}; reduce it to one number, such as its mean."
        ) from None
