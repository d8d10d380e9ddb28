"""Learnable drift compensation (Gomez-Villa et al., 2024).

Departure: least squares with a small ridge towards the identity, in place of 20 epochs of Adam.
"""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from stabgap.evaluation.classifiers.nmc import EuclideanNMC
from stabgap.registry import register


@register("ldc")
class LDC(EuclideanNMC):
    """Euclidean NMC with stored means, moved by the linear map that best explains the drift."""

    follows_drift = True

    class Config(EuclideanNMC.Config):
        fit_on: Literal["stored"] = Field("stored", description="It moves stored means.")
        strength: float = Field(
            1e-4, ge=1e-12, description="Of the ridge, as a share of the features' mean square."
        )

    def drift(self, before: Tensor, now: Tensor) -> None:
        before, now = before.double(), now.double()
        gram = before.T @ before
        diagonal = gram.diagonal()
        diagonal += (self.config.strength * diagonal.mean()).clamp(min=1e-30)
        self.change: Tensor = torch.linalg.solve(gram, before.T @ (now - before))
        """The map's transpose, less the identity."""

    def moved(self, kept: Tensor) -> Tensor:
        return kept + kept @ self.change
