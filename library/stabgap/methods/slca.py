"""SLCA: Slow Learner with Classifier Alignment (Zhang et al., 2023).

The aligned head is only ever evaluated, so it is a classifier of its own, `aligned`. As this
method's head it would fall back at every task's start, which would look like a stability gap.
"""

from collections.abc import Sequence
from typing import cast

from pydantic import Field

from stabgap.methods.memory import NO_MEMORY
from stabgap.methods.pretrained import FromPretrained
from stabgap.methods.task import Task
from stabgap.nets.adapters.vit import check_vit, vit_of
from stabgap.registry import register
from stabgap.spec.schema import RunSpec


@register("slca")
class SLCA(FromPretrained):
    """Fine-tunes the backbone at a hundredth of the head's rate; read the `aligned` classifier."""

    uses_maps = False
    image_options = {"reset_norm": False}
    supports = frozenset({"task_labels"})
    defaults = NO_MEMORY | {
        "training.softmax": "new",
        "training.epochs": 20,
        "training.batch_size": 128,
        "training.lr": 0.01,
        "training.backbone_lr_factor": 0.01,
        "training.schedule": "step",
        "training.milestones": [18],
        "evaluation.predictor": "aligned",
    }

    class Config(FromPretrained.Config):
        reset_norm: bool = Field(
            True, description="Start the last LayerNorm anew. False suits any backbone."
        )

    @classmethod
    def check(cls, spec: RunSpec, sizes: Sequence[int] | None) -> None:
        if cast(SLCA.Config, spec.method).reset_norm:
            check_vit(spec)

    def begin_task(self, task: Task) -> None:
        if task.first and self.config.reset_norm:
            vit = vit_of(self.net)
            for norm in (vit.norm, vit.fc_norm):  # the one that a model does not use is an identity
                if hasattr(norm, "reset_parameters"):
                    norm.reset_parameters()
