"""Which images an evaluation reads, and their features as `measurement` takes them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stabgap.any_device import sent
from stabgap.data.prepare import RunData
from stabgap.data.source import Indices, first_of_each_class
from stabgap.learning.task import Task
from stabgap.measurement.measurer import Role
from stabgap.measurement.observation import ByLayer, Layout, Sample
from stabgap.spec.sections import Evaluation

Chosen = dict[Role, Indices]
"""Sorted indices, for each role that is needed."""


def images_of(data: RunData, task: Task, role: Role) -> Indices:
    match role:
        case "test":
            return data.test_through(task.number)
        case "available":
            return np.unique(task.with_replay)
        case "seen":
            return data.train_through(task.number)
        case "drift":
            return task.data


def for_steps(data: RunData, config: Evaluation, chosen: Chosen) -> Chosen:
    """The step series' subset: the first so many of each class in each task."""
    subset: Chosen = {}
    for role, own in chosen.items():
        images, tasks, most = data.train, data.train_tasks, config.step_train_per_class
        if role == "test":
            images, tasks, most = data.test, data.test_tasks, config.step_test_per_class
        groups = images.labels[own] * (len(data.sizes) + 1) + tasks[own]
        subset[role] = own[first_of_each_class(groups, most)]
    return subset


def layout_of(data: RunData, task: int) -> Layout:
    classes, dealt = sum(data.sizes[:task]), data.train_tasks > 0
    shape = len(data.sizes), sum(data.sizes)
    cells = np.ravel_multi_index((data.train_tasks[dealt] - 1, data.train.labels[dealt]), shape)
    trained = np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)
    shared = np.count_nonzero(trained) > shape[1]
    return Layout(
        task,
        classes,
        homes=None if data.homes is None else data.homes[:classes] - 1,
        trained=trained[:task, :classes] if shared else None,
        task_given=data.gives_task,
    )


def sample_of(
    data: RunData, role: Role, indices: Indices, features: Mapping[str, ByLayer]
) -> Sample:
    if role != "test":
        return Sample(features, data.train.labels[indices], data.train_tasks[indices] - 1)
    tasks = None if data.shared_test else data.test_tasks[indices] - 1
    return Sample(features, data.test.labels[indices], tasks)


@dataclass(frozen=True)
class Embedded:
    """What one set of weights makes of all the images that it is asked about."""

    tested: Indices
    test: ByLayer
    logits: Tensor
    trained: Indices
    train: ByLayer

    def features(self, role: Role, indices: Indices) -> ByLayer:
        among, by_layer = (self.tested, self.test) if role == "test" else (self.trained, self.train)
        return {layer: _rows(own, among, indices) for layer, own in by_layer.items()}

    def logits_of(self, indices: Indices) -> Tensor:
        return _rows(self.logits, self.tested, indices)


def all_finite(embedded: Mapping[str, Embedded]) -> Tensor:
    """On the device. A tensor's extremes are NaN if any of its values is."""
    outputs = [
        output
        for own in embedded.values()
        for output in (own.logits, *own.test.values(), *own.train.values())
    ]
    return torch.stack([end for output in outputs for end in output.aminmax()]).isfinite().all()


def _rows(values: Tensor, among: Indices, indices: Indices) -> Tensor:
    if len(indices) == len(among):
        return values
    return values.index_select(0, sent(np.searchsorted(among, indices), values.device))
