"""What a spec's data holds, for `stabgap data check`."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from typing_extensions import TypedDict

from stabgap.data.kinds import kind_of
from stabgap.data.sets.published import fetch
from stabgap.data.task_stream import TaskStream, prepare
from stabgap.methods.softmax import refuse_one_class_tasks
from stabgap.resolve.catalog import require_plugins
from stabgap.resolve.checks import check_method
from stabgap.resolve.runs import Run, resolve
from stabgap.resolve.weights import try_weights, with_weights_located
from stabgap.spec.parse import Document
from stabgap.spec.split import check_tasks


class TaskCounts(TypedDict):
    task: int
    classes: list[str]
    train: int
    evaluated: int


class DataSummary(TypedDict):
    variant: str
    seed: int
    dataset: str
    classes: int
    size: tuple[int, ...]
    inputs: str
    """What the examples are like, in words that follow the number of classes."""
    tasks: list[TaskCounts]
    split: str
    skip_unreadable: bool
    notes: list[str]
    unreadable: list[str]


def inspect_data(
    document: Document, root: Path, tell: Callable[[str], object] = lambda _: None
) -> list[DataSummary]:
    """Summarise each variant whose data or tasks differ, under the spec's first seed.

    Args:
        document: The spec.
        root: Where a relative `data.path` starts.
        tell: Is given the progress of a download, line by line.
    """
    require_plugins()
    runs = resolve(document, root)
    found: dict[str, DataSummary] = {}
    prepared: dict[str, tuple[list[int], tuple[int, ...]]] = {}
    models = set()
    for run in (run for run in runs if run.spec.seed == runs[0].spec.seed):
        spec = with_weights_located(run.spec, root)
        key = repr((spec.data, spec.scenario, spec.evaluation.split))
        if key not in found:
            for line in fetch(spec.data, root):
                tell(line)
            data = prepare(spec, root, torch.device("cpu"), lenient=True)
            found[key], prepared[key] = _entry(run, data), (data.layout.sizes, data.train.shape)
        sizes, shape = prepared[key]
        check_tasks(spec, sizes)
        check_method(spec, sizes)
        refuse_one_class_tasks(spec, sizes)
        if (model := (key, repr(spec.model))) not in models:
            models.add(model)
            found[key]["notes"] += try_weights(spec, root, shape)
    return list(found.values())


def _entry(run: Run, data: TaskStream) -> DataSummary:
    tasks: list[TaskCounts] = [
        {
            "task": number,
            "classes": [data.class_names[label] for label in np.unique(data.train.labels[train])],
            "train": len(train),
            "evaluated": len(data.test_of(number)),
        }
        for number, train in enumerate(data.train_parts, 1)
    ]
    return {
        "variant": run.variant,
        "seed": run.spec.seed,
        "dataset": run.spec.data.name,
        "classes": len(data.class_names),
        "size": data.train.shape[-2:],
        "inputs": kind_of(run.spec.data).phrase(data.train.shape),
        "tasks": tasks,
        "split": run.spec.evaluation.split,
        "skip_unreadable": run.spec.data.skip_unreadable,
        "notes": data.notes,
        "unreadable": data.unreadable,
    }
