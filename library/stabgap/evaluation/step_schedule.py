"""After which updates the `step` series is scored, and on how many examples. It needs no torch."""

from typing import TYPE_CHECKING, Literal

import numpy as np

from stabgap.spec.schema import Evaluation

if TYPE_CHECKING:
    from stabgap.data.task_stream import TaskStream

_ALWAYS_UNTIL = 32
"""The default schedule runs at least to this update, however short the epochs are."""
_MOST_PER_CLASS = {"test": 100, "train": 50}
_FEWEST_PER_CLASS = 2
_MOST_EXAMPLES = 5_000
"""Of each split, in the default schedule's evaluations of a run's last task."""
_USUAL_TASKS = 20
"""A run of more tasks has more switches to score, and gets fewer examples in proportion."""


def has_step_series(config: Evaluation) -> bool:
    """Return whether a run with these settings has a `step` series."""
    return bool(config.first_steps or config.every_steps)


def is_step_due(
    config: Evaluation, task: int, updates: int, *, online: bool = False, epoch_scored: bool = False
) -> bool:
    """Return whether the step series scores the weights after an update.

    The default schedule is 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on. Once the epochs' evaluations
    have begun it leaves the series to them, since they score its examples too.

    Args:
        config: The spec's `evaluation` section.
        task: The task being trained, from 1.
        updates: How many updates the task has had, this one included.
        online: Whether the run makes one pass. It is then scored in its first task too.
        epoch_scored: Whether the task has had an evaluation at an epoch's end.
    """
    if task < config.from_task:
        return False
    if config.every_steps and updates % config.every_steps == 0:
        return True
    if config.first_steps != "auto":
        return updates <= config.first_steps
    if (task == 1 and not online) or (epoch_scored and updates > _ALWAYS_UNTIL):
        return False
    return updates > 0 and (updates.bit_count() == 1 or _is_three_times_a_power_of_two(updates))


def examples_per_class(
    config: Evaluation, split: Literal["test", "train"], groups: int, tasks: int
) -> int | None:
    """Return how many examples of each class in each task the step series reads, or None for all.

    Args:
        config: The spec's `evaluation` section.
        split: The examples that are scored, or those that classifiers are fitted on.
        groups: How many pairs of a class and a task have such examples, in the whole run.
        tasks: How many tasks the whole run has.
    """
    stated = config.step_test_per_class if split == "test" else config.step_train_per_class
    if stated != "auto":
        return stated
    examples = _MOST_EXAMPLES * _USUAL_TASKS // max(tasks, _USUAL_TASKS)
    return max(_FEWEST_PER_CLASS, min(_MOST_PER_CLASS[split], examples // groups))


def examples_per_class_of(config: Evaluation, data: "TaskStream") -> dict[str, int | None]:
    """Return `examples_per_class` for each split of a run's data."""
    tested, tasks = data.test_tasks > 0, data.layout.tasks
    test_groups = len(np.unique(data.test.labels[tested] * (tasks + 1) + data.test_tasks[tested]))
    train_groups = int(np.count_nonzero(data.layout.train_counts))
    return {
        "test": examples_per_class(config, "test", test_groups, tasks),
        "train": examples_per_class(config, "train", train_groups, tasks),
    }


def _is_three_times_a_power_of_two(number: int) -> bool:
    return number % 3 == 0 and (number // 3).bit_count() == 1
