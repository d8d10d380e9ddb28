"""What a spec's data holds, for `stabgap data check`."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from typing_extensions import TypedDict

from stabgap.data.augment import Pipeline
from stabgap.data.fetch import fetch
from stabgap.data.prepare import RunData, prepare
from stabgap.resolve.catalog import require_plugins
from stabgap.resolve.runs import Run, check_method, resolve
from stabgap.resolve.weights import check_weights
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


def inspect_data(
    document: Document, root: Path, tell: Callable[[str], object] = lambda _: None
) -> list[DataSummary]:
    """An entry for each variant whose data or tasks differ, under the spec's first seed.

    `tell` is given the progress of a download.
    """
    require_plugins()
    runs = resolve(document, root)
    found: dict[str, DataSummary] = {}
    prepared: dict[str, tuple[list[int], Pipeline]] = {}
    models = set()
    for run in (run for run in runs if run.spec.seed == runs[0].spec.seed):
        spec = run.spec
        key = repr((spec.data, spec.scenario, spec.evaluation.split))
        if key not in found:
            for line in fetch(spec.data, root):
                tell(line)
            data = prepare(spec, root, torch.device("cpu"), lenient=True)
            found[key], prepared[key] = _entry(run, data), (data.sizes, data.train.pipeline)
        sizes, pipeline = prepared[key]
        check_tasks(spec, sizes)
        check_method(spec, sizes)
        if (model := (key, repr(spec.model))) not in models:
            models.add(model)
            found[key]["notes"] += check_weights(spec, root, pipeline.channels, pipeline.size)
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
