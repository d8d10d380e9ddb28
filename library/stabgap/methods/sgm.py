"""SGM: Stability Gap Mitigation (Harun and Kanan, 2024), four independent changes to replay.

The first task is trained as usual, and stands in for the paper's pretraining. Later ones use the
paper's AdamW, since under SGD the factor 1/r leaves the backbone almost still. Departures: batches
are shuffled from the task and the memory, and LoRA covers every dense layer of its stages, where
the paper's ConvNeXt has it on the pointwise ones.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from stabgap.errors import SpecError
from stabgap.methods.base import FirstTask, Method
from stabgap.methods.pretrained import WithLowRank
from stabgap.methods.softmax import refuse_other_softmax
from stabgap.methods.task import Batch, Phase, Task
from stabgap.nets.adapters.lora import LowRank, dense_weights
from stabgap.nets.net import Chain, Net, Output
from stabgap.registry import register
from stabgap.spec.schema import Count, Positive, RunSpec

_WEIGHT_DECAY = 0.05
"""The paper's, for AdamW."""


@register("sgm")
class SGM(WithLowRank):
    """Replay with rows from class means, soft targets, frozen old rows and low-rank updates."""

    needs_memory = True
    heads = ("linear", "cosine")
    first_task = FirstTask("cross-entropy")
    sums: Tensor
    """For each class, the summed softmax of its images that this task's steps got right."""

    class Config(Method.Config):
        imprint: bool = Field(True, description="Start each new row as its class's mean feature.")
        soft_targets: bool = Field(True, description="Train on soft targets, not plain labels.")
        freeze_old_rows: bool = Field(True, description="Freeze the head's old rows.")
        rank: int | None = Field(48, ge=1, le=4096, description="LoRA's rank; null trains all.")
        stages: Count = Field(2, description="How many of the backbone's last stages have LoRA.")
        adamw: bool = Field(True, description="With LoRA, train all tasks but the first by AdamW.")
        adamw_lr: Positive = Field(0.0015, description="The peak learning rate of those tasks.")

    def __init__(self, config: Config, net: Net) -> None:
        super().__init__(config, net)
        self.adapters = ()

    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        chose_another = str(stated.get("training.optimizer", "sgd")).lower() != "sgd"
        return {**cls.defaults, "method.adamw": False} if chose_another else cls.defaults

    @classmethod
    def check(cls, spec: RunSpec, sizes: Sequence[int] | None) -> None:
        config = cast(SGM.Config, spec.method)
        if config.soft_targets:
            refuse_other_softmax(spec, "spreads its soft targets over all classes")
        if config.rank and spec.training.backbone_lr_factor != 1:
            raise SpecError(
                "training.backbone_lr_factor",
                "sgm freezes the backbone and trains LoRA at the head's rate; remove this, or set "
                "method.rank to null.",
            )

    def grow(self, task: Task) -> None:
        super().grow(task)
        if task.first:
            return
        self.sums = nn.Buffer(torch.zeros(len(task.seen), len(task.seen)))
        if rank := self.config.rank:
            stages = list(cast(Chain, self.net.extractor).stages)
            last = nn.ModuleList(stages[-self.config.stages :])
            adapters = nn.ModuleList(LowRank(weight, rank) for weight in dense_weights(last))
            self.adapters = cast(Sequence[LowRank], adapters)

    @torch.no_grad()
    def begin_task(self, task: Task) -> None:
        if self.config.imprint and not task.first:
            self.net.head.weights[-1].copy_(task.class_directions())
        for adapter in self.adapters:
            adapter.start()

    def trainable(self, task: Task) -> list[nn.Parameter]:
        frozen = self.net.head.older() if self.config.freeze_old_rows else []
        if self.config.rank and not task.first:
            frozen += self.net.extractor.parameters()
        return self.all_but(frozen)

    def phases(self, task: Task) -> Iterable[Phase]:
        config = self.config
        if task.first or not (config.rank and config.adamw):
            return super().phases(task)
        rates = {"lr": config.adamw_lr, "weight_decay": _WEIGHT_DECAY}
        return [task.phase(self.trainable(task), optimizer="adamw", **rates)]

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        if self.task.first or not self.config.soft_targets:
            return super().loss(batch, out)
        logits = out.logits[:, : len(self.task.seen)]
        return {"ce": F.cross_entropy(logits, self.targets(logits.detach(), batch.y))}

    def after_step(self, batch: Batch, out: Output) -> None:
        super().after_step(batch, out)
        if not self.task.first:
            logits = out.logits[:, : len(self.task.seen)]
            right = _marks(batch.y, logits) & _marks(logits.argmax(1), logits)
            self.sums += right.T.float() @ logits.softmax(1)

    def targets(self, logits: Tensor, y: Tensor) -> Tensor:
        uniform, sums = 1 / logits.shape[1], self.sums[y]
        counts = sums.sum(1, keepdim=True)  # each softmax adds 1
        usual = torch.where(counts > 0, sums / counts, uniform)
        targets = torch.where((y < self.task.new.start)[:, None], usual, logits.softmax(1))
        targets = targets.masked_fill(_marks(logits.argmax(1), logits), uniform)
        return F.normalize(targets.masked_fill(_marks(y, logits), 1), p=1, dim=1)


def _marks(classes: Tensor, logits: Tensor) -> Tensor:
    """One-hot, in the shape of the logits."""
    return classes[:, None] == torch.arange(logits.shape[1], device=logits.device)
