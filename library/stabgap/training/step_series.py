"""A task's step series: its fixed images, and the evaluations that have not yet become rows."""

from collections.abc import Iterator
from typing import cast

import numpy as np
import torch
from torch import Tensor

from stabgap.data.images import Images
from stabgap.data.prepare import RunData
from stabgap.data.source import Indices
from stabgap.errors import DivergedError
from stabgap.events import Event, typed
from stabgap.learning.features import embed
from stabgap.learning.task import Task
from stabgap.measurement.measurer import Measurer
from stabgap.measurement.observation import ByLayer, Layout, Moment, Observation
from stabgap.measurement.stretch import Stretch
from stabgap.training.embedding import Embedder
from stabgap.training.evaluated import Chosen, for_steps, images_of
from stabgap.training.held_inputs import HeldInputs

_LONGEST_STRETCH = 256


class StepSeries:
    def __init__(
        self, data: RunData, task: Task, measurer: Measurer, layout: Layout, whole: Chosen
    ) -> None:
        self._data, self._task, self._measurer, self._layout = data, task, measurer, layout
        self._config = task.spec.evaluation
        self._chosen, self._replay = for_steps(data, self._config, whole), task.replay
        self._held: dict[tuple[Embedder, str], HeldInputs] = {}
        self._stretch: Stretch | None = None
        self.pending: list[tuple[Moment, Tensor]] = []
        """Each evaluation since the last `flush`, and whether the network's output was finite."""

    @property
    def full(self) -> bool:
        return self._stretch is not None and self._stretch.full

    def images(self) -> Chosen:
        """Only the exemplars can change within a task, as a streaming memory drops them."""
        if "available" in self._chosen and not np.array_equal(self._task.replay, self._replay):
            available = images_of(self._data, self._task, "available")
            self._chosen |= for_steps(self._data, self._config, {"available": available})
            self._replay = self._task.replay
        return self._chosen

    def features(self, embedder: Embedder, split: str, indices: Indices) -> ByLayer:
        if not embedder.is_training():  # it may have them already
            return embedder.features(split, indices)
        held = self._held.get((embedder, split))
        if held is None or not np.array_equal(held.indices, indices):
            images = self._data.test if split == "test" else self._data.train
            held = self._held[embedder, split] = HeldInputs(images, indices)
        return embed(embedder.net, cast(Images, held), held.indices, embedder.layers)

    def add(self, at: Moment, observation: Observation, finite: Tensor) -> None:
        if self._stretch is None:
            # With `first_steps` alone, each evaluation is an event of its own.
            most = _LONGEST_STRETCH if self._config.every_steps else 1
            self._stretch = self._measurer.stretch(self._layout, observation, most)
        self.pending.append((at, finite))
        self._measurer.score(self._stretch, at, observation)

    def flush(self) -> Iterator[Event]:
        """The one wait for the device. Rows from before a divergence are kept."""
        if not self.pending or self._stretch is None:
            return
        (moments, flags), self.pending = zip(*self.pending, strict=True), []
        sound = [*torch.stack(flags).tolist(), False].index(False)
        if sound and self._stretch.moments:
            yield typed("evaluation", self._measurer.rows(self._stretch.take(sound)))
        if sound < len(moments):
            raise DivergedError("the network's output", moments[sound].task, moments[sound].step)
