"""DER++: Dark Experience Replay (Buzzega et al., 2020).

The head has every class's row from the start, so that an exemplar also holds targets for the
classes that come after it. Departure: a step's three batches go through the network together.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from stabgap.errors import SpecError
from stabgap.methods.er import ER, ReplayConfig
from stabgap.methods.memory import reservoir_size
from stabgap.methods.task import Batch, Task
from stabgap.nets.net import Output
from stabgap.registry import register
from stabgap.runtime import sent
from stabgap.spec.schema import RunSpec


@register("derpp")
class DERPlusPlus(ER):
    """Dark Experience Replay++: replays labels and stored logits. Unrelated to der."""

    supports = ("task_labels", "shared_classes", "online")
    defaults = {"model.head_classes": "all", **ER.defaults}
    replay_parts = ("dark", "replay")
    logits: Tensor
    covered: Tensor
    """For each slot, 1 at the classes that had rows when its logits were stored."""

    class Config(ReplayConfig):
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
            slots = reservoir_size(task.spec.memory, task.total_classes)
            self.logits = nn.Buffer(torch.zeros(slots, 0))
            self.covered = nn.Buffer(torch.zeros_like(self.logits))
        classes = task.total_classes if self.net.head.future else len(task.seen)
        self.logits = F.pad(self.logits, (0, classes - self.logits.shape[1]))
        self.covered = F.pad(self.covered, (0, classes - self.covered.shape[1]))

    def before_step(self, batch: Batch) -> None:
        """Send the slots that the step reads, and those that it writes, to the device."""
        arrays = {"read": batch.note["dark"]}
        if batch.offer is not None:
            arrays |= {"written": batch.offer.slots, "entering": batch.offer.positions}
        batch.note = {name: sent(array, batch.y.device) for name, array in arrays.items()}

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        task, logits, y = self.task, batch.split(out.logits), batch.split(batch.y)
        terms = {"ce": task.cross_entropy(logits["stream"], y["stream"])}
        if len(dark := logits["dark"]):
            slots = batch.note["read"]
            covered = self.covered[slots]
            if task.gives_task:
                covered = covered * task.own_logits(torch.zeros_like(dark), y["dark"]).exp()
            error = ((dark - self.logits[slots]).square() * covered).sum() / covered.sum()
            terms["logits"] = self.config.alpha * error
            terms["replay"] = self.config.beta * task.cross_entropy(logits["replay"], y["replay"])
        return terms

    def after_step(self, batch: Batch, out: Output) -> None:
        if "written" in batch.note:
            slots = batch.note["written"]
            self.logits.index_copy_(0, slots, out.logits[batch.note["entering"]])
            self.covered.index_fill_(0, slots, 1)
