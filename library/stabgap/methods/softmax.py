"""`training.softmax`: which methods default to `new`, and where it is refused."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from pydantic import ValidationError
from torch import Tensor

from stabgap.errors import SpecError
from stabgap.methods.base import Method
from stabgap.methods.memory import NO_MEMORY
from stabgap.methods.task import Batch
from stabgap.nets.net import Output
from stabgap.spec.schema import MemoryConfig, RunSpec


class ExemplarFree(Method):
    """A method that guards old classes without their images, unless the spec gives it a memory.

    With no exemplar to raise them, a softmax over all classes would lower the old logits at every
    step. So without a memory the softmax covers only the new classes.
    """

    uses_maps = False
    defaults = NO_MEMORY

    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        sizes = {key: stated.get(f"memory.{key}") for key in ("total", "per_class")}
        try:
            has_memory = not MemoryConfig.model_validate(sizes).empty
        except ValidationError:  # reported with the spec's other problems
            return cls.defaults
        return cls.defaults if has_memory else {"training.softmax": "new", **cls.defaults}


def over_all_seen(batch: Batch, out: Output) -> dict[str, Tensor]:
    """The loss of a phase that weighs old classes against new ones, whatever the spec's softmax."""
    return {"ce": F.cross_entropy(out.logits, batch.y)}


def refuse_other_softmax(spec: RunSpec, reason: str) -> None:
    """Refuse `new`, for a method whose definition fixes which logits its loss covers."""
    if spec.training.softmax != "seen":
        raise SpecError(
            "training.softmax",
            f"{spec.training.softmax} would change nothing, since {spec.method.name} {reason}; "
            "remove it.",
        )


def refuse_one_class_tasks(spec: RunSpec, sizes: Sequence[int] | None) -> None:
    """Refuse `new` where a task has one class, since a softmax over one logit has no loss."""
    trained = list(sizes or ())[: spec.scenario.stop_after_task]
    if spec.training.softmax == "new" and 1 in trained:
        raise SpecError(
            "training.softmax",
            f"task {trained.index(1) + 1} has one class, so under `new` its examples would have "
            "no loss and would not be learned; set this to seen, or give every task two classes.",
        )
