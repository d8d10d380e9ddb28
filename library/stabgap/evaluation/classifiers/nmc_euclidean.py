"""The nearest-mean classifier as the stability-gap paper writes it, in its equation 1."""

from torch import Tensor

from stabgap.measurement.classifiers.means import ClassMeans
from stabgap.registry import register


@register("nmc_euclidean")
class EuclideanNMC(ClassMeans):
    """The nearest class mean, by distance between raw features."""

    def mean_of(self, features: Tensor) -> Tensor:
        return features.double().mean(0)

    def scores(self, features: Tensor) -> Tensor:
        raw, means = features.double(), self.means
        return 2 * raw @ means.T - raw.square().sum(1, keepdim=True) - means.square().sum(1)
