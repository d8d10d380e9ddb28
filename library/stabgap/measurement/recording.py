"""A stretch's outcomes to the tables' rows, a column at a time."""

import math
from collections.abc import Mapping, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np

from stabgap.measurement.stretch import Outcomes
from stabgap.metrics import Array, Columns, Series
from stabgap.rows import ConfusionRow, EvaluationData, EvaluationKey

DENSE_TASKS = 10
"""After this task `confusion` leaves out its zeros, or it would grow with the cube of the tasks."""


def record(
    tables: EvaluationData,
    outcomes: Outcomes,
    series: Sequence[Series],
    stride: int,
    class_names: Sequence[str],
) -> None:
    """Extend each classifier's series, and add rows in the order of step, classifier and task."""
    moments, cadence = outcomes.moments, outcomes.cadence

    def of_moments(*names: str) -> Columns:
        return {name: np.array([*map(attrgetter(name), moments)])[:, None, None] for name in names}

    labels = np.array(outcomes.classifiers, object)[:, None]
    key = {"classifier": labels, "cadence": np.array(cadence)} | of_moments("task", "epoch", "step")
    steps, ending = key["step"].ravel().tolist(), moments[-1].task_end
    whole, by_task = [], []
    for own, counts in zip(series, outcomes.counts, strict=True):
        hole = cadence == "step" and steps[0] > own.step + stride
        columns, task_columns = own.extend(counts, steps, task_end=ending, hole=hole)
        whole.append(columns)
        by_task.append(task_columns)
    tables["metrics"] += rows_of(key | of_moments("phase", "task_end") | _side_by_side(whole))
    tasks = {"eval_task": np.arange(moments[0].task) + 1}
    tables["task_metrics"] += rows_of(key | tasks | _side_by_side(by_task))
    for at, label, name, value in outcomes.values:
        where = EvaluationKey(
            classifier=label, cadence=cadence, task=at.task, epoch=at.epoch, step=at.step
        )
        number = value if math.isfinite(value) else None
        tables.setdefault("scalars", []).append({**where, "name": name, "value": number})
    if ending and cadence == "epoch":
        _record_classes(tables, outcomes, class_names)


def rows_of(columns: Mapping[str, Array]) -> list[Any]:
    """A row for each cell of the columns, which are broadcast together. NaN becomes None."""
    cells = (_listed(own.ravel()) for own in np.broadcast_arrays(*columns.values()))
    return [*map(dict, map(zip, repeat(tuple(columns)), zip(*cells, strict=True)))]


def _listed(column: Array) -> Any:
    if column.dtype.kind == "f":
        return np.where(np.isnan(column), np.array(None), column).tolist()
    return column.tolist()


def _side_by_side(classifiers: Sequence[Columns]) -> Columns:
    """Each column as evaluations × classifiers × tasks, or × 1."""
    return {
        name: np.atleast_3d(np.stack([own[name] for own in classifiers], 1))
        for name in classifiers[0]
    }


def _record_classes(tables: EvaluationData, outcomes: Outcomes, names: Sequence[str]) -> None:
    task, marking = outcomes.moments[-1].task, outcomes.marking
    for label, predicted in zip(outcomes.classifiers, outcomes.last, strict=True):
        tables["confusion"] += [
            ConfusionRow(classifier=label, task=task, true_task=i, predicted_task=j, images=n)
            for i, given in enumerate(marking.confusion(predicted), 1)
            for j, n in enumerate(given, 1)
            if n or task <= DENSE_TASKS
        ]
        tables.setdefault("class_metrics", []).extend(
            {"classifier": label, "task": task, "class_name": names[own], "acc": acc}
            for own, acc in marking.class_accuracies(predicted).items()
        )
