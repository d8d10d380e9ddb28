"""The nearest-mean classifiers of the stability-gap paper.

`nmc` and its oracle follow the paper's code, and `nmc_euclidean` its equation 1. `nme` is the
rule of iCaRL and PyCIL, which differs in whose features make a new class's mean.
"""

from typing import Literal

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from stabgap.evaluation.classifiers.base import ClassMeans
from stabgap.registry import register


@register("nmc")
class NMC(ClassMeans):
    """The nearest class mean, by cosine."""

    def mean_of(self, features: Tensor) -> Tensor:
        return F.normalize(features, dim=1).mean(0)

    def finished(self, means: Tensor) -> Tensor:
        return F.normalize(means, dim=1)

    def scores(self, features: Tensor) -> Tensor:
        return nmc_scores(features, self.means)


@register("nmc_oracle")
class OracleNMC(NMC):
    """NMC with means from all training images so far."""

    class Config(NMC.Config):
        fit_on: Literal["seen"] = Field("seen", description="For any other, use nmc.")


@register("nme")
class NME(NMC):
    """iCaRL's nearest mean of exemplars: NMC, with the new classes' means from exemplars too."""

    class Config(NMC.Config):
        fit_on: Literal["memory"] = Field("memory", description="For any other, use nmc.")


@register("nmc_euclidean")
class EuclideanNMC(ClassMeans):
    """The nearest class mean, by distance between raw features."""

    def mean_of(self, features: Tensor) -> Tensor:
        return features.double().mean(0)

    def scores(self, features: Tensor) -> Tensor:
        raw, means = features.double(), self.means
        return 2 * raw @ means.T - raw.square().sum(1, keepdim=True) - means.square().sum(1)


def nmc_scores(features: Tensor, means: Tensor) -> Tensor:
    """Return minus the squared distance from each normalised feature to each prototype."""
    unit = F.normalize(features, dim=1)
    return 2 * unit @ means.T - unit.square().sum(1, keepdim=True) - means.square().sum(1)
