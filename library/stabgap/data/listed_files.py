"""Finding the files that a list names, often by less than their whole path."""

import os
from pathlib import Path

from stabgap import pulse
from stabgap.data.roles import role_in
from stabgap.data.tree import image_files, name_of
from stabgap.errors import DataError, some


def find_files(names: list[str], role: str, listing: Path) -> list[str]:
    """A path for each name. One that leads to no file is later reported as unreadable."""
    names = [name.replace("\\", "/") for name in names]
    for base in (listing.parent, listing.parent.parent):
        paths = [os.path.normpath(os.path.join(base, name)) for name in names]  # noqa: PTH118
        present = sum(map(_exists, paths))
        if 2 * present > len(paths):
            return paths if present == len(paths) else _searched(names, role, listing, paths)
    paths = _searched(names, role, listing, [f"{listing.parent}/{name}" for name in names])
    if not any(map(_exists, paths)):
        raise DataError(
            f"none of the files in {listing}, such as {names[0]}, is under {listing.parent}; "
            "put the list beside the images' folder, or give their paths from the list's folder."
        )
    return paths


def _searched(names: list[str], role: str, listing: Path, paths: list[str]) -> list[str]:
    """Look below the list's folder, whatever the letter case, and with or without a suffix."""
    keys = [_key(os.path.normpath(name)) for name in names]
    matches: dict[str, list[str]] = {key: [] for key in keys}
    depths = {key.count("/") + 1 for key in keys}
    start = len(str(listing.parent))
    for file in image_files(listing.parent):
        parts = _key(file[start:]).split("/")
        for tail in {"/".join(parts[-depth:]) for depth in depths}:
            for key in (tail, tail.rpartition(".")[0]):
                if key in matches:
                    matches[key].append(file)

    def in_own_split(file: str, key: str) -> bool:
        return role in map(role_in, file[start:].split("/")[: -1 - key.count("/")])

    # `train/7.png` and `test/7.png` are both `7.png`, so a list keeps to its own split's folder.
    own = {key: [f for f in files if in_own_split(f, key)] for key, files in matches.items()}
    matches = own if any(own.values()) else matches
    found = []
    for name, key, path in zip(names, keys, paths, strict=True):
        files = [path] if _exists(path) else matches[key]
        if len(files) > 1:
            raise DataError(
                f"{name} in {listing} could be {some(files, 3)}; give its path from the list's "
                "folder."
            )
        found.append(files[0] if files else path)
    return found


def _key(name: str) -> str:
    return name_of(name).casefold()


def _exists(path: str) -> bool:
    pulse.beat()
    return os.path.isfile(path)  # noqa: PTH113 (a Path for each of a million files is slow)
