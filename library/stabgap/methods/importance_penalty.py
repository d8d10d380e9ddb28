"""What EWC, SI and MAS share: a pull on each weight, in proportion to its importance."""

from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from stabgap.methods.gradients import flat
from stabgap.methods.softmax import ExemplarFree
from stabgap.methods.task import Batch, Task
from stabgap.nets.net import Net, Output
from stabgap.registry import find


class Anchored(ExemplarFree):
    """Keeps `anchor`, the weights at the last task's end. Its other buffers are as long."""

    class Config(ExemplarFree.Config):
        anchor_head: bool | None = Field(
            None, description="Hold the head's rows too. Null: where tasks share classes."
        )

    def __init__(self, config: Any, net: Net) -> None:
        super().__init__(config, net)
        self._holds_head = False
        self.anchor = nn.Buffer(torch.zeros(0, device=net.device))  # `grow` fills it

    def grow(self, task: Task) -> None:
        super().grow(task)
        shared = find("scenario", task.spec.scenario.name).component.task_classes != "new"
        stated = self.config.anchor_head
        self._holds_head = shared if stated is None else stated
        added = self.position().detach()[len(self.anchor) :]
        for name, buffer in list(self.named_buffers(recurse=False)):
            grown = (
                torch.cat([buffer, added]) if name == "anchor" else F.pad(buffer, (0, len(added)))
            )
            setattr(self, name, grown)

    def anchored(self) -> list[nn.Parameter]:
        """Return the parameters that are held. A new task's come last, so the others keep place."""
        parameters, head = list(self.net.extractor.parameters()), self.net.head
        if self._holds_head:
            for block, rows in enumerate(head.weights):
                parameters += [rows, head.biases[block]] if head.biases else [rows]
        return parameters

    def position(self) -> Tensor:
        """Return the held weights as one vector."""
        return flat(self.anchored())


class ImportancePenalty(Anchored):
    """CE + strength·Σ importance·(θ − anchor)². A subclass sets both at each task's end."""

    def __init__(self, config: Any, net: Net) -> None:
        super().__init__(config, net)
        self.importance = nn.Buffer(torch.zeros_like(self.anchor))

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        terms = super().loss(batch, out)
        if not self.task.first:
            terms["anchor"] = weighted_square(self.position() - self.anchor, self.stiffness())
        return terms

    def stiffness(self) -> Tensor:
        """Return each weight's pull, capped where an SGD step would overshoot its anchor."""
        training, strength = self.task.spec.training, float(self.config.strength)
        rate = training.lr * training.backbone_lr_factor
        return (strength * self.importance).clamp_(max=1 / (2 * rate))


def weighted_square(drift: Tensor, weights: Tensor) -> Tensor:
    """Return Σ weights·drift², with the fewest passes over the vectors, forward and backward."""
    pull = weights * drift.detach()
    half = pull @ drift
    # Its value is pull·drift, and its gradient twice the pull.
    return 2 * half - half.detach()
