"""FeTrIL: Feature Translation for Incremental Learning (Petit et al., 2023), with PyCIL's head.

Departure: pseudo-features are made from each augmented batch of new images, where PyCIL makes them
once from unaugmented ones. So the head trains in the usual loop, which measures its gap.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from stabgap.methods.base import FirstTask, Method
from stabgap.methods.memory import NO_MEMORY
from stabgap.methods.task import Batch, Draw, Phase, Task
from stabgap.nets.net import Net, Output
from stabgap.registry import register
from stabgap.runtime import sent
from stabgap.spec.schema import Epochs, Positive


@register("fetril")
class FeTrIL(Method):
    """Freezes the backbone after the first task; shifted features stand in for old classes."""

    heads = ("linear", "cosine")
    uses_maps = False
    ignores_softmax = "always trains the head on all classes"
    first_task = FirstTask("cross-entropy, then class means")
    defaults = NO_MEMORY
    means: Tensor

    class Config(Method.Config):
        later_epochs: Epochs = Field(50, description="Epochs of every task after the first.")
        later_lr: Positive = Field(0.05, description="Peak learning rate of those tasks.")

    def __init__(self, config: Config, net: Net) -> None:
        super().__init__(config, net)
        self.means = nn.Buffer(torch.zeros(0, net.head.dim))

    def grow(self, task: Task) -> None:
        super().grow(task)
        self.means = F.pad(self.means, (0, 0, 0, len(task.new)))
        self.net.frozen = not task.first

    def begin_task(self, task: Task) -> None:
        if not task.first:
            self._store_means(task)

    def phases(self, task: Task) -> Iterable[Phase]:
        if task.first:
            yield from super().phases(task)
            return
        recipe = {"epochs": self.config.later_epochs, "lr": self.config.later_lr}
        phase = task.phase(list(self.net.head.parameters()), task.data, schedule="cosine", **recipe)

        def plan(rng: np.random.Generator) -> list[Draw]:
            """A draw's note pairs each image with the old classes that its class stands in for."""
            old, new = F.normalize(self.means, dim=1).tensor_split([task.new.start])
            nearest = (old @ new.T).argmax(1).cpu().numpy() + task.new.start
            return [
                Draw(draw.indices, np.nonzero(task.images.labels[draw.indices, None] == nearest))
                for draw in phase.plan(rng)
            ]

        yield replace(phase, plan=plan)

    def before_step(self, batch: Batch) -> None:
        if not self.task.first:
            batch.note = [sent(array, batch.y.device) for array in batch.note]

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        if self.task.first:
            return super().loss(batch, out)
        features, labels = self.pseudo_features(batch, out)
        logits = torch.cat([out.logits, self.net.head.training_logits(features)])
        return {"ce": F.cross_entropy(logits, torch.cat([batch.y, labels]))}

    def pseudo_features(self, batch: Batch, out: Output) -> tuple[Tensor, Tensor]:
        """h − μ of its own class + μ of the old class, and that old class."""
        rows, old = batch.note
        return out.features[rows] - self.means[batch.y[rows]] + self.means[old], old

    def end_task(self, task: Task) -> None:
        if task.first:
            self._store_means(task)

    def _store_means(self, task: Task) -> None:
        self.means[task.new.start :] = torch.stack([h.mean(0) for h in task.class_features()])
