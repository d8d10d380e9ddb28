"""Elastic Weight Consolidation (Kirkpatrick et al., 2017), by default as the gap paper runs it.

That code's Fisher is the squared gradient of a whole batch, so `strength` depends on the batch
size. Departures: the pass runs in eval mode, so it leaves BatchNorm's statistics alone, and the
Fisher is capped, as in PyCIL.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from stabgap.methods.base import FirstTask
from stabgap.methods.gradients import gradient_of, squared_gradients
from stabgap.methods.importance_penalty import Anchored, weighted_square
from stabgap.methods.task import Batch, Task, shuffled
from stabgap.nets.net import Net, Output, evaluating
from stabgap.registry import register
from stabgap.spec.schema import Positive


@register("ewc")
class EWC(Anchored):
    """Pulls the weights towards their earlier values, in proportion to their Fisher information."""

    supports = ("task_labels", "shared_classes")
    first_task = FirstTask(
        "cross-entropy, then a Fisher",
        options=("decay", "fisher_cap", "fisher", "accumulate", "anchor_head"),
    )

    class Config(Anchored.Config):
        strength: float = Field(10000.0, ge=0, description="Weight of the penalty.")
        decay: float = Field(0.5, ge=0, le=1, description="Share of the old Fisher kept.")
        # A step overshoots the anchor once lr × strength × Fisher passes 1, and soon diverges.
        fisher_cap: Positive | None = Field(1e-3, description="Cap on the Fisher; null for none.")
        fisher: Literal["batch", "prediction", "label"] = Field(
            "batch", description="Square a batch's gradient, or each image's for that class."
        )
        accumulate: Literal["average", "sum"] = Field(
            "average", description="A task's Fisher has the weight 1 − decay, or 1."
        )

    def __init__(self, config: Config, net: Net) -> None:
        super().__init__(config, net)
        self.fisher = nn.Buffer(torch.zeros_like(self.anchor))

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        terms = super().loss(batch, out)
        if not self.task.first:
            distance = weighted_square(self.position() - self.anchor, self.fisher)
            terms["ewc"] = self.config.strength / 2 * distance
        return terms

    def end_task(self, task: Task) -> None:
        config = self.config
        with evaluating(self):
            fisher = self._of_batches(task) if config.fisher == "batch" else self._of_images(task)
        if config.accumulate == "sum":
            self.fisher.mul_(config.decay).add_(fisher)
        else:
            self.fisher.lerp_(fisher, 1 - config.decay)
        if config.fisher_cap:
            self.fisher.clamp_(max=config.fisher_cap)
        self.anchor.copy_(self.position().detach())

    def _of_batches(self, task: Task) -> Tensor:
        size = task.spec.training.batch_size
        order = task.rng("fisher").permutation(task.data)
        draws = shuffled(order[: len(order) // size * size or None], size, task.rng("fisher order"))
        squares = torch.zeros_like(self.fisher)
        for batch in task.batches(draws, "fisher"):
            logits = task.own_logits(self.net(batch.x).logits, batch.y)
            loss = F.cross_entropy(logits, logits.argmax(1))
            squares += gradient_of(self.net, loss, self.anchored()) ** 2
        return squares / len(draws)

    def _of_images(self, task: Task) -> Tensor:
        def surprise(logits: Tensor, y: Tensor) -> Tensor:
            logits = task.own_logits(logits, y)
            if self.config.fisher == "prediction":
                return F.cross_entropy(logits, logits.argmax(1), reduction="none")
            # Mammoth weights each squared gradient by the label's probability.
            losses = F.cross_entropy(logits, y, reduction="none")
            return losses * (-losses.detach() / 2).exp()

        draws = shuffled(task.data, task.images.inference_batch_size, task.rng("fisher order"))
        squares = torch.zeros_like(self.fisher)
        for batch in task.batches(draws, "fisher"):
            squares += squared_gradients(self.net, batch.x, batch.y, surprise, self.anchored())
        return squares / sum(len(draw.indices) for draw in draws)
