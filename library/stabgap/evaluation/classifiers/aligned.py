"""SLCA's classifier alignment (Zhang et al., 2023).

Departure: the paper starts from the trained head. A classifier sees features alone, so this one
starts from the directions of the class means.
"""

import math

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from stabgap import heartbeat
from stabgap.evaluation.classifiers.base import Classifier, FitOn, by_class, mean_padded
from stabgap.registry import register
from stabgap.runtime import sent
from stabgap.spec.schema import Passes, Positive

_DRAWS = 256
"""Features drawn for each class in an epoch, and in a batch."""
_RIDGE = 1e-4


@register("aligned")
class Aligned(Classifier):
    """A linear head, trained on features drawn from each class's stored Gaussian."""

    keeps_classes = True
    pure = True

    class Config(Classifier.Config):
        fit_on: FitOn | None = Field("stored", description="The training images behind it.")
        epochs: Passes = Field(5, description="Each draws 256 features for every class.")
        lr: Positive = Field(0.01, description="Of SGD, at the start of a cosine.")
        temperature: Positive = Field(0.1, description="Of the normalised logits.")

    @torch.inference_mode(False)
    @torch.enable_grad()
    def fit(self, features: Tensor, labels: Tensor, classes: int) -> None:
        means, roots, tasks = self._gaussians(features, labels, classes).values()
        # An older class's features have moved further from its mean, which is shrunk for that.
        centres = means * (0.9 + 0.1 * (tasks + 1) / (tasks.max() + 1))[:, None]
        in_task = F.one_hot(tasks).float()
        weight = F.normalize(means, dim=1).requires_grad_()
        bias = means.new_zeros(classes, requires_grad=True)
        optimiser = torch.optim.SGD([weight, bias], momentum=0.9, weight_decay=5e-4)
        generator, config = torch.Generator().manual_seed(0), self.config
        for epoch in range(config.epochs):
            heartbeat.beat()
            rate = config.lr * (1 + math.cos(math.pi * epoch / config.epochs)) / 2
            optimiser.param_groups[0]["lr"] = rate
            noise = torch.randn(classes, _DRAWS, means.shape[1], generator=generator)
            drawn = (centres[:, None] + sent(noise, means.device) @ roots.mT).flatten(0, 1)
            order = sent(torch.randperm(len(drawn), generator=generator), means.device)
            for rows in order.split(_DRAWS):
                logits = F.linear(drawn[rows], weight, bias)
                length = (logits.square() @ in_task + 1e-14).sqrt().mean(1, keepdim=True)
                optimiser.zero_grad()
                F.cross_entropy(logits / (config.temperature * length), rows // _DRAWS).backward()
                optimiser.step()
        self.weight, self.bias = weight.detach(), bias.detach()

    def scores(self, features: Tensor) -> Tensor:
        return F.linear(features.float(), self.weight, self.bias)

    def end_task(self, features: Tensor, labels: Tensor, classes: int) -> None:
        self.state = self._gaussians(features, labels, classes)

    def _gaussians(self, features: Tensor, labels: Tensor, classes: int) -> dict[str, Tensor]:
        """Return each class's mean, a root of its covariance, and its task, fresh or as kept."""
        width, kept = features.shape[1], self.state
        means = features.new_zeros(classes, width, dtype=torch.float32)
        roots = means.new_zeros(classes, width, width)
        tasks = labels.new_full((classes,), int(kept["tasks"].max()) + 1 if kept else 0)
        gaussians = {"means": means, "roots": roots, "tasks": tasks}
        for name, earlier in kept.items():
            gaussians[name][tuple(map(slice, earlier.shape))] = earlier  # features may have widened
        if kept:
            means[: len(kept["means"])] = mean_padded(kept["means"], features.float())
        present, groups = by_class(features.double(), labels)
        for label, group in zip(present.tolist(), groups, strict=True):
            means[label] = mean = group.mean(0)
            covariance = (group - mean).T @ (group - mean) / max(1, len(group) - 1)
            covariance.diagonal().add_(_RIDGE)
            # The ridge makes it positive definite, and checking that would wait for the device.
            roots[label] = torch.linalg.cholesky_ex(covariance).L
        return gaussians
