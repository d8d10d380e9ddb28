"""One run's images, and which of them each task has. Tasks count from 1."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stabgap.data.dealing import first_groups
from stabgap.data.images import Images
from stabgap.data.source import Indices


@dataclass(frozen=True)
class RunData:
    class_names: list[str]
    """In the order in which the run meets them, which is what labels count."""
    sizes: list[int]
    """How many classes each task is the first to have. Only the first is never 0."""
    train: Images
    test: Images
    """The evaluated split, which may be the validation images."""
    train_parts: list[Indices]
    test_parts: list[Indices]
    """All alike, or with no overlap."""
    gives_task: bool
    """An image competes only among the classes of its own task."""
    notes: list[str]
    unreadable: list[str]
    from_files: bool
    split_contents: list[str]
    """Hashes of the images of `train` and `test`, and of their transforms."""

    @cached_property
    def fingerprint(self) -> str:
        """Changes when an index would come to mean another image's class, or another task's."""
        digest = hashlib.sha256(json.dumps(self.class_names).encode())
        digest.update(self.train.labels.tobytes() + b"/" + self.test.labels.tobytes())
        if not self.split_by_class:
            digest.update(self.train_tasks.tobytes() + b"/" + self.test_tasks.tobytes())
        return digest.hexdigest()[:16]

    @cached_property
    def content(self) -> str:
        """Changes when any image or label does, but not when files are touched, copied or moved."""
        parts = [self.fingerprint, *self.split_contents]
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]

    def classes_of(self, task: int) -> range:
        """Those that it is the first to have."""
        return range(sum(self.sizes[: task - 1]), sum(self.sizes[:task]))

    def train_of(self, task: int) -> Indices:
        return self.train_parts[task - 1]

    def test_of(self, task: int) -> Indices:
        return self.test_parts[task - 1]

    def train_through(self, task: int) -> Indices:
        return np.flatnonzero((self.train_tasks > 0) & (self.train_tasks <= task))

    def test_through(self, task: int) -> Indices:
        return np.flatnonzero((self.test_tasks > 0) & (self.test_tasks <= task))

    @cached_property
    def train_tasks(self) -> Indices:
        """For each training image, the first task that has it; 0 where none does."""
        return first_groups(self.train_parts, len(self.train.labels))

    @cached_property
    def test_tasks(self) -> Indices:
        return first_groups(self.test_parts, len(self.test.labels))

    @cached_property
    def shared_test(self) -> bool:
        first, *later = self.test_parts
        return bool(later) and all(np.array_equal(first, part) for part in later)

    @cached_property
    def homes(self) -> Indices | None:
        """The one task that tests each class; None if a class is tested in several."""
        tested = [np.unique(self.test.labels[part]) for part in self.test_parts]
        if sum(map(len, tested)) > len(self.class_names):
            return None
        return first_groups(tested, len(self.class_names))

    @cached_property
    def split_by_class(self) -> bool:
        """Each task has all the images of its new classes, and no others."""
        return all(
            np.array_equal(part, images.of_classes(self.classes_of(task)))
            for images, parts in ((self.train, self.train_parts), (self.test, self.test_parts))
            for task, part in enumerate(parts, 1)
        )
