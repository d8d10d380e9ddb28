"""Folders of class folders, as people have them."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from stabgap import pulse
from stabgap.data.source import Source, Split
from stabgap.errors import DataError, some

IMAGE_SUFFIXES = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "bmp", "gif", "tif", "tiff", "webp", "avif"}
    | {"ppm", "pgm", "pbm", "pnm", "jp2"}
    # Pillow cannot read these, but they are photographs, so they are reported and not passed over.
    | {"heic", "heif"}
)
_SYSTEM = {"__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "system volume information"}
_SYSTEM |= {"@eadir", "lost+found", "__pycache__"}
_ROLES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_ROLES |= {"val": "val", "valid": "val", "validation": "val"}


def read_folders(
    root: Path, only: Sequence[str] | None = None, splits: dict[str, Path] | None = None
) -> Source:
    """Read `train` with `test` or `val`, or one folder of classes. `only` picks and orders them."""
    if not root.is_dir():
        raise DataError(f"data.path: {root} is not a folder; point it at the folder of images.")
    notes = []
    if splits is None and (splits := split_folders(root)):
        used = {folder.name for folder in splits.values()}
        if beside := [e.name for e in _visible(root) if _is_folder(e) and e.name not in used]:
            notes.append(f"Ignored folders that are not train, test or val: {some(beside)}.")
    splits = dict(splits or {"train": root})
    if "test" not in splits and "val" in splits:
        splits["test"] = splits.pop("val")
    folders = {role: _class_folders(folder) for role, folder in splits.items()}
    _refuse_splits_as_classes(folders["train"])
    classes = list(only or sorted(folders["train"]))
    for role, found in folders.items():
        if missing := [name for name in classes if name not in found]:
            raise DataError(f"{splits[role]} lacks the classes {some(missing)}; add their folders.")
        if not only and (extra := sorted(set(found) - set(classes))):
            raise DataError(
                f"{splits['train']} lacks the classes {some(extra)}, which {splits[role]} has; "
                "add them there or remove them here."
            )
    others: Counter[str] = Counter()
    read = {role: _images(found, classes, others) for role, found in folders.items()}
    kinds = some(
        f"{n} .{suffix}" if suffix else f"{n} without a suffix"
        for suffix, n in others.most_common()
    )
    if others:
        notes.append(f"Ignored files that are not images: {kinds}.")
    return Source(classes, read["train"], read.get("test"), read.get("val"), notes)


def split_folders(root: Path) -> dict[str, Path]:
    """The `train`, `test` and `val` folders under a root; none unless there is a `train`."""
    splits: dict[str, Path] = {}
    for entry in _visible(root) if root.is_dir() else []:
        if _is_folder(entry) and (role := _ROLES.get(entry.name.lower())):
            if role in splits:
                raise DataError(f"{splits[role]} and {entry.path} name one split; keep one.")
            splits[role] = Path(entry.path)
    if len(splits) > 1 and "train" not in splits:
        raise DataError(f"{root} has test and validation folders but no train; add it.")
    # A train is also a vehicle, and a class of CIFAR-100.
    if list(splits) == ["train"] and not _holds_only_folders(splits["train"]):
        others = (e for e in _visible(root) if _is_folder(e) and e.path != str(splits["train"]))
        if any(not _holds_only_folders(entry.path) for entry in others):
            return {}
    return splits if "train" in splits else {}


def image_files(
    folder: str | Path, others: Counter[str], above: tuple[str, ...] = ()
) -> Iterator[str]:
    """Every image under a folder, in name order. `others` counts the remaining files by suffix."""
    real = os.path.realpath(folder)
    if any(Path(outer).is_relative_to(real) for outer in above):  # a link back up the tree
        return
    pulse.beat()
    for entry in _visible(folder):
        suffix = _suffix(entry.name)
        if _is_folder(entry):
            yield from image_files(entry.path, others, (*above, real))
        elif suffix in IMAGE_SUFFIXES:
            yield entry.path
        else:
            others[suffix] += 1


def _visible(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as listing:
            kept = [e for e in listing if e.name[0] != "." and e.name.lower() not in _SYSTEM]
    except OSError as error:
        raise DataError(f"cannot list {folder}: {error.strerror}.") from None
    return sorted(kept, key=lambda entry: entry.name)


def _suffix(name: str) -> str:
    _, dot, suffix = name.rpartition(".")
    return suffix.lower() if dot else ""


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def _holds_only_folders(folder: str | Path) -> bool:
    return not any(_suffix(entry.name) in IMAGE_SUFFIXES for entry in _visible(folder))


def _refuse_splits_as_classes(found: dict[str, str]) -> None:
    """`seg_train` and `seg_test` would otherwise train as two classes."""
    named = [name for name in found if _ROLES.keys() & re.findall("[a-z]+", name.lower())]
    nested = [name for name in named if _holds_only_folders(found[name])]
    inner = [{e.name for e in _visible(found[name]) if _is_folder(e)} for name in nested]
    if len(nested) > 1 and len(set.intersection(*inner)) > 1:
        raise DataError(
            f"{some(found[name] for name in nested)} look like splits and not classes; "
            "rename them train, test and val."
        )


def _class_folders(folder: Path) -> dict[str, str]:
    found: dict[str, str] = {}
    loose = []
    for entry in _visible(folder):
        # macOS stores accents decomposed, so equal names can differ in their bytes.
        name = unicodedata.normalize("NFC", os.fsencode(entry.name).decode(errors="replace"))
        if _is_folder(entry):
            if name in found:
                raise DataError(f"two folders in {folder} are named {name!r}; merge them.")
            found[name] = entry.path
        elif entry.is_symlink() and not Path(entry.path).exists():
            raise DataError(f"{entry.path} is a broken link; mend or remove it.")
        elif _suffix(name) in IMAGE_SUFFIXES:
            loose.append(name)
    if loose:
        raise DataError(
            f"{folder} holds images outside any class folder ({some(loose, 3)}); "
            "move each into a folder named after its class."
        )
    if len(found) < 2:
        inside = f", such as {some(found.values())}" if found else ""
        raise DataError(
            f"{folder} has {len(found)} class folders and needs two or more; "
            f"add them, or point data.path at the folder that holds them{inside}."
        )
    return found


def _images(folders: dict[str, str], classes: list[str], others: Counter[str]) -> Split:
    files = [list(image_files(folders[name], others)) for name in classes]
    if empty := [folders[name] for name, own in zip(classes, files, strict=True) if not own]:
        raise DataError(f"no images in {some(empty)}; add some or remove the class.")
    labels = np.repeat(np.arange(len(classes)), [len(own) for own in files])
    return Split([path for own in files for path in own], labels)
