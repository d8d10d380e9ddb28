"""Folders of class folders, as people have them."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from stabgap.data import layout
from stabgap.data.labels import Order, Record, source_of
from stabgap.data.layout import Classes, class_folders, split_folders, unwrapped
from stabgap.data.roles import ROLES, unlabelled, with_test
from stabgap.data.source import Source, Split
from stabgap.data.tree import holds_only_folders, image_files, subfolders
from stabgap.errors import DataError, some


def read_folders(root: Path, order: Order = sorted, *, as_named: bool = False) -> Source:
    """Read the splits under `root`, or its one set of classes.

    `as_named` takes every folder for a class unless it has a split's plain name.
    """
    notes: list[str] = []
    found = find_classes(root, notes, as_named=as_named)
    return _read(found, order(found["train"]), notes, all_classes=True)


def read_splits(train: Path, test: Path, only: Sequence[str] | None = None) -> Source:
    """Two folders of class folders. `only` picks and orders the classes."""
    found = {"train": class_folders(unwrapped(train)), "test": class_folders(unwrapped(test))}
    return _read(found, list(only or sorted(found["train"])), [], all_classes=not only)


def read_domains(root: Path, order: Order) -> Source:
    """`<domain>/<class>/`, with split folders above the domains, below them, or nowhere."""
    notes: list[str] = []
    others: Counter[str] = Counter()
    records: dict[str, list[Record]] = {}
    outer = _splits_in(root, notes)
    for outer_role, folder in outer.items():
        for domain, inside in class_folders(folder).items():
            splits = {outer_role: inside}
            if len(outer) == 1:
                splits = with_test(_splits_in(inside, notes))
            for role, own in splits.items():
                records.setdefault(role, []).extend(
                    Record(file, name, domain)
                    for name, place in class_folders(own).items()
                    for file in image_files(place, others)
                )
    return source_of(records, notes + _ignored(others), order)


def find_classes(root: Path, notes: list[str], *, as_named: bool = False) -> dict[str, Classes]:
    """The class folders of each split that has labels."""
    splits = _splits_in(root, notes, any_name=not as_named)
    classes = class_folders(splits.pop("train"))
    if not as_named:
        if not splits and (inner := layout.splits_in_classes(classes)):
            return with_test(inner)
        layout.refuse_other_levels(classes)
        if all(holds_only_folders(own) and len(subfolders(own)) > 1 for own in classes.values()):
            notes.append(
                f"The classes {some(classes, 3)} hold only folders, whose images are pooled. If "
                "those are the classes, put them side by side in one folder."
            )
        if odd := [name for name in classes if ROLES.get(name.lower(), "train") != "train"]:
            notes.append(f"The folder {classes[odd[0]]} is read as a class, and not as a split.")
    found = {"train": classes}
    for role, folder in splits.items():
        if layout.lacks_labels(folder, classes):
            notes.append(unlabelled(folder))
        else:
            found[role] = class_folders(folder)
    return with_test(found)


def _splits_in(root: Path, notes: list[str], *, any_name: bool = True) -> dict[str, Path]:
    if not root.is_dir():
        raise DataError(f"data.path: {root} is not a folder; point it at the folder of images.")
    root = unwrapped(root)
    if not (splits := split_folders(root, any_name=any_name)):
        return {"train": root}
    if beside := [folder.name for folder in subfolders(root) if folder not in splits.values()]:
        notes.append(f"Ignored folders that are not train, test or val: {some(beside)}.")
    return {role: unwrapped(folder) for role, folder in splits.items()}


def _read(
    found: dict[str, Classes], classes: list[str], notes: list[str], *, all_classes: bool
) -> Source:
    found = {role: _spelt_as(classes, own) for role, own in found.items()}
    places = {role: next(iter(own.values())).parent for role, own in found.items()}
    for role, own in found.items():
        if missing := [name for name in classes if name not in own]:
            raise DataError(f"{places[role]} lacks the classes {some(missing)}; add their folders.")
        if all_classes and (extra := sorted(set(own) - set(classes))):
            raise DataError(
                f"{places['train']} lacks the classes {some(extra)}, which {places[role]} has; "
                "add them there or remove them here."
            )
    others: Counter[str] = Counter()
    read = {role: _images(own, classes, others) for role, own in found.items()}
    return Source(
        classes, read["train"], read.get("test"), read.get("val"), notes + _ignored(others)
    )


def _spelt_as(classes: Collection[str], found: Classes) -> Classes:
    """`Cat` in one split is `cat` in another, unless a split has both."""
    spelling = {name.casefold(): name for name in classes}
    if len(spelling) < len(classes) or len({name.casefold() for name in found}) < len(found):
        return found
    return {spelling.get(name.casefold(), name): folder for name, folder in found.items()}


def _images(folders: Classes, classes: list[str], others: Counter[str]) -> Split:
    files = [list(image_files(folders[name], others)) for name in classes]
    if empty := [str(folders[name]) for name, own in zip(classes, files, strict=True) if not own]:
        full = [folders[name] for name, own in zip(classes, files, strict=True) if own]
        fix = f"point data.path at {full[0]}, or " if len(full) == 1 else ""
        raise DataError(f"no images in {some(empty)}; {fix}add some or remove the class.")
    labels = np.repeat(np.arange(len(classes)), [len(own) for own in files])
    return Split([path for own in files for path in own], labels)


def _ignored(others: Counter[str]) -> list[str]:
    kinds = some(
        f"{n} .{suffix}" if suffix else f"{n} without a suffix"
        for suffix, n in others.most_common()
    )
    return [f"Ignored files that are not images: {kinds}."] if others else []
