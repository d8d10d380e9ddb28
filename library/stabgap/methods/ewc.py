"""Elastic Weight Consolidation (Kirkpatrick et al., 2017), as the stability-gap paper runs it.

The Fisher is that code's: the squared gradient of a whole batch, so `strength` depends on the batch
size. Departures: the pass runs in eval mode, so it leaves BatchNorm's statistics alone, and the
Fisher is capped, as in PyCIL.
"""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from stabgap.methods.base import FirstTask, Method
from stabgap.methods.gradients import flat, gradient_of
from stabgap.methods.softmax import ExemplarFree
from stabgap.methods.task import Batch, Task, shuffled
from stabgap.nets.net import Net, Output, evaluating
from stabgap.registry import register
from stabgap.spec.schema import Positive


@register("ewc")
class EWC(ExemplarFree):
    """Pulls the backbone towards its earlier weights, in proportion to their Fisher information."""

    supports = ("task_labels", "shared_classes")
    first_task = FirstTask("cross-entropy, then a Fisher", options=("decay", "fisher_cap"))

    class Config(Method.Config):
        strength: float = Field(10000.0, ge=0, description="Weight of the penalty.")
        decay: float = Field(0.5, ge=0, le=1, description="Share of the old Fisher kept.")
        # A step overshoots the anchor once lr × strength × Fisher passes 1, and soon diverges.
        fisher_cap: Positive | None = Field(1e-3, description="Cap on the Fisher; null for none.")

    def __init__(self, config: Config, net: Net) -> None:
        super().__init__(config, net)
        self.anchor = nn.Buffer(flat(net.extractor.parameters()).detach())
        self.fisher = nn.Buffer(torch.zeros_like(self.anchor))

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        terms = super().loss(batch, out)
        if not self.task.first:
            drift = flat(self.net.extractor.parameters()) - self.anchor
            terms["ewc"] = self.config.strength / 2 * (self.fisher * drift.square()).sum()
        return terms

    def end_task(self, task: Task) -> None:
        size = task.spec.training.batch_size
        order = task.rng("fisher").permutation(task.data)
        draws = shuffled(order[: len(order) // size * size or None], size, task.rng("fisher order"))
        weights, squares = list(self.net.extractor.parameters()), torch.zeros_like(self.fisher)
        with evaluating(self):
            for batch in task.batches(draws, "fisher"):
                logits = task.own_logits(self.net(batch.x).logits, batch.y)
                surprise = F.cross_entropy(logits, logits.argmax(1))
                squares += gradient_of(surprise, weights) ** 2
        self.fisher.lerp_(squares / len(draws), 1 - self.config.decay)
        if self.config.fisher_cap:
            self.fisher.clamp_(max=self.config.fisher_cap)
        self.anchor.copy_(flat(weights).detach())
