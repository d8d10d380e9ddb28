"""Which folders are splits, which are classes, and which are neither."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path

from stabgap.data.roles import ROLES, beside_role, by_role, role_in
from stabgap.data.tree import (
    holds_only_folders,
    image_files,
    is_folder,
    is_image,
    name_of,
    subfolders,
    visible,
)
from stabgap.errors import DataError, some

Classes = dict[str, Path]
"""The folder of each class, by its name."""

_CONTAINERS = {"images", "imgs", "jpegimages"}
_IF_CLASSES = "If they are classes after all, set data.top_folders: classes."


def split_folders(root: Path, *, any_name: bool = True) -> dict[str, Path]:
    """The folder of each split; none unless there is one to train on."""
    folders = subfolders(root) if root.is_dir() else []
    splits = _by_role([folder for folder in folders if folder.name.lower() in ROLES], root)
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
    """Unpacking often leaves a level too many, as in `train/train/` or `val/images/`."""
    while len(inner := subfolders(folder)) == 1 and holds_only_folders(folder):
        name = inner[0].name.lower()
        wraps = name == folder.name.lower() or name in _CONTAINERS or role_in(name)
        if not wraps or inner[0].is_symlink() or not subfolders(inner[0]):
            break
        folder = inner[0]
    return folder


def class_folders(folder: Path) -> Classes:
    found: Classes = {}
    loose = []
    for entry in visible(folder):
        name = name_of(entry.name)
        if is_folder(entry):
            if name in found:
                raise DataError(f"two folders in {folder} are named {name!r}; merge them.")
            found[name] = Path(entry.path)
        elif entry.is_symlink() and not Path(entry.path).exists():
            raise DataError(f"{entry.path} is a broken link; mend or remove it.")
        elif is_image(name):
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


def lacks_labels(folder: Path, classes: Collection[str]) -> bool:
    """Its images lie in it, or in one folder that is no class, such as `test/unknown/`."""
    inner = [name_of(own.name).casefold() for own in subfolders(folder)]
    if len(inner) > 1 or any(name.casefold() in inner for name in classes):
        return False
    return any(image_files(folder))


def splits_in_classes(classes: Classes) -> dict[str, Classes]:
    """Each split's class folders where the layout is `<class>/train/`, and otherwise none."""
    found: dict[str, Classes] = {}
    for name, folder in classes.items():
        inner = subfolders(folder)
        splits = _by_role([own for own in inner if own.name.lower() in ROLES], folder)
        if "train" not in splits or len(splits) < len(inner) or not holds_only_folders(folder):
            return {}
        if holds_only_folders(splits["train"]):
            return {}
        for role, own in splits.items():
            found.setdefault(role, {})[name] = own
    return found


def refuse_other_levels(classes: Classes) -> None:
    """Folders above the classes would otherwise be trained on as if they were the classes."""
    inner = {name: {name_of(own.name) for own in subfolders(f)} for name, f in classes.items()}
    for name, own in inner.items():
        if len(again := own & classes.keys() - {name}) > 1 and 2 * len(again) >= len(classes) - 1:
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
    seen = Counter(name for own in inner.values() for name in own)
    alike = [
        classes[name]
        for name, own in inner.items()
        if sum(seen[below] > 1 for below in own) >= max(2, len(own) / 2)
        and holds_only_folders(classes[name])
    ]
    if len(splits := [folder for folder in alike if role_in(folder.name)]) > 1:
        raise DataError(
            f"{_paths(splits)} look like splits and not classes; rename them train, test and val."
        )
    if len(alike) > 1:
        shared = some(sorted(name for name, count in seen.items() if count > 1), 5)
        raise DataError(
            f"{_paths(alike)} hold folders of the same names ({shared}), so they look like "
            f"versions or domains of one set. Point data.path at one, such as {alike[0]}, or set "
            f"data.top_folders: domains to use all. {_IF_CLASSES}"
        )


def _otherwise_named(folders: list[Path], root: Path) -> dict[str, Path]:
    """Such as `seg_train` with `seg_test`."""
    families: dict[tuple[str, ...], list[Path]] = {}
    for folder in folders:
        if role_in(folder.name):
            families.setdefault(beside_role(folder.name), []).append(folder)
    roles = ((own, {role_in(folder.name) for folder in own}) for own in families.values())
    whole = [own for own, found in roles if "train" in found and len(found) > 1]
    if len(whole) > 1:
        raise DataError(
            f"{_paths([folder for own in whole for folder in own])} look like splits and not "
            f"classes; arrange the images as train/<class>/ and test/<class>/. {_IF_CLASSES}"
        )
    return _by_role(whole[0], root) if whole else {}


def _by_role(folders: list[Path], root: Path) -> dict[str, Path]:
    return {role: root / name for role, name in by_role((f.name for f in folders), root).items()}


def _paths(folders: Collection[Path]) -> str:
    return some(map(str, folders), 5)
