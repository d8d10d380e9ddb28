"""Class-incremental learning."""

from collections.abc import Iterator

import numpy as np

from stabgap.data.task_stream import Part, Pool
from stabgap.registry import register
from stabgap.scenarios.scenario import SPLIT_KEYS, Scenario
from stabgap.spec.split import split_classes


@register("class")
class ByClass(Scenario):
    """Each task has new classes, and an image is classified among all classes so far."""

    task_classes = "new"
    reads = SPLIT_KEYS

    def outline(self, classes: int | None) -> list[int] | None:
        return split_classes(self.spec, classes) if classes else self.spec.scenario.sizes

    def deal(self, pool: Pool) -> Iterator[Part]:
        sizes = split_classes(self.spec, len(pool.classes))
        homes = np.repeat(np.arange(len(sizes)), sizes)
        kinds = ["none", *(self.spec.data.corruptions or ["none"] * (len(sizes) - 1))]
        for task, kind in enumerate(kinds):
            yield Part(homes[pool.train] == task, homes[pool.test] == task, corruption=kind)
