"""Folders of class folders: which folders are splits, which are classes, and which are neither."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from stabgap.data.readers import files, split_names
from stabgap.data.readers.files import holds_only_folders, image_files, name_of, subfolders
from stabgap.data.readers.split_names import PLAIN_NAMES, by_split, split_in, with_test
from stabgap.data.readers.tables import ClassOrder, Record, source_of
from stabgap.data.source import Source, Split, in_number_order
from stabgap.errors import DataError, some

ClassFolders = dict[str, Path]
"""The folder of each class, by its name."""

_CONTAINERS = {"images", "imgs", "jpegimages"}
_IF_CLASSES = "If they are classes after all, set data.top_folders: classes."


def read_folders(
    root: Path, order: ClassOrder = sorted, *, as_named: bool = False, guess: bool = False
) -> Source:
    """Read the splits under a folder, or its one set of classes.

    With `as_named`, every folder is a class unless it has a split's plain name. With `guess`, a
    `test` or `val` folder among the classes is one too.
    """
    notes: list[str] = []
    found = find_classes(root, notes, as_named=as_named, guess=guess)
    return _read(found, order(found["train"]), notes, all_classes=True)


def read_splits(train: Path, test: Path, only: Sequence[str] | None = None) -> Source:
    """Read two folders of class folders. `only` picks and orders the classes."""
    found = {"train": _class_folders(unwrapped(train)), "test": _class_folders(unwrapped(test))}
    return _read(found, list(only or sorted(found["train"])), [], all_classes=not only)


def read_domains(root: Path, order: ClassOrder) -> Source:
    """Read `<domain>/<class>/`, with split folders above the domains, below them, or nowhere."""
    notes: list[str] = []
    others: Counter[str] = Counter()
    records: dict[str, list[Record]] = {}
    outer = _splits_in(root, notes)
    for outer_split, folder in outer.items():
        for domain, inside in _class_folders(folder).items():
            splits = {outer_split: inside}
            if len(outer) == 1:
                splits = with_test(_splits_in(inside, notes))
            for split, split_folder in splits.items():
                records.setdefault(split, []).extend(
                    Record(file, name, domain)
                    for name, place in _class_folders(split_folder).items()
                    for file in image_files(place, others)
                )
    return source_of(records, notes + _ignored(others), order)


def in_fitting_order(names: Collection[str]) -> list[str]:
    """Sort by value if the names differ only in their numbers, and otherwise by character."""
    numbered = len({re.sub("[0-9]+", "0", name) for name in names}) == 1
    return in_number_order(names) if numbered else sorted(names)


# The splits


def split_folders(root: Path, *, any_name: bool = True) -> dict[str, Path]:
    """Return the folder of each split, or none unless there is one to train on."""
    folders = subfolders(root) if root.is_dir() else []
    splits = _plainly_named(folders, root)
    # A train is also a vehicle, and a class of CIFAR-100.
    vehicle = list(splits) == ["train"] and not holds_only_folders(splits["train"])
    if vehicle and any(not holds_only_folders(f) for f in folders if f != splits["train"]):
        splits = {}
    if "train" not in splits and any_name:
        splits = _otherwise_named(folders, root) or splits
    if len(splits) > 1 and "train" not in splits:
        raise DataError(f"{root} has test and validation folders but no train; add it.")
    return splits if "train" in splits else {}


def unwrapped(folder: Path) -> Path:
    """Skip the level too many that unpacking leaves, as in `train/train/` or `val/images/`."""
    while len(inner := subfolders(folder)) == 1 and holds_only_folders(folder):
        name = inner[0].name.lower()
        wraps = name == folder.name.lower() or name in _CONTAINERS or split_in(name)
        if not wraps or inner[0].is_symlink() or not subfolders(inner[0]):
            break
        folder = inner[0]
    return folder


def _splits_in(root: Path, notes: list[str], *, any_name: bool = True) -> dict[str, Path]:
    if not root.is_dir():
        raise DataError(f"data.path: {root} is not a folder; point it at the folder of images.")
    root = unwrapped(root)
    if not (splits := split_folders(root, any_name=any_name)):
        return {"train": root}
    if beside := [folder.name for folder in subfolders(root) if folder not in splits.values()]:
        notes.append(f"Ignored folders that are not train, test or val: {some(beside)}.")
    return {split: unwrapped(folder) for split, folder in splits.items()}


def _plainly_named(folders: list[Path], root: Path) -> dict[str, Path]:
    names = [folder.name for folder in folders if folder.name.lower() in PLAIN_NAMES]
    return {split: root / name for split, name in by_split(names, root).items()}


def _otherwise_named(folders: list[Path], root: Path) -> dict[str, Path]:
    """Find splits such as `seg_train` with `seg_test`."""
    families: dict[tuple[str, ...], list[str]] = {}
    for folder in folders:
        if split_in(folder.name):
            families.setdefault(split_names.other_words(folder.name), []).append(folder.name)
    whole = [names for names in families.values() if set(map(split_in, names)) > {"train"}]
    if len(whole) > 1:
        raise DataError(
            f"{_paths([root / name for names in whole for name in names])} look like splits and "
            f"not classes; arrange the images as train/<class>/ and test/<class>/. {_IF_CLASSES}"
        )
    return {split: root / name for split, name in by_split(whole[0] if whole else [], root).items()}


# The classes


def find_classes(
    root: Path, notes: list[str], *, as_named: bool = False, guess: bool = False
) -> dict[str, ClassFolders]:
    """Return the class folders of each split that has labels."""
    splits = _splits_in(root, notes, any_name=not as_named)
    classes = _class_folders(splits.pop("train"))
    if not as_named:
        if not splits and (inner := _splits_in_classes(classes)):
            return with_test(inner)
        _refuse_other_levels(classes)
        held_out = [name for name in classes if PLAIN_NAMES.get(name.lower()) in ("test", "val")]
        if held_out and not (splits or guess):
            raise DataError(
                f"{classes[held_out[0]]} looks like a split, but lies among the classes; move the "
                f"other folders into one named train. {_IF_CLASSES}"
            )
        if all(holds_only_folders(f) and len(subfolders(f)) > 1 for f in classes.values()):
            notes.append(
                f"The classes {some(classes, 3)} hold only folders, whose images are pooled. If "
                "those are the classes, put them side by side in one folder."
            )
    found = {"train": classes}
    for split, folder in splits.items():
        if _lacks_labels(folder, classes):
            notes.append(split_names.unlabelled(folder))
        else:
            found[split] = _class_folders(folder)
    return with_test(found)


def _class_folders(folder: Path) -> ClassFolders:
    found: ClassFolders = {}
    loose = []
    for entry in files.visible(folder):
        name = name_of(entry.name)
        if files.is_folder(entry):
            if name in found:
                raise DataError(f"two folders in {folder} are named {name!r}; merge them.")
            found[name] = Path(entry.path)
        elif entry.is_symlink() and not Path(entry.path).exists():
            raise DataError(f"{entry.path} is a broken link; mend or remove it.")
        elif files.is_image(name):
            loose.append(name)
    if loose:
        raise DataError(
            f"{folder} holds images outside any class folder ({some(loose, 3)}); move each into "
            "a folder named after its class, or list their labels for data.name: image_list."
        )
    if len(found) < 2:
        inside = f", such as {_paths(found.values())}" if found else ""
        raise DataError(
            f"{folder} has {len(found)} class folders and needs two or more; "
            f"add them, or point data.path at the folder that holds them{inside}."
        )
    return found


def _lacks_labels(folder: Path, classes: Collection[str]) -> bool:
    """Tell whether a split's images lie in it, or in one folder such as `test/unknown/`."""
    inner = [name_of(below.name).casefold() for below in subfolders(folder)]
    if len(inner) > 1 or any(name.casefold() in inner for name in classes):
        return False
    return any(image_files(folder))


def _splits_in_classes(classes: ClassFolders) -> dict[str, ClassFolders]:
    """Return each split's class folders if the layout is `<class>/train/`, and otherwise none."""
    found: dict[str, ClassFolders] = {}
    for name, folder in classes.items():
        inner = subfolders(folder)
        splits = _plainly_named(inner, folder)
        if "train" not in splits or len(splits) < len(inner) or not holds_only_folders(folder):
            return {}
        if holds_only_folders(splits["train"]):
            return {}
        for split, split_folder in splits.items():
            found.setdefault(split, {})[name] = split_folder
    return found


def _refuse_other_levels(classes: ClassFolders) -> None:
    """Refuse folders above the classes, which would be trained on as if they were the classes."""
    inner = {name: {name_of(f.name) for f in subfolders(place)} for name, place in classes.items()}
    for name, below in inner.items():
        again = below & classes.keys() - {name}
        if len(again) > 1 and 2 * len(again) >= len(classes) - 1:
            raise DataError(
                f"{classes[name]} holds the classes {some(sorted(again))} again, so it looks like "
                "a copy of the set or a split, and not a class; move it away, or point data.path "
                f"at it. {_IF_CLASSES}"
            )
    if containers := [folder for name, folder in classes.items() if name.lower() in _CONTAINERS]:
        raise DataError(
            f"{_paths(classes.values())} do not look like classes; point data.path at "
            f"{containers[0]} if that holds the class folders, or list the labels for "
            f"data.name: image_list. {_IF_CLASSES}"
        )
    seen = Counter(name for below in inner.values() for name in below)
    alike = [
        classes[name]
        for name, below in inner.items()
        if sum(seen[child] > 1 for child in below) >= max(2, len(below) / 2)
        and holds_only_folders(classes[name])
    ]
    if len(alike) > 1:
        shared = some(sorted(name for name, count in seen.items() if count > 1), 5)
        raise DataError(
            f"{_paths(alike)} hold folders of the same names ({shared}), so they look like "
            f"versions or domains of one set. Point data.path at one, such as {alike[0]}, or set "
            "data.top_folders: domains to use all. If they are splits, rename them train, test "
            f"and val. {_IF_CLASSES}"
        )


def _paths(folders: Collection[Path]) -> str:
    return some(map(str, folders), 5)


# The images


def _read(
    found: dict[str, ClassFolders], classes: list[str], notes: list[str], *, all_classes: bool
) -> Source:
    found = {split: _spelt_as(classes, folders) for split, folders in found.items()}
    places = {split: next(iter(folders.values())).parent for split, folders in found.items()}
    for split, folders in found.items():
        if missing := some(name for name in classes if name not in folders):
            raise DataError(f"{places[split]} lacks the classes {missing}; add their folders.")
        if all_classes and (extra := sorted(set(folders) - set(classes))):
            raise DataError(
                f"{places['train']} lacks the classes {some(extra)}, which {places[split]} has; "
                "add them there or remove them here."
            )
    others: Counter[str] = Counter()
    read = {split: _images(folders, classes, others) for split, folders in found.items()}
    notes = notes + _ignored(others)
    return Source(classes, read["train"], read.get("test"), read.get("val"), notes)


def _spelt_as(classes: Collection[str], found: ClassFolders) -> ClassFolders:
    """Take `Cat` in one split for `cat` in another, unless a split has both."""
    spelling = {name.casefold(): name for name in classes}
    if len(spelling) < len(classes) or len({name.casefold() for name in found}) < len(found):
        return found
    return {spelling.get(name.casefold(), name): folder for name, folder in found.items()}


def _images(folders: ClassFolders, classes: list[str], others: Counter[str]) -> Split:
    paths = {name: list(image_files(folders[name], others)) for name in classes}
    if empty := [str(folders[name]) for name in classes if not paths[name]]:
        full = [folders[name] for name in classes if paths[name]]
        fix = f"point data.path at {full[0]}, or " if len(full) == 1 else ""
        raise DataError(f"no images in {some(empty)}; {fix}add some or remove the class.")
    labels = np.repeat(np.arange(len(classes)), [len(paths[name]) for name in classes])
    return Split([path for name in classes for path in paths[name]], labels)


def _ignored(others: Counter[str]) -> list[str]:
    kinds = some(
        f"{n} .{suffix}" if suffix else f"{n} without a suffix"
        for suffix, n in others.most_common()
    )
    return [f"Ignored files that are not images: {kinds}."] if others else []
