"""What a spec's data holds, for `stabgap data check`."""

from pathlib import Path

import numpy as np
import torch
from typing_extensions import TypedDict

from stabgap.data.prepare import RunData, prepare
from stabgap.resolve.catalog import require_plugins
from stabgap.resolve.runs import Run, check_method, resolve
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
    size: tuple[int, int]
    tasks: list[TaskCounts]
    split: str
    skip_unreadable: bool
    notes: list[str]
    unreadable: list[str]


def inspect_data(document: Document, root: Path) -> list[DataSummary]:
    """An entry for each variant whose data or tasks differ, under the spec's first seed."""
    require_plugins()
    runs = resolve(document)
    found: dict[str, DataSummary] = {}
    sizes: dict[str, list[int]] = {}
    for run in (run for run in runs if run.spec.seed == runs[0].spec.seed):
        spec = run.spec
        key = repr((spec.data, spec.scenario, spec.evaluation.split))
        if key not in found:
            data = prepare(spec, root, torch.device("cpu"), lenient=True)
            found[key], sizes[key] = _entry(run, data), data.sizes
        check_tasks(spec, sizes[key])
        check_method(spec, sizes[key])
    return list(found.values())


def _entry(run: Run, data: RunData) -> DataSummary:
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
        "size": data.train.pipeline.size,
        "tasks": tasks,
        "split": run.spec.evaluation.split,
        "skip_unreadable": run.spec.data.skip_unreadable,
        "notes": data.notes,
        "unreadable": data.unreadable,
    }
