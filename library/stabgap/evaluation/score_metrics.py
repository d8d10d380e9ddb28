"""The entries of `evaluation.metrics`: numbers from scores, features or weights."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from stabgap.errors import StabgapError
from stabgap.evaluation.classifiers.base import isolated
from stabgap.registry import Component, register
from stabgap.spec.section import Section

MAX_NAME = 100


class Metric(Component):
    """Computes named numbers from a classifier's scores. Write `measure`, and register it."""

    kind = "metric"
    reads_features: ClassVar[bool] = True
    """If False, a Monitor that scores only the head need not be given features."""
    reads_weights: ClassVar[bool] = False
    """If True, `measure_weights` is called in place of `measure`."""
    pure: ClassVar[bool] = False
    """It changes no argument and draws no random numbers from torch, so it needs no copies."""

    class Config(Section):
        name: str = Field(description="The metric. Its own options stand beside it.")

    def __init__(self, config: Any) -> None:
        self.config = config

    def measure(
        self, scores: Tensor, labels: Tensor, features: Tensor
    ) -> Mapping[str, Tensor | float]:
        """Return named numbers for one classifier at one evaluation.

        Args:
            scores: N × classes scores of the test examples so far.
            labels: Their N classes, numbered from 0.
            features: The N × d features that the classifier read.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a `measure` method")

    def measure_weights(self, *parameters: Tensor) -> Mapping[str, Tensor | float]:
        """Return named numbers for the network that a classifier reads, at one evaluation.

        Args:
            parameters: Those of the backbone and the head.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a `measure_weights` method")


@register("ece")
class CalibrationError(Metric):
    """How far the softmax's confidence is from the accuracy, from 0 to 1."""

    reads_features = False
    pure = True

    class Config(Metric.Config):
        bins: int = Field(15, ge=1, le=1000, description="Equal ranges of confidence.")

    def measure(self, scores: Tensor, labels: Tensor, features: Tensor) -> dict[str, Tensor]:
        confidence = scores.double().softmax(1).amax(1)
        excess = confidence - (scores.argmax(1) == labels).double()
        bins = self.config.bins
        # A bin holds its upper edge. Scores without a softmax give NaN, whichever bin they go to.
        members = F.one_hot((confidence.nan_to_num(1) * bins).ceil().long() - 1, bins).double()
        return {"ece": (excess @ members).abs().sum() / len(labels)}


@register("loss")
class CrossEntropy(Metric):
    """The mean cross-entropy of the scores' softmax, in nats."""

    reads_features = False
    pure = True

    def measure(self, scores: Tensor, labels: Tensor, features: Tensor) -> dict[str, Tensor]:
        return {"loss": F.cross_entropy(scores.double(), labels)}


@register("effective_rank")
class EffectiveRank(Metric):
    """How many directions the features use: exp of the entropy of their singular values' shares."""

    pure = True

    def measure(self, scores: Tensor, labels: Tensor, features: Tensor) -> dict[str, Tensor]:
        # The SVD refuses what is not finite, and a divergence has a message of its own.
        values = torch.linalg.svdvals(features.double().nan_to_num(0, 0, 0))
        return {"effective_rank": torch.special.entr(values / values.sum()).sum().exp()}


@register("dormant_units")
class DormantUnits(Metric):
    """The share of the features that are hardly ever active, beside the others."""

    pure = True

    class Config(Metric.Config):
        threshold: float = Field(
            0.025,
            ge=0,
            lt=1,
            description="A unit is dormant if its mean absolute value is at most this share of the "
            "mean over all units. At 0, only units that are never active count.",
        )

    def measure(self, scores: Tensor, labels: Tensor, features: Tensor) -> dict[str, Tensor]:
        activity = features.double().abs().mean(0)
        dormant = activity <= self.config.threshold * activity.mean()
        return {"dormant_units": dormant.double().mean()}


@register("weight_norm")
class WeightNorm(Metric):
    """The Euclidean norm of all the network's parameters together."""

    reads_features = False
    reads_weights = True
    pure = True

    def measure_weights(self, *parameters: Tensor) -> dict[str, Tensor]:
        return {"weight_norm": torch.stack([p.float().norm() for p in parameters]).norm()}


def measure_all(
    metrics: Iterable[Metric],
    scores: Tensor,
    labels: Tensor,
    features: Tensor,
    parameters: Sequence[Tensor] | None = None,
) -> dict[str, Tensor | float]:
    """Collect the metrics' values. A tensor stays on its device, so that nothing waits for it."""
    values: dict[str, Tensor | float] = {}
    for metric in metrics:
        who = f"the metric {metric.config.name}"
        given: Any
        if not metric.reads_weights:
            given = isolated(metric.measure, scores, labels, features, pure=metric.pure)
        elif parameters:
            given = isolated(metric.measure_weights, *parameters, pure=metric.pure)
        else:
            raise StabgapError(f"{who} reads the model's weights; use Monitor.observe_model.")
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
