"""Learning without Forgetting (Li and Hoiem, 2016), in the stability-gap paper's task-wise form."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field
from torch import Tensor

from stabgap.learning.losses import taskwise_distillation
from stabgap.learning.method import FirstTask, Method
from stabgap.learning.phase import Batch
from stabgap.methods.softmax import new_without_memory
from stabgap.nets.net import Output
from stabgap.registry import register


@register("lwf")
class LwF(Method):
    """Distils each old task's outputs from the previous network."""

    uses_teacher = True
    supports = ("task_labels", "shared_classes")
    first_task = FirstTask("cross-entropy")

    class Config(Method.Config):
        strength: float = Field(1.0, ge=0, description="Weight of the distillation.")
        temperature: float = Field(2.0, gt=0, description="Of the distillation.")

    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        return {**new_without_memory(stated), **cls.defaults}

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        return super().loss(batch, out) | self.distil(out)

    def distil(self, out: Output) -> dict[str, Tensor]:
        if out.teacher is None:
            return {}
        tasks, temperature = filter(None, self.task.earlier), self.config.temperature
        kd = taskwise_distillation(out.logits, out.teacher.logits, tasks, temperature)
        return {"kd": self.config.strength * kd}
