"""SimpleCIL (Zhou et al., 2023) as a plug-in.

STABGAP_PLUGINS=examples/simplecil.py stabgap run demo --set method=simplecil --set memory={}
"""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch
from pydantic import Field

import stabgap


@stabgap.register("simplecil")
class SimpleCIL(stabgap.Method):
    """A frozen backbone under a cosine head whose rows are the class means."""

    heads = ("cosine",)
    defaults: ClassVar[Mapping[str, Any]] = {"model.head": "cosine", "memory.total": 0}

    class Config(stabgap.Method.Config):
        train_first_task: bool = Field(True, description="False keeps a pretrained backbone.")

    def phases(self, task: stabgap.Task) -> Iterable[stabgap.Phase]:
        if task.first and self.config.train_first_task:
            yield task.phase(self.trainable(task))

    def end_task(self, task: stabgap.Task) -> None:
        means = torch.stack([features.mean(0) for features in task.class_features()])
        with torch.no_grad():
            self.net.head.weights[-1].copy_(means)
