"""What the methods for pretrained networks have in common."""

from collections.abc import Mapping, Sequence
from typing import Any

from stabgap.errors import SpecError
from stabgap.methods.base import Method
from stabgap.methods.memory import NO_MEMORY
from stabgap.spec.schema import RunSpec

ADAM = NO_MEMORY | {
    "training.softmax": "new",
    "training.optimizer": "adam",
    "training.weight_decay": 0,
}
"""How prompts and LoRA are trained."""


def on_stated_schedule(defaults: Mapping[str, Any], stated: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults, without the paper's milestones if the spec names another schedule."""
    stepped = str(stated.get("training.schedule", "step")).lower() == "step"
    return {k: value for k, value in defaults.items() if stepped or k != "training.milestones"}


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
    uses_maps = False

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
        for entry in spec.evaluation.classifiers:
            if isinstance(entry, dict) and entry.get("weights") == "ema":
                raise SpecError(
                    f"evaluation.classifiers.{entry['name']}.weights",
                    f"{cause} to average over; remove this.",
                )
