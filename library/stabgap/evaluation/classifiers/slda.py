"""Streaming linear discriminant analysis (Hayes and Kanan, 2020)."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from stabgap.evaluation.classifiers.base import Classifier, by_class
from stabgap.registry import register
from stabgap.runtime import sent


@register("slda")
class SLDA(Classifier):
    """The nearest class mean under one covariance, which all classes share."""

    pure = True

    class Config(Classifier.Config):
        shrinkage: float = Field(1e-4, gt=0, le=1, description="Share of the identity mixed in.")
        covariance: Literal["pooled", "streaming"] = Field(
            "pooled", description="Within classes, or the paper's estimate, which depends on order."
        )

    def fit(self, features: Tensor, labels: Tensor, classes: int) -> None:
        raw, shrinkage = features.double(), self.config.shrinkage
        means = torch.stack([group.mean(0) for group in by_class(raw, labels)[1]])
        pooled = self.config.covariance == "pooled"
        errors = raw - means[labels] if pooled else _streaming_errors(raw, labels)
        covariance = errors.T @ errors * ((1 - shrinkage) / len(raw))
        covariance.diagonal().add_(shrinkage)
        self.weight: Tensor = torch.linalg.solve(covariance, means.T)
        self.bias: Tensor = -(means.T * self.weight).sum(0) / 2

    def scores(self, features: Tensor) -> Tensor:
        return features.double() @ self.weight + self.bias


def _streaming_errors(features: Tensor, labels: Tensor) -> Tensor:
    """Unrolled, the paper's update is a sum of n/(n+1)·eeᵀ, with e taken from the mean so far."""
    errors = torch.empty_like(features)
    earlier = torch.arange(len(features), device=features.device)
    by_label = by_class(earlier, labels)[1]
    # A GPU has no deterministic cumsum, so the host takes all the classes' at once.
    groups = features[torch.cat(list(by_label))].cpu().split([len(rows) for rows in by_label])
    for rows, group in zip(by_label, groups, strict=True):
        before = (group.cumsum(0) - group) / torch.arange(len(group))[:, None].clamp(min=1)
        errors[rows] = sent(group - before, features.device)
    return errors * (earlier.double() / (earlier + 1)).sqrt()[:, None]
