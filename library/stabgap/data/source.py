"""What a data set hands over: class names, and labelled images, vectors or texts."""

import hashlib
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Generic

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from typing_extensions import TypeVar

from stabgap.data.images.decoding import Pixels as Pixels
from stabgap.data.images.decoding import Reading, open_image
from stabgap.data.inputs import Indices as Indices
from stabgap.errors import DataError
from stabgap.registry import Component
from stabgap.spec.schema import DataConfig


@dataclass(frozen=True)
class Split:
    """Images with their labels, which are positions in `Source.classes`."""

    images: Pixels | Sequence[str]
    """A uint8 array of images × height × width × 1 or 3 channels, or the paths of image files."""
    labels: Indices
    boxes: NDArray[np.int64] | None = None
    """Left, top, right and bottom of the part of each file to keep."""
    domains: Indices | None = None
    """Each image's position in `Source.domains`."""
    reading: Reading = field(default_factory=Reading)
    verify: Callable[[], object] = lambda: None
    """Is called before the files are read. A reader whose files lie in the cache checks them."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "labels", np.asarray(self.labels))
        if self.domains is not None:
            object.__setattr__(self, "domains", np.asarray(self.domains))

    @property
    def count(self) -> int:
        return len(self.images)

    def box(self, index: int) -> list[int] | None:
        return None if self.boxes is None else list(self.boxes[index])

    def open(self, index: int, *, least: int | None = None) -> Image.Image:
        return open_image(self.images[index], self.box(index), self.reading, least=least)

    def take(self, chosen: Indices) -> "Split":
        if np.array_equal(chosen, np.arange(len(self.labels))):
            return self
        images = self.images
        return Split(
            images[chosen] if isinstance(images, np.ndarray) else [images[i] for i in chosen],
            self.labels[chosen],
            None if self.boxes is None else self.boxes[chosen],
            None if self.domains is None else self.domains[chosen],
            self.reading,
            self.verify,
        )


@dataclass(frozen=True)
class Rows:
    """Vectors or texts with their labels. They are positions in a table, which is never copied."""

    table: np.ndarray
    """A float32 array of examples × numbers, or an array of strings."""
    positions: Indices
    labels: Indices
    domains: Indices | None = None
    columns: list[str] | None = None
    """The training file's headings, in its order. The table has them in `heading_order`."""

    @property
    def count(self) -> int:
        return len(self.positions)

    def take(self, chosen: Indices) -> "Rows":
        domains = None if self.domains is None else self.domains[chosen]
        return Rows(self.table, self.positions[chosen], self.labels[chosen], domains, self.columns)


AnySplit = TypeVar("AnySplit", Split, Rows, default=Split)


@dataclass(frozen=True)
class Source(Generic[AnySplit]):
    """A whole data set. Without `test`, `data.test_fraction` of `train` is held out."""

    classes: list[str]
    train: AnySplit
    test: AnySplit | None = None
    validation: AnySplit | None = None
    notes: list[str] = field(default_factory=list)
    """What the user should know about how the files were read."""
    domains: list[str] = field(default_factory=list)
    """Kinds of example that show the same classes, such as photographs and sketches."""

    def with_splits(self, change: Callable[[AnySplit], AnySplit]) -> "Source[AnySplit]":
        test, validation = (split and change(split) for split in (self.test, self.validation))
        return replace(self, train=change(self.train), test=test, validation=validation)

    def content(self, content_of: Callable[[AnySplit], bytes]) -> str:
        """Return a hash of the classes, the labels, and what `content_of` says of each split."""
        digest = hashlib.sha256(ascii((self.classes, self.domains)).encode())
        for split in (self.train, self.validation, self.test):
            digest.update(b"/")
            if split is None:
                continue
            for numbers in (split.labels, split.domains):
                digest.update(b"" if numbers is None else numbers.astype("<i8").tobytes())
            digest.update(content_of(split))
        return digest.hexdigest()[:32]

    def check(self, name: str, noun: str = "images") -> None:
        """Refuse what would mislabel examples without any other sign."""
        if len(set(self.classes)) < len(self.classes):
            raise DataError(f"{name} repeats a class name; give each class its own.")
        splits = {"train": self.train, "test": self.test, "validation": self.validation}
        for which, split in splits.items():
            if split is None:
                continue
            labels, count = split.labels, split.count
            if not count:
                raise DataError(f"{name} has no {which} {noun}; check data.path.")
            if labels.shape != (count,):
                raise DataError(f"{name} has {count} {which} {noun} but {labels.size} labels.")
            _check_positions(labels, self.classes, f"{name}'s {which} labels")
            if self.domains or split.domains is not None:
                if split.domains is None or split.domains.shape != (count,):
                    raise DataError(f"{name} must give a domain for each of its {which} {noun}.")
                _check_positions(split.domains, self.domains, f"{name}'s {which} domains")


def _check_positions(numbers: Indices, names: list[str], what: str) -> None:
    if numbers.dtype.kind not in "iu" or numbers.min() < 0 or numbers.max() >= len(names):
        raise DataError(f"{what} must be whole numbers, 0 to {len(names) - 1}.")


class Dataset(Component):
    """What a spec's `data.name` names. Subclass it, write `load`, and register it."""

    kind = "dataset"
    classes: ClassVar[int | None] = None
    """The number of classes if it is known without the files; splits are then checked early."""
    side: ClassVar[int | None] = None
    """The side of its images if they are all one small square."""
    has_validation: ClassVar[bool] = False
    """Whether a set that states its `classes` has a validation split of its own."""
    needs_path: ClassVar[bool] = False
    published: ClassVar[bool] = False
    """Whether it is a named set, whose splits stay as published even where they share an image."""

    class Config(DataConfig):
        pass

    def __init__(self, config: Any) -> None:
        self.config = config

    @classmethod
    def first_defaults(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the defaults that come before the method's. Images have none."""
        return {}

    def load(self, path: Path) -> Source[Any]:
        """Read the set. `path` is `data.path`, or else the set's name, under the data root."""
        raise NotImplementedError


def locate(path: str, root: Path) -> Path:
    try:
        return (root / Path(path).expanduser()).absolute()
    except RuntimeError:
        raise DataError(f"{path} starts in an unknown user's home; give the full path.") from None


def first_of_each_class(labels: Indices, most: int | None) -> Indices:
    """Return the positions of the first `most` examples of every class, in their original order."""
    if most is None:
        return np.arange(len(labels))
    order = np.argsort(labels, kind="stable")
    rank = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return np.sort(order[rank < most])


def data_root_of(stated: str | Path | None = None) -> Path:
    """Return the folder at which a relative `data.path` starts."""
    return Path(stated or os.environ.get("STABGAP_DATA_ROOT") or ".").expanduser()


def in_number_order(names: Collection[str]) -> list[str]:
    """Sort `2` before `10`, and `class_2` before `class_10`."""

    def key(name: str) -> tuple[list[int | str], str]:
        parts = re.split("([0-9]{1,30})", name)
        return [int(part) if n % 2 else part for n, part in enumerate(parts)], name

    return sorted(names, key=key)
