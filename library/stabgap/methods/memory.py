"""Exemplar memory: indices of training images, never copies."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stabgap.data.inputs import Indices
from stabgap.spec.schema import MemoryConfig

NO_MEMORY = {"memory.total": 0}
"""The default of a method that was published without exemplars."""


@dataclass(frozen=True)
class Offer:
    """Which of the images shown to a reservoir entered it, and where."""

    images: Indices
    positions: Indices
    """Among `images`, those that entered."""
    slots: Indices
    """In the memory, where each of those went."""


def quota(config: MemoryConfig, classes: int) -> int | None:
    """Return how many exemplars each of so many classes keeps, or None for every image."""
    total, per_class = config.total, config.per_class
    if total is None:
        return per_class if isinstance(per_class, int) else None
    return -(-total // classes) if config.rounding == "ceil" else total // classes


def reservoir_size(config: MemoryConfig, classes: int) -> int:
    """Return the slots of a reservoir, in a run that has so many classes in all."""
    if isinstance(config.per_class, int):
        return config.per_class * classes
    return config.total or 0


@dataclass
class Memory:
    """The exemplars. They are chosen at a task's end by `select`, or as they come by `offer`."""

    config: MemoryConfig
    indices: Indices
    """Within a class, in the order chosen, so that shrinking is truncating."""
    offered: int = 0
    """How many images a reservoir has been shown."""
    classes: int = 0
    """How many the whole run has, which sizes a reservoir that is stated per class."""
    labels: Indices = field(default_factory=lambda: np.zeros(0, np.int64))
    """Of all training images, as is `ranks`. Only a balanced reservoir reads the two."""
    ranks: Indices = field(default_factory=lambda: np.zeros(0, np.int64))
    """A random order. A class keeps its earliest in it, which is a uniform sample of the class."""

    def select(
        self,
        labels: Indices,
        new: range,
        rng: np.random.Generator,
        embed: Callable[[Indices], Tensor],
        fresh: Indices,
        origins: Indices,
    ) -> Indices:
        """Return the memory after a task that brought the classes `new` and the images `fresh`.

        A class below its quota is kept whole. One that several tasks had shares its quota evenly
        among them, by each image's task in `origins`.
        """
        if self.config.selection == "by_task":
            share = reservoir_size(self.config, self.classes) // origins.max()
            return np.concatenate([self.indices, rng.permutation(fresh)[:share]])
        most = quota(self.config, new.stop)
        if most == 0:
            return self.indices
        held_labels, fresh_labels, kept = labels[self.indices], labels[fresh], []
        for label in range(new.stop):
            images = fresh[fresh_labels == label]
            if len(images) and most is not None and self.config.selection == "herding":
                images = images[herd(embed(images), most)]
            elif len(images) and self.config.selection == "random":
                images = rng.permutation(images)
            images = np.concatenate([self.indices[held_labels == label], images[:most]])
            kept.append(_by_turns(images, origins[images], label)[:most])
        return np.concatenate(kept)

    def mixed_with(self, fresh: Indices, exemplars: Indices) -> Indices:
        """Return an epoch's images: a task's `fresh` ones, then these exemplars."""
        oversampled = self.config.oversample and 0 < len(exemplars) < len(fresh)
        repeats = len(fresh) // len(exemplars) if oversampled else 1
        return np.concatenate([fresh, np.tile(exemplars, repeats)])

    def offer(self, images: Indices, rng: np.random.Generator) -> Offer:
        """Reservoir sampling: the nth image takes a uniform slot with probability total ÷ n."""
        total = reservoir_size(self.config, self.classes)
        if self.config.selection == "balanced":
            slots = self._balanced_slots(images, total)
        else:
            before = self.offered + np.arange(len(images))
            slots = np.where(before < total, before, rng.integers(before + 1))
        # Of several images drawn for one slot, the last stays.
        entering = np.flatnonzero(slots < total)[::-1]
        taken, first = np.unique(slots[entering], return_index=True)
        offer = Offer(images, entering[first], taken)
        self.accept(offer)
        return offer

    def accept(self, offer: Offer) -> None:
        """Apply an offer, which may have been made to a copy of this memory."""
        self.offered += len(offer.images)
        added = int(offer.slots.max(initial=len(self.indices) - 1)) + 1 - len(self.indices)
        # Always a new array, since copies of this memory share the old one.
        self.indices = np.concatenate([self.indices, np.zeros(added, np.int64)])
        self.indices[offer.slots] = offer.images[offer.positions]

    @contextmanager
    def as_it_was(self, earlier: "Memory") -> Iterator[None]:
        """Hold the exemplars of `earlier` for the length of the block."""
        now = self.indices, self.offered
        self.indices, self.offered = earlier.indices.copy(), earlier.offered
        yield
        self.indices, self.offered = now

    def _balanced_slots(self, images: Indices, total: int) -> Indices:
        """A full memory drops the last-ranked image of its largest classes, maybe the new one."""
        held, slots = self.indices, np.full(len(images), total)
        for position, image in enumerate(images):
            if image in held:
                continue
            held = np.append(held, image)
            slots[position] = len(held) - 1
            if len(held) > total:
                labels = self.labels[held]
                counts = np.bincount(labels)
                slots[position] = np.where(
                    counts[labels] == counts.max(), self.ranks[held], -1
                ).argmax()
                held[slots[position]] = image
                held = held[:total]
        return slots


def _by_turns(images: Indices, tasks: Indices, label: int) -> Indices:
    """Order the images as one of each task, then a second of each, and so on.

    The newest task's turn differs from class to class, so that a small quota favours no task.
    """
    present, first, turn = np.unique(tasks, return_index=True, return_inverse=True)
    places = first.argsort().argsort().astype(float)
    places[-1:] = label % present[-1:] - 0.5
    order = np.argsort(turn, kind="stable")
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order)) - np.searchsorted(turn[order], turn[order])
    return images[np.lexsort((places[turn], rank))]


def herd(features: Tensor, count: int) -> Indices:
    """Pick, one by one, the image that brings the picks' mean nearest to the class's."""
    unit = F.normalize(features, dim=1).cpu().double()
    gram, lengths = unit @ unit.mean(0), unit.square().sum(1)
    pull, used = torch.zeros_like(gram), torch.zeros_like(gram)
    picks: list[int] = []
    for k in range(1, min(count, len(unit)) + 1):
        # ‖kμ − Σ picks − h‖², less the terms that are the same for every h.
        pick = int((lengths - 2 * (k * gram - pull) + used).argmin())
        pull += unit @ unit[pick]
        used[pick] = torch.inf
        picks.append(pick)
    return np.array(picks, np.int64)
