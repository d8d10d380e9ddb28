"""iCaRL (Rebuffi et al., 2017), with the loss behind the stability-plasticity paper's models.

Its own decision rule is the `nmc` classifier; `head` is the network's scores, as for any method.
"""

from pydantic import Field
from torch import Tensor

from stabgap.methods.base import FirstTask, Method
from stabgap.methods.losses import distillation
from stabgap.methods.task import Batch
from stabgap.nets.net import Output
from stabgap.registry import register


@register("icarl")
class ICaRL(Method):
    """Herded exemplars, and distillation over all old classes."""

    uses_teacher = needs_memory = True
    uses_maps = False
    supports = frozenset({"shared_classes"})
    first_task = FirstTask("cross-entropy")
    defaults = {"model.head": "cosine", "memory.selection": "herding"}

    class Config(Method.Config):
        strength: float = Field(0.25, ge=0, description="Weight of the distillation.")
        temperature: float = Field(2.0, gt=0, description="Temperature of the distillation.")

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        terms = super().loss(batch, out)
        if out.teacher is not None:
            kd = distillation(out.logits, out.teacher.logits, self.config.temperature)
            terms["kd"] = self.config.strength * kd
        return terms
