"""LUCIR: Learning a Unified Classifier Incrementally via Rebalancing (Hou et al., 2019)."""

import math
from typing import cast

from pydantic import Field
from torch import Tensor, nn

from stabgap.methods.base import FirstTask, Method
from stabgap.methods.losses import feature_cosine
from stabgap.methods.task import Batch, Task
from stabgap.nets.heads import CosineHead
from stabgap.nets.net import Output
from stabgap.registry import register
from stabgap.spec.schema import Count


@register("lucir")
class LUCIR(Method):
    """A cosine head with imprinted rows, feature distillation and a margin for exemplars."""

    uses_teacher = needs_memory = True
    heads = ("cosine",)
    uses_maps = False
    first_task = FirstTask("cross-entropy")
    defaults = {"model.head": "cosine", "memory.selection": "herding"}

    class Config(Method.Config):
        strength: float = Field(5.0, ge=0, description="Distillation weight; 10 on ImageNet.")
        margin: float = Field(0.5, ge=0, description="Margin of an exemplar over new classes.")
        negatives: Count = Field(2, description="New classes ranked against each exemplar.")

    def begin_task(self, task: Task) -> None:
        if not task.first:
            self.net.head.imprint(task.class_directions())

    def trainable(self, task: Task) -> list[nn.Parameter]:
        return self.all_but(self.net.head.older())

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        terms = super().loss(batch, out)
        if out.teacher is not None:
            weight = self.config.strength * math.sqrt(len(self.task.old) / len(self.task.new))
            terms["features"] = weight * feature_cosine(out.features, out.teacher.features)
            terms["margin"] = self.ranking(batch.y, out.features)
        return terms

    def ranking(self, y: Tensor, features: Tensor) -> Tensor:
        cosines, new = cast(CosineHead, self.net.head).similarity(features), self.task.new
        rivals = cosines[:, new.start :].topk(min(self.config.negatives, len(new))).values
        margin: float = self.config.margin
        hinge = (margin - cosines.gather(1, y[:, None]) + rivals).relu().mean(1)
        old = y < new.start
        return (hinge * old).sum() / old.sum().clamp(min=1)
