"""A scenario deals the data: which images, under which transform, each task has."""

from collections.abc import Collection, Iterable
from typing import Any, ClassVar, Literal

from stabgap.data.task_stream import Part, Pool
from stabgap.registry import Component
from stabgap.spec.schema import RunSpec, ScenarioConfig

SPLIT_KEYS = ("scenario.tasks", "scenario.sizes", "scenario.first_task_classes", "data.corruptions")
"""The keys that any spec can state, but only some scenarios read."""


class Scenario(Component):
    """Subclass, write `deal`, and decorate with `stabgap.register`."""

    kind = "scenario"
    task_classes: ClassVar[Literal["new", "same", "mixed"]] = "mixed"
    """Whether every task has only new classes, the same classes, or some of each."""
    gives_task: ClassVar[bool] = False
    """An image competes only among its own task's classes, which must be `new`."""
    reads: ClassVar[Collection[str]] = ()
    """Which of the `SPLIT_KEYS` it uses. A spec that sets another is refused."""

    class Config(ScenarioConfig):
        pass

    def __init__(self, spec: RunSpec) -> None:
        self.spec = spec
        self.config: Any = spec.scenario

    def check(self) -> None:
        """Raise `SpecError` for a spec that cannot work. Runs at submission, without the data."""

    def outline(self, classes: int | None) -> list[int] | None:
        """Return how many new classes each task brings, or None if only the data can tell.

        Args:
            classes: How many classes the run uses, or None if that is not known at submission.
        """
        return None

    def deal(self, pool: Pool) -> Iterable[Part]:
        """Yield a `Part` for each task. The test sets must be all the same, or have no overlap.

        Args:
            pool: The labels of all training and test examples.
        """
        raise NotImplementedError
