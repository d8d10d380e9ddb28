"""The network's own classifier."""

from typing import Any

from pydantic import Field, field_validator
from torch import Tensor

from stabgap.evaluation.classifiers.base import Classifier
from stabgap.registry import register


@register("head")
class HeadClassifier(Classifier):
    """The head that the method trains. It is given the logits in place of features."""

    keeps_classes = True
    pure = True

    class Config(Classifier.Config):
        fit_on: None = Field(None, description="The head is trained, and never fitted.")
        layer: None = Field(None, description="The head reads the final features.")

        @field_validator("fit_on", "layer", mode="before")
        @classmethod
        def _is_trained(cls, value: Any) -> None:
            if value is not None:
                raise ValueError(
                    "the head is trained with the network, on its final features; "
                    "remove this key, or use ridge or logistic"
                )

    def fit(self, features: Tensor, labels: Tensor, classes: int) -> None:
        pass

    def scores(self, features: Tensor) -> Tensor:
        return features
