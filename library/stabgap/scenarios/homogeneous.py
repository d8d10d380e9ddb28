"""Tasks that differ in nothing but their images (Kamath et al., 2024)."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from stabgap.data.kinds import kind_of
from stabgap.data.task_stream import Part, Pool
from stabgap.errors import DataError, SpecError
from stabgap.registry import register
from stabgap.scenarios.scenario import Scenario
from stabgap.spec.schema import Share

MOST_SHARES = 1000


@register("homogeneous")
class Homogeneous(Scenario):
    """Every task has a share of each class's images, and there is one test set."""

    task_classes = "same"
    reads = ("scenario.tasks",)

    class Config(Scenario.Config):
        tasks: int | None = Field(None, ge=1, le=MOST_SHARES, description="Number of equal shares.")
        shares: list[Share] | None = Field(
            None,
            max_length=MOST_SHARES,
            description="Each task's share of every class, adding up to 1. Null: equal shares.",
        )
        cumulative: bool = Field(False, description="Train each task on all shares so far.")

        @model_validator(mode="after")
        def _whole(self) -> Self:
            if self.shares is not None and not math.isclose(sum(self.shares), 1, abs_tol=1e-6):
                raise ValueError(
                    f"the shares add up to {sum(self.shares):g}; make that 1, or give tasks alone "
                    "for equal ones."
                )
            if self.shares and self.tasks not in (None, len(self.shares)):
                raise ValueError("shares fixes the number of tasks; remove tasks.")
            return self

    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"memory.per_class": 0} if stated.get("scenario.cumulative") is True else {}

    def check(self) -> None:
        if self.config.cumulative and self.spec.training.online:
            raise SpecError(
                "scenario.cumulative", "training.online sees each example once; remove one of them."
            )
        if self.config.cumulative and not self.spec.memory.empty:
            raise SpecError(
                "memory",
                "scenario.cumulative trains on every earlier example, so a memory adds nothing; "
                "remove it, and use a method that needs none, such as finetune.",
            )

    def outline(self, classes: int | None) -> list[int] | None:
        return [classes, *[0] * (len(self._shares()) - 1)] if classes else None

    def deal(self, pool: Pool) -> Iterator[Part]:
        shares, tasks = self._shares(), np.zeros(len(pool.train), np.int64)
        for label, name in enumerate(pool.classes):
            members = pool.rng(label).permutation(np.flatnonzero(pool.train == label))
            counts = np.diff(np.rint(np.cumsum(shares) * len(members)).astype(np.int64), prepend=0)
            if not counts.all():
                raise DataError(
                    f"the class {name} has {len(members)} training {kind_of(self.spec.data).noun}, "
                    f"which leaves none for task {counts.argmin() + 1}; use fewer tasks or larger "
                    "shares."
                )
            tasks[members] = np.repeat(np.arange(len(shares)), counts)
        for task in range(len(shares)):
            yield Part(tasks <= task if self.config.cumulative else tasks == task)

    def _shares(self) -> list[float]:
        tasks = self.config.tasks or 2
        return list(self.config.shares or [1 / tasks] * tasks)
