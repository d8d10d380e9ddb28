"""SI: Synaptic Intelligence (Zenke et al., 2017).

Departures: importance has a floor of 0, since a negative one would push a weight away without
bound, and the pull has a cap.
"""

import torch
from pydantic import Field
from torch import nn

from stabgap.methods.base import FirstTask
from stabgap.methods.gradients import step_gradient
from stabgap.methods.importance_penalty import ImportancePenalty
from stabgap.methods.task import Batch, Task
from stabgap.nets.net import Net, Output
from stabgap.registry import register
from stabgap.spec.schema import Positive


@register("si")
class SI(ImportancePenalty):
    """Holds each weight in proportion to how much its moves have lowered the loss."""

    supports = ("task_labels", "shared_classes")
    first_task = FirstTask(
        "cross-entropy, with a path integral", options=("damping", "anchor_head")
    )

    class Config(ImportancePenalty.Config):
        strength: float = Field(0.1, ge=0, description="Weight of the penalty.")
        damping: Positive = Field(0.1, description="Added to a weight's squared move in a task.")

    def __init__(self, config: Config, net: Net) -> None:
        super().__init__(config, net)
        self.path = nn.Buffer(torch.zeros_like(self.anchor))

    @torch.no_grad()
    def after_backward(self, batch: Batch, out: Output) -> None:
        start, slope = self.position(), step_gradient(self.anchored())
        if not self.task.first:  # taking the penalty's gradient out spares a second backward pass
            slope.addcmul_(self.stiffness(), start - self.anchor, value=-2)
        batch.note = start, slope  # the weights before the update, and the cross-entropy's gradient

    def after_step(self, batch: Batch, out: Output) -> None:
        start, slope = batch.note
        self.path.addcmul_(slope, start.sub_(self.position()))

    @torch.no_grad()
    def end_task(self, task: Task) -> None:
        now = self.position()
        gain = self.path / ((now - self.anchor).square() + self.config.damping)
        self.importance.add_(gain).clamp_(min=0)
        self.anchor.copy_(now)
        self.path.zero_()
