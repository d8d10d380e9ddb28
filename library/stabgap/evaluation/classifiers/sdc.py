"""Semantic drift compensation (Yu et al., 2020).

Departure: the weights are a softmax, so they cannot all underflow.
"""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from stabgap.evaluation.classifiers.base import ClassMeans, unit
from stabgap.evaluation.classifiers.nmc import nmc_scores
from stabgap.registry import register


@register("sdc")
class SDC(ClassMeans):
    """NMC with stored means, each moved as the new task's images near it have moved."""

    follows_drift = True

    class Config(ClassMeans.Config):
        fit_on: Literal["stored"] = Field("stored", description="It moves stored means.")
        sigma: float = Field(0.3, ge=1e-3, description="How near an image must be to count.")

    def drift(self, before: Tensor, now: Tensor) -> None:
        self.before, self.now = unit(before), unit(now)

    def moved(self, kept: Tensor) -> Tensor:
        return kept + semantic_drift(kept, self.before, self.now, self.config.sigma)

    def prepared(self, features: Tensor) -> Tensor:
        return unit(features)

    def scores(self, features: Tensor) -> Tensor:
        return nmc_scores(features.double(), unit(self.means))


def semantic_drift(means: Tensor, before: Tensor, now: Tensor, sigma: float) -> Tensor:
    weights = (-torch.cdist(means, before).square() / (2 * sigma**2)).softmax(1)
    return weights @ (now - before)
