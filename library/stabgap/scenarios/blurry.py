"""Blurry boundaries, fixed or stochastic (Si-Blurry: Moon et al., 2023).

Departures: every image is used, a class keeps two images at home, and no task is without a class
of its own, so that each has something to train on and to be tested on.
"""

from collections.abc import Iterator

import numpy as np
from pydantic import Field

from stabgap.data.source import Indices, first_of_each_class
from stabgap.data.task_stream import Part, Pool
from stabgap.registry import register
from stabgap.scenarios.scenario import Scenario
from stabgap.spec.split import split_classes

_KEPT_AT_HOME = 2


@register("blurry")
class Blurry(Scenario):
    """Each class has a home task, and some of its images stray into the others."""

    reads = ("scenario.tasks",)

    class Config(Scenario.Config):
        disjoint: float = Field(
            0.5, ge=0, le=1, description="Share of the classes whose images all stay in one task."
        )
        blur: float = Field(
            0.1,
            ge=0,
            le=1,
            description="Share of the other classes' images that is spread over all tasks.",
        )
        stochastic: bool = Field(False, description="Give tasks random sizes, as Si-Blurry does.")

    def outline(self, classes: int | None) -> list[int] | None:
        return split_classes(self.spec, classes) if classes else None

    def deal(self, pool: Pool) -> Iterator[Part]:
        even = np.array(split_classes(self.spec, len(pool.classes)))
        disjoint = round(self.config.disjoint * len(pool.classes))
        homes, rng = self._homes(even, disjoint, pool.rng("classes")), pool.rng("images")
        tasks = homes[pool.train]
        blurry = rng.permutation(np.flatnonzero(pool.train >= disjoint))
        strays = rng.permutation(self._strays(blurry, pool.train, tasks, len(even), rng))
        tasks[strays] = np.repeat(np.arange(len(even)), self._cut(len(strays), len(even), rng))
        for task in range(len(even)):
            yield Part(tasks == task, homes[pool.test] == task)

    def _homes(self, even: Indices, disjoint: int, rng: np.random.Generator) -> Indices:
        """Return each class's home task. The first classes of the order are the disjoint ones."""
        tasks = np.arange(len(even))
        if not self.config.stochastic:
            staying = self._cut(disjoint, len(tasks), rng)
            return np.concatenate([np.repeat(tasks, staying), np.repeat(tasks, even - staying)])
        # A class for each task, and a second for the first, are set aside before the cuts.
        assured, classes = np.append(tasks, 0), int(even.sum())
        share = max(0, len(assured) - (classes - disjoint))
        groups = []
        for count, given in ((disjoint, assured[:share]), (classes - disjoint, assured[share:])):
            drawn = np.repeat(tasks, self._cut(count - len(given), len(tasks), rng))
            groups.append(np.sort(np.concatenate([given, drawn])))
        return np.concatenate(groups)

    def _strays(
        self, blurry: Indices, labels: Indices, homes: Indices, tasks: int, rng: np.random.Generator
    ) -> Indices:
        """Return those of the shuffled `blurry` images that are dealt over all tasks."""
        wanted = round(self.config.blur * len(blurry))
        if self.config.stochastic:
            gives = self._cut(wanted, tasks, rng)
        else:
            gives = (self.config.blur * np.bincount(homes[blurry], minlength=tasks)).astype(int)
        free = np.delete(blurry, first_of_each_class(labels[blurry], _KEPT_AT_HOME))
        given = np.concatenate([free[homes[free] == task][: gives[task]] for task in range(tasks)])
        # What a task cannot give, the others make up.
        return np.concatenate([given, free[~np.isin(free, given)]])[:wanted]

    def _cut(self, count: int, parts: int, rng: np.random.Generator) -> Indices:
        if not self.config.stochastic:
            return count // parts + (np.arange(parts) < count % parts)
        cuts = np.sort(rng.integers(count + 1, size=parts - 1))
        return np.diff(cuts, prepend=0, append=count).astype(np.int64)
