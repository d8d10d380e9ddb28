"""iCaRL (Rebuffi et al., 2017), by default with the softmax loss of PyCIL.

It predicts by the `nme` classifier; `head` is the network's scores, as for any method.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, cast

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from stabgap.errors import SpecError
from stabgap.methods.base import FirstTask, Method
from stabgap.methods.losses import distillation
from stabgap.methods.softmax import refuse_other_softmax
from stabgap.methods.task import Batch, Task
from stabgap.nets.net import Output
from stabgap.registry import find, register
from stabgap.spec.schema import RunSpec


@register("icarl")
class ICaRL(Method):
    """Herded exemplars, and distillation over all old classes."""

    uses_teacher = needs_memory = True
    uses_maps = False
    supports = frozenset({"shared_classes"})
    first_task = FirstTask("cross-entropy", options=("loss",))
    defaults = {
        "model.head": "cosine",
        "memory.selection": "herding",
        "evaluation.predictor": "nme",
    }

    class Config(Method.Config):
        strength: float = Field(0.25, ge=0, description="Weight of the distillation.")
        temperature: float = Field(2.0, gt=0, description="Temperature of the distillation.")
        loss: Literal["softmax", "sigmoid"] = Field(
            "softmax", description="`sigmoid` is the paper's, with no strength or temperature."
        )

    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        if str(stated.get("method.loss")).strip().lower() == "sigmoid":
            return {**cls.defaults, "model.head": "linear"}
        return cls.defaults

    @classmethod
    def check(cls, spec: RunSpec, sizes: Sequence[int] | None) -> None:
        if cast(ICaRL.Config, spec.method).loss != "sigmoid":
            return
        refuse_other_softmax(spec, "has no softmax under its sigmoid loss")
        if find("scenario", spec.scenario.name).component.task_classes != "new":
            raise SpecError(
                "method.loss",
                "the sigmoid loss reads no label of a class that an earlier task had, and this "
                "scenario's tasks share classes; use softmax.",
            )

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        if self.config.loss == "sigmoid":
            return {"bce": sigmoid_loss(out, batch.y, self.task)}
        terms = super().loss(batch, out)
        if out.teacher is not None:
            kd = distillation(out.logits, out.teacher.logits, self.config.temperature)
            terms["kd"] = self.config.strength * kd
        return terms


def sigmoid_loss(out: Output, y: Tensor, task: Task) -> Tensor:
    """Binary cross-entropy for every class seen. An old class's target is the teacher's output."""
    logits = out.logits[:, : len(task.seen)]
    targets = (y[:, None] == torch.arange(len(task.seen), device=y.device)).to(logits.dtype)
    if out.teacher is not None:
        distilled = out.teacher.logits.sigmoid()
        targets = torch.cat([distilled, targets[:, len(task.old) :]], 1)
    return F.binary_cross_entropy_with_logits(logits, targets)
