"""What SI and MAS share: a pull on each backbone weight, in proportion to its importance."""

from typing import Any

import torch
from torch import Tensor, nn

from stabgap.methods.gradients import flat
from stabgap.methods.softmax import ExemplarFree
from stabgap.methods.task import Batch
from stabgap.nets.net import Net, Output


class ImportancePenalty(ExemplarFree):
    """CE + strength·Σ importance·(θ − anchor)². A subclass sets both at each task's end."""

    def __init__(self, config: Any, net: Net) -> None:
        super().__init__(config, net)
        self.anchor = nn.Buffer(self.position().detach())
        self.importance = nn.Buffer(torch.zeros_like(self.anchor))

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        terms = super().loss(batch, out)
        if not self.task.first:
            terms["anchor"] = (self.stiffness() * (self.position() - self.anchor).square()).sum()
        return terms

    def position(self) -> Tensor:
        """Return the backbone's weights as one vector."""
        return flat(self.net.extractor.parameters())

    def stiffness(self) -> Tensor:
        """Return each weight's pull, capped where an SGD step would overshoot its anchor."""
        training, strength = self.task.spec.training, float(self.config.strength)
        rate = training.lr * training.backbone_lr_factor
        return (strength * self.importance).clamp(max=1 / (2 * rate))
