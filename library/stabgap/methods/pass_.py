"""PASS: Prototype Augmentation and Self-Supervision (Zhu et al., 2021), as PyCIL has it.

The paper's head has four rows for each class, one for each quarter turn. Here the upright rows are
the network's head, and the method keeps the other three.
"""

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from stabgap.errors import SpecError
from stabgap.methods.base import FirstTask, Method
from stabgap.methods.memory import NO_MEMORY
from stabgap.methods.task import Batch, Task
from stabgap.nets.heads import LinearHead
from stabgap.nets.net import Net, Output
from stabgap.registry import register
from stabgap.runtime import sent
from stabgap.spec.schema import Positive

TURNS = 4


@register("pass")
class PASS(Method):
    """Learns turned images as further classes, and rehearses old classes from noisy means."""

    uses_teacher = needs_images = True
    heads = ("linear",)
    ignores_softmax = "always covers all classes and their turns"
    first_task = FirstTask("cross-entropy on quarter turns", ("temperature",))
    defaults = NO_MEMORY | {
        "training.optimizer": "adam",
        "training.epochs": 101,
        "training.batch_size": 64,
        "training.lr": 0.001,
        "training.weight_decay": 0.0002,
        "training.schedule": "step",
        "training.milestones": [45, 90],
    }
    means: Tensor
    variances: Tensor
    """Each class's, averaged over the features."""

    class Config(Method.Config):
        temperature: Positive = Field(0.1, description="Temperature of both cross-entropies.")
        distillation: float = Field(10.0, ge=0, description="Weight of the features' distance.")
        prototypes: float = Field(10.0, ge=0, description="Weight of the old classes' loss.")

    def __init__(self, config: Config, net: Net) -> None:
        super().__init__(config, net)
        if net.size[0] != net.size[1]:
            raise SpecError("data.size", "pass turns its images, so they must be square; set it.")
        self.turned = LinearHead(net.head.config, net.head.dim)
        self.means = nn.Buffer(torch.zeros(0, net.head.dim))
        self.variances = nn.Buffer(torch.zeros(0))

    def grow(self, task: Task) -> None:
        super().grow(task)
        self.turned.grow((TURNS - 1) * len(task.new), self.net.device)
        self.means = F.pad(self.means, (0, 0, 0, len(task.new)))
        self.variances = F.pad(self.variances, (0, len(task.new)))

    def before_step(self, batch: Batch) -> None:
        x = torch.cat([batch.x.rot90(k, (2, 3)) for k in range(TURNS)])
        first_turned = len(self.task.seen) + (TURNS - 1) * batch.y
        batch.x = x.contiguous(memory_format=torch.channels_last)
        batch.y = torch.cat([batch.y, *(first_turned + k for k in range(TURNS - 1))])
        if not self.task.first:
            batch.note = self.noisy(batch.rng)

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        terms = {"ce": self._cross_entropy(out.features, batch.y)}
        if out.teacher is not None:
            # Of the whole batch's matrix, as in the code, so it grows with the batch.
            distance = torch.linalg.vector_norm(out.features - out.teacher.features)
            terms["kd"] = self.config.distillation * distance
            terms["prototypes"] = self.config.prototypes * self._cross_entropy(*batch.note)
        return terms

    def noisy(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Features around the means of random old classes, and those classes."""
        task, device = self.task, self.net.device
        count = task.spec.training.batch_size * max(1, len(task.old) // len(task.new))
        labels = sent(rng.integers(len(task.old), size=count), device)
        noise = sent(rng.standard_normal((count, self.net.head.dim), np.float32), device)
        radius = self.variances[: task.new.start].mean().sqrt()
        return self.means[labels] + radius * noise, labels

    def end_task(self, task: Task) -> None:
        for label, h in zip(task.new, task.class_features(), strict=True):
            self.means[label] = h.mean(0)
            self.variances[label] = h.var(0, correction=int(len(h) > 1)).mean()

    def _cross_entropy(self, features: Tensor, labels: Tensor) -> Tensor:
        logits = torch.cat([self.net.head(features), self.turned(features)], 1)
        return F.cross_entropy(logits / self.config.temperature, labels)
