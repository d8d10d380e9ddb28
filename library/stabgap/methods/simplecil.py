"""SimpleCIL (Zhou et al., 2024): the nearest class mean of frozen features, by cosine."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from stabgap.methods.memory import NO_MEMORY
from stabgap.methods.pretrained import ComputedHead
from stabgap.methods.task import Phase, Task
from stabgap.nets.net import Net
from stabgap.registry import register
from stabgap.runtime import as_float64


class MeansAsRows(ComputedHead):
    """Each row of the head is the mean feature of all its class's images so far."""

    counts: Tensor

    def __init__(self, config: Any, net: Net) -> None:
        super().__init__(config, net)
        self.counts = nn.Buffer(torch.zeros(0))

    def grow(self, task: Task) -> None:
        super().grow(task)
        self.counts = F.pad(self.counts, (0, len(task.new)))

    @torch.no_grad()
    def end_task(self, task: Task) -> None:
        features = as_float64(task.features(task.data))
        labels = torch.as_tensor(task.images.labels[task.data], device=features.device)
        members = F.one_hot(labels, len(task.seen)).T.double()
        earlier, rows = as_float64(self.counts), as_float64(torch.cat(list(self.net.head.weights)))
        counts = earlier + members.sum(1)
        means = (earlier[:, None] * rows + members @ features) / counts[:, None]
        self.counts.copy_(counts.float())
        self.net.head.assign(means.float())


@register("simplecil")
class SimpleCIL(MeansAsRows):
    """A frozen backbone under a cosine head whose rows are the class means."""

    supports = ("task_labels", "shared_classes")
    defaults = NO_MEMORY | {"model.head": "cosine"}

    class Config(MeansAsRows.Config):
        train_first_task: bool = Field(
            False,
            description="Train the backbone before freezing it; true if it is not pretrained.",
        )

    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        usual = super().defaults_for(stated)
        pretrained = {**usual, **stated}.get("model.pretrained")
        return {**usual, "method.train_first_task": not pretrained}

    def grow(self, task: Task) -> None:
        super().grow(task)
        self.net.frozen = not (task.first and self.config.train_first_task)

    def phases(self, task: Task) -> Iterable[Phase]:
        return () if self.net.frozen else super().phases(task)
