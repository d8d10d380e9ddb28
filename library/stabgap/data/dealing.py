"""What a scenario is shown and what it answers, and the indices that come of its answer."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar, get_args

import numpy as np
from torch import Tensor

from stabgap import seeds
from stabgap.data.source import Indices
from stabgap.errors import StabgapError, suggest
from stabgap.spec.sections import Corruption

Transform = Callable[[Tensor], Tensor]
L = TypeVar("L", bound=Hashable)


@dataclass(frozen=True)
class Pool:
    """The images that a scenario deals, each given by its label."""

    classes: list[str]
    """In the spec's class order, which is what labels count."""
    train: Indices
    test: Indices
    seed: int
    domains: list[str] = field(default_factory=list)
    train_domains: Indices | None = None
    """Each image's position in `domains`, where the data set has any."""
    test_domains: Indices | None = None

    def rng(self, *purpose: int | str) -> np.random.Generator:
        """Keyed by the run's seed and by `purpose`."""
        return seeds.generator(self.seed, "scenario", *purpose)


@dataclass(frozen=True)
class Part:
    """One task's images, as positions in the pool or as masks over it; None is all of them."""

    train: np.ndarray | None = None
    test: np.ndarray | None = None
    transform: Transform | None = None
    """Of a batch of images × channels × height × width in 0 to 1, after any augmentation."""
    corruption: str = "none"
    """Of the stored pixels; one of the kinds of `data.corruptions`."""

    def __post_init__(self) -> None:
        if self.corruption not in (kinds := get_args(Corruption)):
            fix = suggest(str(self.corruption), kinds)
            raise StabgapError(f"there is no corruption named {self.corruption!r}; {fix}")


def positions(chosen: Indices | None, count: int, what: str) -> Indices:
    """One side of a part, in order."""
    if chosen is None:
        return np.arange(count)
    given = np.asarray(chosen)
    if given.dtype == bool and given.shape == (count,):
        return np.flatnonzero(given)
    if not given.size:
        return np.zeros(0, np.int64)
    if given.ndim != 1 or given.dtype.kind not in "iu" or given.min() < 0 or given.max() >= count:
        raise StabgapError(
            f"{what} must be positions from 0 to {count - 1}, or a mask of {count} booleans."
        )
    if len(ordered := np.unique(given)) < len(given):
        raise StabgapError(f"{what} list an image twice; list each once.")
    return ordered.astype(np.int64)


def copies(groups: Sequence[Indices], looks: Sequence[L]) -> tuple[Indices, list[L], list[Indices]]:
    """Give an image an index for each look that it has in some group.

    Returns each new index's image, its look, and the groups in new indices.
    """
    images: list[Indices] = []
    look_of: list[L] = []
    moved = list(groups)
    for look in dict.fromkeys(looks):
        members = [n for n, own in enumerate(looks) if own == look]
        images.append(np.unique(np.concatenate([groups[n] for n in members])))
        for n in members:
            moved[n] = len(look_of) + np.searchsorted(images[-1], groups[n])
        look_of += [look] * len(images[-1])
    return np.concatenate(images), look_of, moved


def first_groups(groups: Sequence[Indices], count: int) -> Indices:
    """For each of `count` items, the first group that has it, from 1; 0 where none does."""
    first = np.zeros(count, np.int64)
    for number, group in reversed(list(enumerate(groups, 1))):
        first[group] = number
    return first
