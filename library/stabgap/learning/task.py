"""What a method is told about the task at hand, and the images that it may read."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stabgap import registry, seeds
from stabgap.any_device import sent
from stabgap.data.images import Images
from stabgap.data.source import Indices
from stabgap.learning.features import embed
from stabgap.learning.losses import cross_entropy_new
from stabgap.learning.memory import Memory
from stabgap.learning.phase import UNNAMED, Batch, Draw, Phase, phase_training, shuffled
from stabgap.nets.net import Net
from stabgap.spec.sections import RunSpec


class Task:
    """`number` counts from 1. Classes are numbered in the order in which the run meets them.

    `new` has those that no earlier task had, so it may be empty where tasks share classes.
    """

    # Absent while a stored network is rebuilt: `Method.grow` may use structure alone.
    images: Images
    memory: Memory
    data: Indices
    """This task's training images."""
    origins: Indices
    """For each training image, the first task that has it."""

    def __init__(self, spec: RunSpec, sizes: Sequence[int], number: int, net: Net) -> None:
        self.spec, self.number, self._net = spec, number, net
        *self.earlier, self.new = (
            range(sum(sizes[:t]), sum(sizes[: t + 1])) for t in range(number)
        )
        self.old, self.seen = range(self.new.start), range(self.new.stop)
        self.first, self.tasks = number == 1, len(sizes)
        self.gives_task = registry.find("scenario", spec.scenario.name).component.gives_task
        self.selected: Indices | None = None
        """The memory that this task will leave, once it is chosen."""

    @property
    def replay(self) -> Indices:
        """The exemplars of earlier tasks."""
        held = self.memory.indices
        return held[self.origins[held] < self.number]

    @property
    def with_replay(self) -> Indices:
        return np.concatenate([self.data, self.replay])

    def select_exemplars(self) -> Indices:
        """Choose the memory that this task will leave, once. Herding uses the weights of now."""
        if self.selected is None:
            labels, rng = self.images.labels, self.rng("memory")
            fresh = self.data[self.origins[self.data] == self.number]
            self.selected = self.memory.select(
                labels, self.new, rng, self.features, fresh=fresh, origins=self.origins
            )
        return self.selected

    @property
    def exemplars(self) -> Indices:
        """What was selected. Read before that step, it takes the step, as plug-ins rely on."""
        return self.select_exemplars()

    @exemplars.setter
    def exemplars(self, chosen: Indices) -> None:
        self.selected = chosen

    def rng(self, *purpose: int | str) -> np.random.Generator:
        return seeds.generator(self.spec.seed, self.number, *purpose)

    def phase(
        self,
        parameters: Sequence[nn.Parameter],
        indices: Indices | None = None,
        name: str = UNNAMED,
        **training: Any,
    ) -> Phase:
        """Shuffled passes over `indices`, by default the task's images and the exemplars.

        Keywords override the spec's `training` section, and are validated as it is.
        """
        base = self.spec.training
        epochs = (self.first and base.first_task_epochs) or base.epochs
        settings = phase_training(base, {"epochs": epochs} | training)
        chosen = self.with_replay if indices is None else indices

        def plan(rng: np.random.Generator) -> list[Draw]:
            draws = shuffled(chosen, settings.batch_size, rng)
            return [draw for draw in draws for _ in range(settings.updates_per_batch)]

        return Phase(name, plan, parameters, settings)

    def batches(
        self, draws: Sequence[Draw], *purpose: int | str, start: int = 0
    ) -> Iterator[Batch]:
        """Augmented batches, with randomness keyed by `purpose`, from the draw `start` on."""
        own = self.rng(*purpose, "method")
        inputs = self.images.batches(
            (draw.indices for draw in draws), self.rng(*purpose, "augment"), start
        )
        for draw, x in zip(draws[start:], inputs, strict=True):
            yield Batch(x, sent(self.images.labels[draw.indices], x.device), draw.note, own)

    def cross_entropy(self, logits: Tensor, y: Tensor) -> Tensor:
        """Over the logits that the scenario and `training.softmax` name."""
        if self.spec.training.softmax == "new" and not self.first:
            return cross_entropy_new(logits, y, self.new)
        return F.cross_entropy(self.own_logits(logits, y), y)

    def own_logits(self, logits: Tensor, y: Tensor) -> Tensor:
        """Where the task is given, other tasks' classes score −∞. Elsewhere nothing changes."""
        if not self.gives_task:
            return logits
        return logits.masked_fill(self._homes != self._homes[y, None], -torch.inf)

    @cached_property
    def _homes(self) -> Tensor:
        sizes = [len(classes) for classes in (*self.earlier, self.new)]
        return sent(np.repeat(np.arange(self.number), sizes), self._net.device)

    def features(self, indices: Indices) -> Tensor:
        """In eval mode, without augmentation or gradient."""
        return embed(self._net, self.images, indices, [None])[None]

    def class_features(self) -> list[Tensor]:
        """The features of each new class's images in this task."""
        labels = self.images.labels[self.data]
        return [self.features(self.data[labels == c]) for c in self.new]

    def class_directions(self) -> Tensor:
        """Each new class's mean of normalised features."""
        return torch.stack([F.normalize(h, dim=1).mean(0) for h in self.class_features()])

    def balanced(
        self, indices: Indices, rng: np.random.Generator, most: int | None = None
    ) -> Indices:
        """A random `most` of each class among `indices`; by default as many as the rarest has."""
        labels = self.images.labels[indices]
        classes, counts = np.unique(labels, return_counts=True)
        most = most or int(counts.min())
        return np.concatenate([rng.permutation(indices[labels == c])[:most] for c in classes])
