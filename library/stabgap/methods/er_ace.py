"""ER-ACE: Experience Replay with Asymmetric Cross-Entropy (Caccia et al., 2022).

The two terms are summed, under a cosine head of scale 10, as in Mammoth. The stream's softmax is
Avalanche's, which needs no task boundary.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from stabgap.methods.er import ER
from stabgap.methods.task import Batch
from stabgap.nets.net import Output
from stabgap.registry import register
from stabgap.spec.schema import Share


@register("er_ace")
class ERACE(ER):
    """Replay in which new images compete only among the classes of their own batch."""

    supports = ("task_labels", "shared_classes", "online")

    class Config(ER.Config):
        stream_weight: Share | None = Field(
            None, description="Weight of the new images' loss, against replay's. Null: their sum."
        )

    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        # A cosine head cannot start at zero.
        if "model.head" in stated or stated.get("model.head_init") == "zeros":
            return cls.defaults
        return {"model.head": "cosine", "model.head_scale": 10, **cls.defaults}

    def loss(self, batch: Batch, out: Output) -> dict[str, Tensor]:
        if getattr(self.config, "stream_weight", None) is None:
            return self.weighted_loss(batch, out, stream=1, replay=1)
        return super().loss(batch, out)

    def stream_loss(self, logits: Tensor, y: Tensor) -> Tensor:
        absent = (y[:, None] != torch.arange(logits.shape[1], device=y.device)).all(0)
        return F.cross_entropy(self.task.own_logits(logits, y).masked_fill(absent, -torch.inf), y)
