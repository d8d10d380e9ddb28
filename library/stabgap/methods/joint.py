"""The two upper bounds, which keep every image."""

from collections.abc import Sequence

from stabgap.errors import SpecError
from stabgap.methods.base import FirstTask, Method
from stabgap.methods.task import Task
from stabgap.registry import register
from stabgap.spec.schema import RunSpec


@register("joint")
class Joint(Method):
    """Goes on from the previous weights, on all images so far."""

    uses_maps = False
    supports = ("task_labels", "shared_classes")
    first_task = FirstTask("cross-entropy")
    defaults = {"memory.per_class": "all"}

    @classmethod
    def check(cls, spec: RunSpec, sizes: Sequence[int] | None) -> None:
        if spec.memory.per_class != "all":
            raise SpecError(
                "memory",
                f"{spec.method.name} trains on all earlier examples and takes no memory size; "
                "remove it (in a variant, write `memory: {}`) or use finetune.",
            )


@register("retrain")
class Retrain(Joint):
    """A new network at every task, on all images so far; the second paper's Oracle."""

    supports = ("task_labels", "shared_classes")
    first_task = FirstTask("cross-entropy")

    def begin_task(self, task: Task) -> None:
        if not task.first:
            self.net.reset()
