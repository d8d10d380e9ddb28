"""Learning without Forgetting (Li and Hoiem, 2016), in the stability-gap paper's task-wise form."""

from pydantic import Field
from torch import Tensor

from stabgap.methods.base import FirstTask, Method
from stabgap.methods.losses import taskwise_distillation
from stabgap.methods.softmax import ExemplarFree
from stabgap.methods.task import Batch
from stabgap.nets.net import Output
from stabgap.registry import register


class DistillationConfig(Method.Config):
    strength: float = Field(1.0, ge=0, description="Weight of the distillation.")
    temperature: float = Field(2.0, gt=0, description="Temperature of the distillation.")


@register("lwf")
class LwF(ExemplarFree):
    """Distils each old task's outputs from the previous network."""

    uses_teacher = True
    supports = ("task_labels", "shared_classes")
    first_task = FirstTask("cross-entropy")

    class Config(DistillationConfig):
        by_task: bool = Field(
            True, description="A softmax for each old task. False takes one over all old classes."
        )

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        return super().loss(batch, out) | distil_tasks(self, out, by_task=self.config.by_task)


def distil_tasks(method: Method, out: Output, *, by_task: bool = True) -> dict[str, Tensor]:
    """Return LwF's term, with the method's `strength` and `temperature`, if there is a teacher."""
    if out.teacher is None:
        return {}
    task, config = method.task, method.config
    tasks = list(filter(None, task.earlier)) if by_task else [task.old]
    kd = taskwise_distillation(out.logits, out.teacher.logits, tasks, config.temperature)
    return {"kd": config.strength * kd}
