"""How a run's tasks divide its classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class TaskLayout:
    """All that training and evaluation know of a scenario's shape. It is built once for a run.

    Tasks count from 1. Classes count from 0, in the order in which the run meets them.
    """

    sizes: list[int]
    """How many classes each task is the first to have. Only the first task's is never 0."""
    train_counts: Numbers
    """Tasks × classes: the training examples that each task is the first to have."""
    homes: Numbers | None
    """The one task that tests each class; None if some class is tested in several."""
    gives_task: bool
    """An example competes only among the classes of its own task."""
    shared_test: bool
    """There are several tasks, and all are tested on the same examples."""
    split_by_class: bool
    """Each task has all the examples of its new classes, and no others."""

    @classmethod
    def of(
        cls,
        sizes: list[int],
        train: tuple[Numbers, Sequence[Numbers]],
        test: tuple[Numbers, Sequence[Numbers]],
        *,
        gives_task: bool,
    ) -> Self:
        """Work the layout out from what a scenario has dealt.

        Args:
            sizes: How many classes each task is the first to have.
            train: The label of each training example, and the examples of each task.
            test: The same for the evaluated examples.
            gives_task: Whether the scenario tells the learner each example's task.
        """
        (train_labels, train_parts), (test_labels, test_parts) = train, test
        classes, ends = sum(sizes), np.cumsum(sizes)
        origins = first_groups(train_parts, len(train_labels))
        counts = [
            np.bincount(train_labels[origins == task], minlength=classes)
            for task in range(1, len(sizes) + 1)
        ]
        tested = [np.unique(test_labels[part]) for part in test_parts]
        first, *later = test_parts
        return cls(
            sizes=sizes,
            train_counts=np.stack(counts),
            homes=first_groups(tested, classes) if sum(map(len, tested)) <= classes else None,
            gives_task=gives_task,
            shared_test=bool(later) and all(np.array_equal(first, part) for part in later),
            split_by_class=all(
                np.array_equal(part, np.flatnonzero((labels >= end - size) & (labels < end)))
                for labels, parts in (train, test)
                for part, size, end in zip(parts, sizes, ends, strict=True)
            ),
        )

    @property
    def tasks(self) -> int:
        return len(self.sizes)

    def classes_through(self, task: int) -> int:
        """Return how many classes the run has met by the end of this task."""
        return sum(self.sizes[:task])

    def classes_of(self, task: int) -> range:
        """Return the classes that this task is the first to have."""
        return range(self.classes_through(task - 1), self.classes_through(task))


def first_groups(groups: Sequence[Numbers], count: int) -> Numbers:
    """Return the first group, from 1, that has each of `count` items, or 0 where none does."""
    first = np.zeros(count, np.int64)
    for number, group in reversed(list(enumerate(groups, 1))):
        first[group] = number
    return first
