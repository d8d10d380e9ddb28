"""Ridge regression onto one-hot labels, the solver of ACIL and RanPAC."""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from stabgap.evaluation.classifiers.base import Classifier
from stabgap.registry import register
from stabgap.spec.schema import Positive


@register("ridge")
class Ridge(Classifier):
    """A linear map from raw features to one-hot labels, by least squares, with no bias."""

    pure = True

    class Config(Classifier.Config):
        strength: Positive = Field(1.0, description="Weight of the map's squared size.")
        balanced: bool = Field(True, description="Weigh each image by 1 ÷ its class's size.")

    def fit(self, features: Tensor, labels: Tensor, classes: int) -> None:
        raw = features.double()
        weighted = raw / labels.bincount()[labels, None] if self.config.balanced else raw
        gram = weighted.T @ raw
        gram.diagonal().add_(self.config.strength)
        self.map: Tensor = torch.linalg.solve(gram, weighted.T @ F.one_hot(labels, classes).to(raw))

    def scores(self, features: Tensor) -> Tensor:
        return features.double() @ self.map
