"""Fine-tuning with replay: the baseline of both papers, which the second calls Naive."""

from typing import Any

from stabgap.learning.method import Method
from stabgap.registry import register
from stabgap.spec.sections import RunSpec


class PlainFirstTask(Method):
    """A method whose options and memory play no part in the first task's training."""

    @classmethod
    def first_task_depends_on(cls, spec: RunSpec) -> Any:
        # A plug-in that subclasses a built-in may have changed that.
        return {} if cls.__module__.startswith("stabgap.") else None


@register("finetune")
class Finetune(PlainFirstTask):
    """Cross-entropy on the new task's images and the exemplars."""
