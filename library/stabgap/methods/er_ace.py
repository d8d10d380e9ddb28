"""ER-ACE: Experience Replay with Asymmetric Cross-Entropy (Caccia et al., 2022).

This is Avalanche's form, which averages the two terms and needs no task boundary. Departure: the
head is the spec's, where the paper's is a cosine head.
"""

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from stabgap.methods.er import ER
from stabgap.registry import register
from stabgap.spec.schema import Share


@register("er_ace")
class ERACE(ER):
    """Replay in which new images compete only among the classes of their own batch."""

    supports = ("task_labels", "shared_classes", "online")

    class Config(ER.Config):
        stream_weight: Share = Field(0.5, description="Weight of the new images' loss.")

    def stream_loss(self, logits: Tensor, y: Tensor) -> Tensor:
        absent = (y[:, None] != torch.arange(logits.shape[1], device=y.device)).all(0)
        return F.cross_entropy(self.task.own_logits(logits, y).masked_fill(absent, -torch.inf), y)
