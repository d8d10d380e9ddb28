"""A scenario deals the data: which images, under which transform, each task has."""

from collections.abc import Collection, Iterable
from typing import Any, ClassVar, Literal

from stabgap.data.dealing import Part, Pool
from stabgap.registry import Component
from stabgap.spec import sections
from stabgap.spec.sections import RunSpec

SPLIT_KEYS = ("scenario.tasks", "scenario.sizes", "scenario.first_task_classes", "data.corruptions")
"""What any spec can state, and only some scenarios read."""


class Scenario(Component):
    """Subclass, write `deal`, and decorate with `stabgap.register`."""

    kind = "scenario"
    task_classes: ClassVar[Literal["new", "same", "mixed"]] = "mixed"
    """Whether every task has only new classes, the same classes, or some of each."""
    gives_task: ClassVar[bool] = False
    """An image competes only among its own task's classes, which must be `new`."""
    reads: ClassVar[Collection[str]] = ()
    """Those of `SPLIT_KEYS` that it heeds. The others are refused."""

    class Config(sections.Scenario):
        pass

    def __init__(self, spec: RunSpec) -> None:
        self.spec = spec
        self.config: Any = spec.scenario

    def check(self) -> None:
        """Raise `SpecError` for a spec that cannot work. Runs at submission, without the data."""

    def outline(self, classes: int | None) -> list[int] | None:
        """How many classes each task brings, where submission can tell. `classes` may be None."""
        return None

    def deal(self, pool: Pool) -> Iterable[Part]:
        """A part for each task. The test sets must be one and the same, or have no overlap."""
        raise NotImplementedError
