"""A-GEM: Averaged Gradient Episodic Memory (Chaudhry et al., 2019).

With `stream_weight` below 1 it projects the gradient of weighted replay, as Hess et al. (2023) do.
Departure: the reference pass runs in eval mode, so it leaves BatchNorm's statistics alone.
"""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from stabgap.methods.base import FirstTask, Method
from stabgap.methods.er import ER
from stabgap.methods.gradients import gradient_of, set_step_gradient, step_gradient, trained
from stabgap.methods.reference_batches import keep_stream, references
from stabgap.methods.task import Batch
from stabgap.nets.net import Output, evaluating
from stabgap.registry import register
from stabgap.spec.schema import BatchSize


@register("agem")
class AGEM(ER):
    """Removes the part of each gradient that would raise the loss on a batch of exemplars."""

    supports = ("task_labels", "shared_classes", "online")
    first_task = FirstTask("cross-entropy")

    class Config(Method.Config):
        reference_size: BatchSize = Field(256, description="Most exemplars in a reference batch.")
        stream_weight: float = Field(
            1.0, gt=0, le=1, description="Weight of the new images' loss, against the reference's."
        )

    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        return cls.defaults if stated.get("training.online") else {}

    def replay_size(self, fresh: int) -> int:
        size: int = self.config.reference_size
        return size

    def before_step(self, batch: Batch) -> None:
        batch.note = references(batch)
        if self.config.stream_weight == 1:
            keep_stream(batch)

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        weight = self.config.stream_weight if batch.note else 1
        return self.weighted_loss(batch, out, stream=weight, replay=1 - weight)

    def after_backward(self, batch: Batch, out: Output) -> None:
        if not batch.note:
            return
        (x, y), weights = batch.note[0], trained(self)
        with evaluating(self):
            loss = self.task.cross_entropy(self.net(x).logits, y)
            reference = gradient_of(self.net, loss, weights)
        gradient = step_gradient(weights)
        self.log("projected", gradient @ reference < 0)
        set_step_gradient(weights, project(gradient, reference))


def project(gradient: Tensor, reference: Tensor) -> Tensor:
    """The nearest vector whose inner product with `reference` is not negative."""
    conflict, length = gradient @ reference, reference @ reference
    return gradient - torch.where((conflict < 0) & (length > 0), conflict / length, 0) * reference
