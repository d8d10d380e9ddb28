"""What the methods for pretrained networks have in common."""

from collections.abc import Mapping, Sequence
from typing import Any

from stabgap.errors import SpecError
from stabgap.methods.base import Method
from stabgap.methods.memory import NO_MEMORY
from stabgap.methods.task import Batch
from stabgap.nets.adapters.lora import LowRank
from stabgap.nets.net import Output
from stabgap.spec.schema import RunSpec

ADAM = NO_MEMORY | {
    "training.softmax": "new",
    "training.optimizer": "adam",
    "training.weight_decay": 0,
}
"""How prompts and LoRA are trained."""


class FromPretrained(Method):
    """A timm backbone has its pretrained weights, unless the spec says otherwise."""

    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        from_timm = str(stated.get("model.backbone")).lower().startswith("timm/")
        return {"model.pretrained": True, **cls.defaults} if from_timm else cls.defaults


class ComputedHead(FromPretrained):
    """Trains in the first task at most. Its head is computed at each task's end."""

    heads = ("cosine",)
    uses_maps = False
    ignores_softmax = "computes its head, with no updates"

    @classmethod
    def check(cls, spec: RunSpec, sizes: Sequence[int] | None) -> None:
        cause = f"{spec.method.name} computes its head, with no updates"
        if spec.training.head_warmup_epochs:
            raise SpecError("training.head_warmup_epochs", f"{cause} to warm up; remove this.")
        for entry in spec.evaluation.classifiers:
            if isinstance(entry, dict) and entry.get("weights") == "ema":
                raise SpecError(
                    f"evaluation.classifiers.{entry['name']}.weights",
                    f"{cause} to average over; remove this.",
                )


class WithLowRank(Method):
    """Moves the network's weights through `adapters`, which a subclass makes and starts."""

    uses_maps = False
    adapters: Sequence[LowRank]

    def before_step(self, batch: Batch) -> None:
        for adapter in self.adapters:
            adapter.before_forward()

    def after_backward(self, batch: Batch, out: Output) -> None:
        for adapter in self.adapters:
            adapter.after_backward()

    def after_step(self, batch: Batch, out: Output) -> None:
        for adapter in self.adapters:
            adapter.after_update()
