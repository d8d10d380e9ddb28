"""Exemplar memory: indices of training images, never copies."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stabgap.data.source import Indices
from stabgap.spec.sections import MemoryConfig


@dataclass(frozen=True)
class Offer:
    """Which of the images shown to a reservoir entered it, and where."""

    images: Indices
    positions: Indices
    slots: Indices
    counted: bool = True

    @classmethod
    def withheld(cls, images: Indices) -> "Offer":
        """For an update whose images the memory is not shown."""
        return cls(images, images[:0], images[:0], counted=False)


def quota(config: MemoryConfig, classes: int) -> int | None:
    """Exemplars for each of so many classes; None for every image."""
    total, per_class = config.total, config.per_class
    if total is None:
        return per_class if isinstance(per_class, int) else None
    return -(-total // classes) if config.rounding == "ceil" else total // classes


@dataclass
class Memory:
    config: MemoryConfig
    indices: Indices
    """Within a class, in the order chosen, so that shrinking is truncating."""
    offered: int = 0
    labels: Indices = field(default_factory=lambda: np.zeros(0, np.int64))
    """Of all training images, as is `ranks`. Only a balanced reservoir reads the two."""
    ranks: Indices = field(default_factory=lambda: np.zeros(0, np.int64))
    """A random order. A class keeps its earliest in it, which is a uniform sample of the class."""

    def quota(self, classes: int) -> int | None:
        return quota(self.config, classes)

    def select(
        self,
        labels: Indices,
        new: range,
        rng: np.random.Generator,
        embed: Callable[[Indices], Tensor],
        *,
        fresh: Indices | None = None,
        origins: Indices | None = None,
    ) -> Indices:
        """The memory after a task that brought the classes `new` and the images `fresh`.

        A class below its quota is kept whole. One that several tasks had shares its quota evenly
        among them, by each image's task in `origins`.
        """
        quota = self.quota(new.stop)
        if quota == 0:
            return self.indices
        fresh = np.flatnonzero(np.isin(labels, new)) if fresh is None else fresh
        held, offered, kept = labels[self.indices], labels[fresh], []
        for label in range(new.stop):
            own = fresh[offered == label]
            if len(own) and quota is not None and self.config.selection == "herding":
                own = own[herd(embed(own), quota)]
            elif len(own) and self.config.selection == "random":
                own = rng.permutation(own)
            own = np.concatenate([self.indices[held == label], own[:quota]])
            kept.append((own if origins is None else _by_turns(own, origins[own], label))[:quota])
        return np.concatenate(kept)

    def offer(self, images: Indices, rng: np.random.Generator) -> Offer:
        """Reservoir sampling: the nth image takes a uniform slot with probability total ÷ n."""
        total = self.config.total or 0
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
        self.offered += len(offer.images) * offer.counted
        size = int(offer.slots.max(initial=len(self.indices) - 1)) + 1
        self.indices = np.pad(self.indices, (0, size - len(self.indices)))
        self.indices[offer.slots] = offer.images[offer.positions]

    @contextmanager
    def as_it_was(self, earlier: "Memory") -> Iterator[None]:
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
    """One image of each task, then a second of each, and so on.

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
