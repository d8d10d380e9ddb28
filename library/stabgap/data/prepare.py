"""A data set's source to the two checked splits that one run uses."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from stabgap import registry
from stabgap.data.images import Images
from stabgap.data.loading import load_images
from stabgap.data.source import Dataset
from stabgap.data.splits import splits_of
from stabgap.errors import DataError, some
from stabgap.spec.sections import RunSpec
from stabgap.spec.split import class_order, task_sizes


@dataclass(frozen=True)
class RunData:
    class_names: list[str]
    """In the order in which the run meets them, which is what labels count."""
    sizes: list[int]
    train: Images
    test: Images
    """The evaluated split, which may be the validation images."""
    notes: list[str]
    unreadable: list[str]
    from_files: bool
    split_contents: list[str]
    """A hash of the images of `train`, and one of those of `test`."""
    available_classes: int = 0
    """In the data set, whether or not the scenario uses them."""

    @cached_property
    def fingerprint(self) -> str:
        """Changes when an index would come to mean another image's class."""
        digest = hashlib.sha256(json.dumps(self.class_names).encode())
        digest.update(self.train.labels.tobytes() + b"/" + self.test.labels.tobytes())
        return digest.hexdigest()[:16]

    @cached_property
    def content(self) -> str:
        """Changes when any image or label does, but not when files are touched, copied or moved."""
        parts = [self.fingerprint, *self.split_contents]
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]

    def classes_of(self, task: int) -> range:
        return range(sum(self.sizes[: task - 1]), sum(self.sizes[:task]))


def locate(path: str, root: Path) -> Path:
    try:
        return (root / Path(path).expanduser()).absolute()
    except RuntimeError:
        raise DataError(f"{path} starts in an unknown user's home; give the full path.") from None


def prepare(spec: RunSpec, root: Path, device: torch.device, *, lenient: bool = False) -> RunData:
    """Load and check the data. `lenient` lists unreadable files instead of failing on them."""
    config = spec.data
    dataset: Dataset = registry.find("dataset", config.name).component(config)
    source = dataset.load(locate(config.path or config.name, root))
    source.check(config.name)
    sizes = task_sizes(spec, len(source.classes))
    order = class_order(spec, source.classes)
    names = [source.classes[number] for number in order]
    # Classes that the scenario leaves out get a label past the last, so no task holds them.
    position = np.full(len(source.classes), len(order))
    position[order] = np.arange(len(order))

    images, unreadable, contents = [], [], []
    for role, split in zip(("train", spec.evaluation.split), splits_of(spec, source), strict=True):
        loaded, problems, content = load_images(spec, dataset, role, split, position, sizes, device)
        images.append(loaded)
        contents.append(content)
        unreadable += problems
    if unreadable and not (config.skip_unreadable or lenient):
        raise DataError(
            f"{len(unreadable)} unreadable files: {some(unreadable)}. Mend or remove them, or set "
            "data.skip_unreadable: true. `stabgap data check` lists them all."
        )
    for role, loaded in zip(("training", spec.evaluation.split), images, strict=True):
        counts = np.bincount(loaded.labels, minlength=len(names))
        if empty := [name for name, n in zip(names, counts, strict=False) if n == 0]:
            cause = f" These are unreadable: {some(unreadable)}." if unreadable else ""
            raise DataError(
                f"no {role} images are left for the classes {some(empty)}; add some.{cause}"
            )
    train, test = images
    if (train.pipeline.size, train.pipeline.channels) != (
        test.pipeline.size,
        test.pipeline.channels,
    ):
        raise DataError(
            "training and test images differ in shape; set data.size or store one shape."
        )
    notes = list(source.notes)
    if dataset.classes not in (None, len(source.classes)):
        notes.append(
            f"This copy of {config.name} has {len(source.classes)} classes, not {dataset.classes}."
        )
    if unreadable and config.skip_unreadable:
        notes.append(f"Skipped {len(unreadable)} unreadable files: {some(unreadable)}.")
    from_files = not isinstance(source.train.images, np.ndarray)
    return RunData(
        names, sizes, train, test, notes, unreadable, from_files, contents, len(source.classes)
    )
