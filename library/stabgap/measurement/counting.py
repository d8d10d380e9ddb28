"""Predicted classes to counts of right and wrong answers, for many evaluations at once."""

import numpy as np
from numpy.typing import NDArray

from stabgap.measurement.observation import Labels, Layout
from stabgap.metrics import Counts


class Marking:
    """The test images' right answers, and the task for which each counts."""

    def __init__(self, layout: Layout, labels: Labels, tasks: Labels | None) -> None:
        self._layout, self._labels = layout, labels
        self.tasks = tasks if layout.homes is None else layout.homes[labels]
        """None where every image counts for every task."""
        self._confusable = None if layout.task_given else layout.homes
        """The classes' tasks, where an image can be given a class of another task."""

    def count(self, predicted: Labels, aware: Labels) -> Counts:
        """Each is evaluations × images. `aware` chose among the classes of the image's task."""
        homes, latest = self._confusable, self._layout.tasks - 1
        return Counts(
            self._by_task(predicted == self._labels),
            self._by_task(aware == self._labels),
            None if homes is None else self._by_task(homes[predicted] == latest),
            self._by_task(np.ones((1, len(self._labels)), bool))[0],
        )

    def confusion(self, predicted: Labels) -> list[list[int]]:
        """Images of each task (rows) that were given a class of each task (columns)."""
        if (homes := self._confusable) is None:
            return []
        rows, columns = self._layout.tasks, int(homes.max()) + 1
        cells = homes[self._labels] * columns + homes[predicted]
        table: list[list[int]] = (
            np.bincount(cells, minlength=rows * columns).reshape(rows, columns).tolist()
        )
        return table

    def class_accuracies(self, predicted: Labels) -> dict[int, float]:
        """Of the classes that have test images."""
        images, right = (
            np.bincount(self._labels, own) for own in (None, predicted == self._labels)
        )
        tested = np.flatnonzero(images)
        return dict(zip(tested.tolist(), (right[tested] / images[tested]).tolist(), strict=True))

    def _by_task(self, chosen: NDArray[np.bool_]) -> Labels:
        rows, columns = len(chosen), self._layout.tasks
        if self.tasks is None:
            return np.repeat(chosen.sum(1, keepdims=True), columns, 1)
        cells = (np.arange(rows)[:, None] * columns + self.tasks)[chosen]
        return np.bincount(cells, minlength=rows * columns).reshape(rows, columns)
