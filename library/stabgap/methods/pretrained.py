"""What the methods for pretrained networks, and the others without exemplars, have in common."""

from collections.abc import Mapping, Sequence
from typing import Any

from stabgap.errors import SpecError
from stabgap.learning.method import Method
from stabgap.measurement.entries import classifier_entries
from stabgap.spec.sections import RunSpec

NO_MEMORY = {"memory.total": 0}
ADAM = NO_MEMORY | {
    "training.softmax": "new",
    "training.optimizer": "adam",
    "training.weight_decay": 0,
}
"""How prompts and LoRA are trained."""


def on_stated_schedule(defaults: Mapping[str, Any], stated: Mapping[str, Any]) -> dict[str, Any]:
    """The paper's milestones go with its schedule."""
    stepped = str(stated.get("training.schedule", "step")).lower() == "step"
    return {key: own for key, own in defaults.items() if stepped or key != "training.milestones"}


class FromPretrained(Method):
    """A timm backbone has its pretrained weights, unless the spec says otherwise."""

    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        from_timm = str(stated.get("model.backbone")).lower().startswith("timm/")
        weights = {"model.pretrained": True} if from_timm else {}
        return weights | on_stated_schedule(cls.defaults, stated)


class ComputedHead(FromPretrained):
    """Trains in the first task at most. Its head is computed at each task's end."""

    heads = ("cosine",)

    @classmethod
    def check(cls, spec: RunSpec, sizes: Sequence[int] | None) -> None:
        cause = f"{spec.method.name} computes its head, with no updates"
        if spec.training.head_warmup_epochs:
            raise SpecError("training.head_warmup_epochs", f"{cause} to warm up; remove this.")
        if spec.training.softmax != "seen":
            raise SpecError(
                "training.softmax",
                f"{spec.training.softmax} would change nothing, since {cause}; remove it.",
            )
        for entry in classifier_entries(spec.evaluation.classifiers):
            if entry.weights == "ema":
                raise SpecError(
                    f"evaluation.classifiers.{entry.name}.weights",
                    f"{cause} to average over; remove this.",
                )
