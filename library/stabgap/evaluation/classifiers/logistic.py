"""A linear head fitted afresh, with the classes balanced."""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from stabgap.evaluation.classifiers.base import Classifier, unit
from stabgap.evaluation.lbfgs import minimise
from stabgap.registry import register
from stabgap.spec.schema import Passes, Positive


@register("logistic")
class Logistic(Classifier):
    """Logistic regression on normalised features, by L-BFGS from zero."""

    pure = True

    class Config(Classifier.Config):
        strength: Positive = Field(1e-4, description="Weight of half the weights' squared size.")
        iterations: Passes = Field(100, description="The most steps of L-BFGS.")

    def fit(self, features: Tensor, labels: Tensor, classes: int) -> None:
        inputs, strength = unit(features), float(self.config.strength)
        targets = F.one_hot(labels, classes).to(inputs)
        shares: Tensor = 1 / (classes * targets.sum(0)[labels, None])
        sizes = [inputs.shape[1] * classes, classes]

        def weight_and_bias(point: Tensor) -> tuple[Tensor, Tensor]:
            weight, bias = point.split(sizes)
            return weight.view(-1, classes), bias

        # The gradient is written out, so that a caller's inference mode makes no difference.
        def objective(point: Tensor) -> tuple[Tensor, Tensor]:
            weight, bias = weight_and_bias(point)
            logs: Tensor = (inputs @ weight + bias).log_softmax(1)
            errors = shares * (logs.exp() - targets)
            loss = strength / 2 * weight.square().sum() - (shares * targets * logs).sum()
            return loss, torch.cat(
                [(inputs.T @ errors + strength * weight).flatten(), errors.sum(0)]
            )

        best = minimise(
            objective, inputs.new_zeros(sum(sizes)), self.config.iterations, tolerance=1e-8
        )
        self.weight, self.bias = weight_and_bias(best)

    def scores(self, features: Tensor) -> Tensor:
        return unit(features) @ self.weight + self.bias
