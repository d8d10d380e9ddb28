"""Fine-tuning with replay: the baseline of both papers, which the second calls Naive."""

from typing import Any, ClassVar

from stabgap.learning.method import Method
from stabgap.registry import register
from stabgap.spec.sections import RunSpec


class PlainFirstTask(Method):
    """A method whose options and memory play no part in the first task's training."""

    first_task: ClassVar[str] = "cross-entropy"
    """Methods that agree on this train, and store, the same first task, and so share it."""

    @classmethod
    def first_task_depends_on(cls, spec: RunSpec) -> Any:
        # A plug-in that subclasses a built-in may have changed that.
        return cls.first_task if cls.__module__.startswith("stabgap.") else None


@register("finetune")
class Finetune(PlainFirstTask):
    """Cross-entropy on the new task's images and the exemplars."""
