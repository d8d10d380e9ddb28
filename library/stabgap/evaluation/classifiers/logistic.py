"""A linear head fitted afresh, with the classes balanced."""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from stabgap.evaluation.classifiers.base import Classifier, unit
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
        weight, bias = inputs.new_zeros(inputs.shape[1], classes), inputs.new_zeros(classes)

        # The gradient is written out, so that a caller's inference mode makes no difference.
        def loss() -> Tensor:
            logs: Tensor = (inputs @ weight + bias).log_softmax(1)
            errors = shares * (logs.exp() - targets)
            weight.grad, bias.grad = inputs.T @ errors + strength * weight, errors.sum(0)
            return strength / 2 * weight.square().sum() - (shares * targets * logs).sum()

        torch.optim.LBFGS(
            [weight, bias],
            max_iter=self.config.iterations,
            history_size=10,
            line_search_fn="strong_wolfe",
        ).step(loss)
        self.weight: Tensor = weight
        self.bias: Tensor = bias

    def scores(self, features: Tensor) -> Tensor:
        return unit(features) @ self.weight + self.bias
