"""What a data set hands over: class names, and labelled images as arrays or files."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from stabgap.errors import DataError
from stabgap.registry import Component
from stabgap.spec.sections import DataConfig

Indices = NDArray[np.int64]
Pixels = NDArray[np.uint8]


@dataclass(frozen=True)
class Split:
    """Images with their labels, which are positions in `Source.classes`."""

    images: Pixels | Sequence[str]
    """A uint8 array of images × height × width × 1 or 3 channels, or the paths of image files."""
    labels: Indices
    boxes: NDArray[np.int64] | None = None
    """Left, top, right and bottom of the part of each file to keep."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "labels", np.asarray(self.labels))

    def box(self, index: int) -> list[int] | None:
        return None if self.boxes is None else list(self.boxes[index])

    def take(self, chosen: Indices) -> "Split":
        if len(chosen) == len(self.labels):
            return self
        images = self.images
        return Split(
            images[chosen] if isinstance(images, np.ndarray) else [images[i] for i in chosen],
            self.labels[chosen],
            None if self.boxes is None else self.boxes[chosen],
        )


@dataclass(frozen=True)
class Source:
    """A whole data set. Without `test`, `data.test_fraction` of `train` is held out."""

    classes: list[str]
    train: Split
    test: Split | None = None
    validation: Split | None = None
    notes: list[str] = field(default_factory=list)
    """What the user should know about how the files were read."""

    def check(self, name: str) -> None:
        """Refuse what would mislabel images without any other sign."""
        if len(set(self.classes)) < len(self.classes):
            raise DataError(f"{name} repeats a class name; give each class its own.")
        splits = {"train": self.train, "test": self.test, "validation": self.validation}
        for role, split in splits.items():
            if split is None:
                continue
            labels, count = split.labels, len(split.images)
            if not count:
                raise DataError(f"{name} has no {role} images; check data.path.")
            if labels.shape != (count,):
                raise DataError(f"{name} has {count} {role} images but {labels.size} labels.")
            last = len(self.classes) - 1
            if labels.dtype.kind not in "iu" or labels.min() < 0 or labels.max() > last:
                raise DataError(f"{name}'s {role} labels must be whole numbers, 0 to {last}.")


class Dataset(Component):
    """Subclass, write `load`, and decorate with `stabgap.register`."""

    kind = "dataset"
    classes: ClassVar[int | None] = None
    """The number of classes if it is known without the files; splits are then checked early."""
    side: ClassVar[int | None] = None
    """The side of its images if they are all one small square."""
    needs_path: ClassVar[bool] = False

    class Config(DataConfig):
        pass

    def __init__(self, config: Any) -> None:
        self.config = config

    def load(self, path: Path) -> Source:
        """Read the set. `path` is `data.path`, or else the set's name, under the data root."""
        raise NotImplementedError


def first_of_each_class(labels: Indices, most: int | None) -> Indices:
    """Positions of the first `most` images of every class, in their original order."""
    if most is None:
        return np.arange(len(labels))
    order = np.argsort(labels, kind="stable")
    rank = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return np.sort(order[rank < most])
