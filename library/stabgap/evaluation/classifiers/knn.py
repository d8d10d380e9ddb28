"""k nearest neighbours, with the classes balanced."""

import torch
from pydantic import Field
from torch import Tensor

from stabgap.evaluation.classifiers.base import Classifier, in_blocks, unit
from stabgap.registry import register


@register("knn")
class KNN(Classifier):
    """A vote of the nearest fitted images by cosine, each weighted by 1 ÷ its class's size."""

    pure = True

    class Config(Classifier.Config):
        k: int = Field(20, ge=1, le=10_000, description="Neighbours that vote.")

    def fit(self, features: Tensor, labels: Tensor, classes: int) -> None:
        self.fitted, self.labels = unit(features), labels
        # `bincount` would wait for the device.
        sizes = labels.new_zeros(classes).index_add_(0, labels, torch.ones_like(labels))
        self.sizes = sizes.double()

    def scores(self, features: Tensor) -> Tensor:
        return in_blocks(self._votes, unit(features), len(self.fitted))

    def _votes(self, features: Tensor) -> Tensor:
        k = min(self.config.k, len(self.fitted))
        voters = self.labels[(features @ self.fitted.T).topk(k, sorted=False).indices]
        votes = voters.new_zeros(len(features), len(self.sizes))
        # Counted before they are divided, so that equal shares tie exactly.
        return votes.scatter_add(1, voters, torch.ones_like(voters)) / self.sizes
