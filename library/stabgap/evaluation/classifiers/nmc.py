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

    def prepared(self, features: Tensor) -> Tensor:
        return F.normalize(features, dim=1)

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

    def prepared(self, features: Tensor) -> Tensor:
        return features.double()

    def scores(self, features: Tensor) -> Tensor:
        return _minus_squared_distances(features.double(), self.means)


def nmc_scores(features: Tensor, means: Tensor) -> Tensor:
    """Return minus the squared distance from each normalised feature to each prototype."""
    return _minus_squared_distances(F.normalize(features, dim=1), means)


def _minus_squared_distances(points: Tensor, means: Tensor) -> Tensor:
    products = 2 * points @ means.T
    return products.sub_(points.square().sum(1, keepdim=True)).sub_(means.square().sum(1))
