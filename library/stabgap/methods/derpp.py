"""DER++: Dark Experience Replay (Buzzega et al., 2020).

The head has every class's row from the start, so that an exemplar also holds targets for the
classes that come after it. Departure: a step's three batches go through the network together.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from stabgap.errors import SpecError
from stabgap.methods.er import ER, ReplayConfig
from stabgap.methods.memory import reservoir_size
from stabgap.methods.task import Batch, Draw, Phase, Task
from stabgap.nets.net import Output
from stabgap.registry import register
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

    def phases(self, task: Task) -> Iterable[Phase]:
        (replay,) = super().phases(task)
        yield replace(replay, plan=lambda rng: [_with_slots(draw) for draw in replay.plan(rng)])

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        task, logits, y = self.task, batch.split(out.logits), batch.split(batch.y)
        terms = {"ce": task.cross_entropy(logits["stream"], y["stream"])}
        if len(dark := logits["dark"]):
            slots = batch.arrays["read"]
            covered = self.covered[slots]
            if task.gives_task:
                covered = covered * task.own_logits(torch.zeros_like(dark), y["dark"]).exp()
            error = ((dark - self.logits[slots]).square() * covered).sum() / covered.sum()
            terms["logits"] = self.config.alpha * error
            terms["replay"] = self.config.beta * task.cross_entropy(logits["replay"], y["replay"])
        return terms

    def after_step(self, batch: Batch, out: Output) -> None:
        slots, any_enter = batch.arrays["written"], batch.arrays["any_enter"]
        entering = out.logits[batch.arrays["entering"]]
        self.logits.index_copy_(0, slots, torch.where(any_enter, entering, self.logits[slots]))
        self.covered.index_copy_(0, slots, self.covered[slots].masked_fill(any_enter, 1))


def _with_slots(draw: Draw) -> Draw:
    """Add the slots that a step reads, those that it writes, and the images that enter them.

    The last two are repeated to the stream's length, so that all steps have the same shapes.
    """
    count, nothing = draw.parts["stream"], np.zeros(0, np.int64)
    slots, positions = (draw.offer.slots, draw.offer.positions) if draw.offer else (nothing,) * 2
    arrays = {
        "read": draw.note["dark"],
        "written": np.resize(slots, count),
        "entering": np.resize(positions, count),
        "any_enter": np.array([len(slots) > 0]),
    }
    return replace(draw, arrays=arrays)
