"""What an attempt says first: where it runs, and on which classes and images."""

import platform

import numpy as np
import torch
import torchvision

from stabgap import __version__
from stabgap.data.prepare import RunData
from stabgap.data.source import Indices
from stabgap.errors import some
from stabgap.events import Event, typed
from stabgap.learning.memory import quota
from stabgap.resolve.catalog import plugin_digests
from stabgap.rows import ClassRow, StartedData
from stabgap.spec.sections import RunSpec
from stabgap.training.devices import device_name, precision_on


def started(spec: RunSpec, data: RunData, checkpoint: str | None) -> Event:
    device = data.train.device
    versions = {"stabgap": __version__, "python": platform.python_version()}
    versions |= {"torch": str(torch.__version__), "torchvision": torchvision.__version__}
    facts = StartedData(
        checkpoint=checkpoint,
        classes=_classes(data),
        node=platform.node(),
        device=device_name(device),
        threads=torch.get_num_threads(),
        versions=versions,
        plugins=plugin_digests(spec),
        precision=precision_on(device, spec.training.precision),
        data=data.content,
        data_notes=data.notes,
    )
    return typed("started", facts)


def _classes(data: RunData) -> list[ClassRow]:
    """A class that several tasks test is listed under the first that trains on it."""
    met = np.repeat(np.arange(len(data.sizes)) + 1, data.sizes)
    train, test = _counts(data)
    return [
        ClassRow(task=int(task), name=name, train_images=int(train[n]), test_images=int(test[n]))
        for n, (task, name) in enumerate(
            zip(met if data.homes is None else data.homes, data.class_names, strict=True)
        )
    ]


def _counts(data: RunData) -> tuple[Indices, Indices]:
    """Each class's training and evaluated images, over all tasks."""
    return (
        np.bincount(data.train.labels[data.train_tasks > 0]),
        np.bincount(data.test.labels[data.test_tasks > 0]),
    )


def summary(spec: RunSpec, data: RunData) -> str:
    (train, test), tasks = _counts(data), len(data.sizes)
    return (
        f"{len(data.class_names)} classes ({some(data.class_names)}) in {tasks} "
        f"task{'s' * (tasks > 1)}, with {train.sum():,} training and {test.sum():,} "
        f"{spec.evaluation.split} images."
    )


def short_classes(spec: RunSpec, data: RunData) -> list[str]:
    counts, short = _counts(data)[0], []
    for task in range(1, len(data.sizes) + 1):
        classes = data.classes_of(task)
        least = quota(spec.memory, classes.stop) or 0
        short += [data.class_names[c] for c in classes if counts[c] < least]
    if not short or spec.memory.streams:
        return []
    return [f"The classes {some(short)} have fewer images than their quota and are kept whole."]
