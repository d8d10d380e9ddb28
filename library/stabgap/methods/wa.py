"""Weight Aligning (Zhao et al., 2020), aligned as PyCIL does: the rows, and not their biases.

It scales either way. After a short task the new rows are the shorter ones, so it adds to the bias.
"""

from pydantic import Field
from torch import Tensor

from stabgap.methods.base import FirstTask, Method
from stabgap.methods.losses import soft_cross_entropy
from stabgap.methods.task import Batch, Task
from stabgap.nets.net import Output
from stabgap.registry import register


class BlendedDistillation(Method):
    """BiC's first phase, which WA shares: distillation weighs as much as the old classes' share."""

    uses_teacher = needs_memory = True
    heads = ("linear",)
    uses_maps = False
    defaults = {"memory.selection": "herding"}

    class Config(Method.Config):
        temperature: float = Field(2.0, gt=0, description="Temperature of the distillation.")

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        share = len(self.task.old) / len(self.task.seen)
        terms = {"ce": (1 - share) * self.task.cross_entropy(out.logits, batch.y)}
        if out.teacher is not None:
            kd = soft_cross_entropy(out.logits, out.teacher.logits, self.config.temperature)
            terms["kd"] = share * kd
        return terms


@register("wa")
class WA(BlendedDistillation):
    """Weight Aligning: distillation, then the new rows are scaled to the old rows' length."""

    first_task = FirstTask("cross-entropy", options=("nonnegative",))

    class Config(BlendedDistillation.Config):
        nonnegative: bool = Field(
            False, description="Clamp the head's weights at 0 after each step."
        )

    def after_step(self, batch: Batch, out: Output) -> None:
        # Only then does a longer row mean a higher score, which is what aligning assumes.
        if self.config.nonnegative:
            for rows in self.net.head.weights:
                rows.clamp_(min=0)

    def end_task(self, task: Task) -> None:
        if not task.first:
            self.net.head.align()
