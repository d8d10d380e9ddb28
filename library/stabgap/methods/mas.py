"""MAS: Memory Aware Synapses (Aljundi et al., 2018).

The absolute value is taken for each image, where libraries take it for each batch. Departures:
a sample of the task stands in for all of it, in eval mode, and the pull has a cap.
"""

import torch
from pydantic import Field

from stabgap.methods.base import FirstTask
from stabgap.methods.gradients import gradient_of
from stabgap.methods.importance_penalty import ImportancePenalty
from stabgap.methods.task import Task
from stabgap.nets.net import evaluating
from stabgap.registry import register
from stabgap.spec.schema import Count


@register("mas")
class MAS(ImportancePenalty):
    """Holds each weight in proportion to how much the logits depend on it."""

    supports = ("task_labels", "shared_classes")
    first_task = FirstTask(
        "cross-entropy, then the logits' sensitivity", options=("images", "anchor_head")
    )

    class Config(ImportancePenalty.Config):
        strength: float = Field(1.0, ge=0, description="Weight of the penalty.")
        images: Count = Field(500, description="Most images of a task behind its importances.")

    def end_task(self, task: Task) -> None:
        chosen = task.rng("importance").permutation(task.data)[: self.config.images]
        weights, total = self.anchored(), torch.zeros_like(self.importance)
        with evaluating(self):
            for x in task.images.batches(chosen[:, None]):
                logits = self.net(x).logits[:, task.new.start if task.gives_task else 0 :]
                total += gradient_of(self.net, logits.square().sum(), weights).abs()
        self.importance.lerp_(total / len(chosen), 1 if task.first else 1 / 2)
        self.anchor.copy_(self.position().detach())
