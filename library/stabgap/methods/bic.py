"""BiC: Bias Correction (Wu et al., 2019). The correction is part of the head."""

from collections.abc import Iterable
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from pydantic import Field
from torch import nn

from stabgap.data.inputs import Indices
from stabgap.methods.base import FirstTask
from stabgap.methods.softmax import over_all_seen
from stabgap.methods.task import Phase, Task
from stabgap.methods.wa import BlendedDistillation
from stabgap.nets.heads import LinearHead
from stabgap.registry import register
from stabgap.spec.schema import Epochs, Passes, Share


@register("bic")
class BiC(BlendedDistillation):
    """Bias Correction: distillation, then a gain and offset for the new logits on held-out data."""

    first_task = FirstTask("cross-entropy, and a correction")

    class Config(BlendedDistillation.Config):
        held_out: Share = Field(0.1, description="Share of a class's exemplars held out.")
        bias_epochs: Epochs = Field(10, description="Epochs of the bias correction.")
        bias_passes: Passes = Field(20, description="Passes in each correction epoch.")
        bias_lr: float = Field(0.01, gt=0, description="Peak learning rate of the correction.")

    @property
    def corrections(self) -> nn.ParameterList:
        return cast(LinearHead, self.net.head).corrections

    def grow(self, task: Task) -> None:
        super().grow(task)
        self.corrections.append(torch.tensor([1.0, 0.0]))

    def trainable(self, task: Task) -> list[nn.Parameter]:
        return self.all_but(self.corrections)

    def held_out(self, task: Task) -> Indices:
        quota = len(task.replay) // len(task.old)
        count = max(1, int(self.config.held_out * quota))
        return task.balanced(task.with_replay, task.rng("held out"), count)

    def phases(self, task: Task) -> Iterable[Phase]:
        if task.first:
            return super().phases(task)
        held, labels = self.held_out(task), task.images.labels
        rest = np.setdiff1d(task.with_replay, held)
        # A class that would be left with nothing trains on its held-out images too.
        rest = np.concatenate([rest, held[~np.isin(labels[held], labels[rest])]])
        rates = {"epochs": self.config.bias_epochs, "lr": self.config.bias_lr, "weight_decay": 0.0}
        rates |= {"schedule": "cosine", "warmup_epochs": 0}
        once = task.phase([self.corrections[-1]], held, "bias", **rates)
        correction = replace(
            once,
            plan=lambda rng: [d for _ in range(self.config.bias_passes) for d in once.plan(rng)],
            loss=over_all_seen,
        )
        return [task.phase(self.trainable(task), rest), correction]
