"""Adaptive Aggregation Networks (Liu et al., 2021) over LUCIR.

Departure: the official code never clears α's gradients and steps at 1e-8. They are cleared here,
where that rate would leave α at 0.5, so the default is larger.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import cast

import numpy as np
from pydantic import Field
from torch import nn

from stabgap.methods.base import FirstTask
from stabgap.methods.lucir import LUCIR
from stabgap.methods.softmax import over_all_seen
from stabgap.methods.task import Draw, Phase, Task, shuffled
from stabgap.nets.net import Chain, Fused, kernels
from stabgap.registry import register


@register("aanet")
class AANet(LUCIR):
    """LUCIR on a stable and a plastic branch, mixed by a learned weight at each stage."""

    least_stages = 2
    first_task = FirstTask("cross-entropy")

    class Config(LUCIR.Config):
        alpha_lr: float = Field(1e-4, gt=0, description="Learning rate of the mixing weights.")
        plastic: bool = Field(True, description="False fixes the second branch, as on ImageNet.")

    def grow(self, task: Task) -> None:
        super().grow(task)
        if task.number == 2:
            self.net.extractor = Fused(cast(Chain, self.net.extractor))

    def trainable(self, task: Task) -> list[nn.Parameter]:
        fused = self.net.extractor
        if not isinstance(fused, Fused):
            return super().trainable(task)
        fixed = [] if self.config.plastic else fused.plastic.parameters()
        stable = kernels(fused.stable).values()
        return self.all_but([*self.net.head.older(), fused.alpha, *stable, *fixed])

    def phases(self, task: Task) -> Iterable[Phase]:
        main, fused = task.phase(self.trainable(task)), self.net.extractor
        if not isinstance(fused, Fused):
            return [main]

        def plan(rng: np.random.Generator) -> list[Draw]:
            count = len(task.replay) * len(task.new) // len(task.old)
            mix = np.concatenate([task.replay, rng.permutation(task.data)[:count]])
            return shuffled(mix, main.training.batch_size, rng)

        rates = {"lr": self.config.alpha_lr, "backbone_lr_factor": 1.0, "weight_decay": 0.0}
        mixing = task.phase([fused.alpha], name="mixing", **rates)
        mixing = replace(mixing, plan=plan, loss=over_all_seen, span=1, counted=False)
        return [replace(main, span=1), mixing] * main.training.epochs
