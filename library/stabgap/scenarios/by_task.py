"""Task-incremental learning."""

from stabgap.errors import SpecError
from stabgap.registry import register
from stabgap.scenarios.by_class import ByClass


@register("task")
class ByTask(ByClass):
    """Each task has new classes, and an image is classified among those of its own task."""

    gives_task = True

    def outline(self, classes: int | None) -> list[int] | None:
        sizes = super().outline(classes)
        if sizes and 1 in sizes:
            raise SpecError(
                "scenario.tasks",
                f"task {sizes.index(1) + 1} has one class, so knowing the task gives the answer "
                "away; give every task two classes or more.",
            )
        return sizes
