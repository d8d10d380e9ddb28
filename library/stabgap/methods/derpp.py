"""DER++: Dark Experience Replay (Buzzega et al., 2020).

Departures: the head grows, so stored logits are compared on the classes that they cover, and the
three batches of a step go through the network together.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from stabgap.any_device import sent
from stabgap.errors import SpecError
from stabgap.learning.method import Method
from stabgap.learning.phase import Batch
from stabgap.learning.task import Task
from stabgap.methods.er import ER
from stabgap.nets.net import Output
from stabgap.registry import register
from stabgap.spec.sections import RunSpec


@register("derpp")
class DERPlusPlus(ER):
    """Dark Experience Replay++: replays labels and stored logits. Unrelated to der."""

    supports = ("task_labels", "shared_classes", "online")
    replay_draws = 2
    logits: Tensor
    covered: Tensor
    """For each slot, 1 at the classes that existed when its logits were stored."""

    class Config(Method.Config):
        alpha: float = Field(0.3, ge=0, description="Weight of matching the stored logits.")
        beta: float = Field(0.5, ge=0, description="Weight of the replayed labels.")

    @classmethod
    def check(cls, spec: RunSpec, sizes: Sequence[int] | None) -> None:
        if not spec.memory.streams:
            raise SpecError(
                "memory.selection", f"{spec.method.name} needs a reservoir; remove this."
            )

    def grow(self, task: Task) -> None:
        super().grow(task)
        if task.first:
            self.logits = nn.Buffer(torch.zeros(task.spec.memory.total or 0, 0))
            self.covered = nn.Buffer(torch.zeros_like(self.logits))
        self.logits = F.pad(self.logits, (0, len(task.new)))
        self.covered = F.pad(self.covered, (0, len(task.new)))

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        sizes = [len(batch.note.offer.images), *map(len, batch.note.replayed)]
        (fresh, dark, labelled), y = out.logits.split(sizes), batch.y.split(sizes)
        terms = {"ce": self.task.cross_entropy(fresh, y[0])}
        if len(dark):
            slots = sent(batch.note.replayed[0], dark.device)
            covered = self.covered[slots]
            if self.task.gives_task:
                covered = covered * self.task.own_logits(torch.zeros_like(dark), y[1]).exp()
            error = ((dark - self.logits[slots]).square() * covered).sum() / covered.sum()
            terms["logits"] = self.config.alpha * error
            terms["replay"] = self.config.beta * self.task.cross_entropy(labelled, y[2])
        return terms

    def after_step(self, batch: Batch, out: Output) -> None:
        super().after_step(batch, out)
        offer, device = batch.note.offer, out.logits.device
        slots = sent(offer.slots, device)
        self.logits.index_copy_(0, slots, out.logits[sent(offer.positions, device)])
        self.covered.index_fill_(0, slots, 1)
