"""What a folder holds, without hidden and system files."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from stabgap import heartbeat
from stabgap.errors import DataError

IMAGE_SUFFIXES = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "bmp", "gif", "tif", "tiff", "webp", "avif"}
    | {"ppm", "pgm", "pbm", "pnm", "jp2"}
    # Pillow cannot read these, but they are photographs, so they are reported and not passed over.
    | {"heic", "heif"}
)
_SYSTEM = {"__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "system volume information"}
_SYSTEM |= {"@eadir", "lost+found", "__pycache__"}


def visible(folder: str | Path) -> list[os.DirEntry[str]]:
    return sorted(_entries(folder), key=lambda entry: entry.name)


def _entries(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as listing:
            yield from (e for e in listing if e.name[0] != "." and e.name.lower() not in _SYSTEM)
    except OSError as error:
        raise DataError(f"cannot list {folder}: {error.strerror}.") from None


def subfolders(folder: str | Path) -> list[Path]:
    return [Path(entry.path) for entry in visible(folder) if is_folder(entry)]


def files_in(folder: Path, *suffixes: str) -> list[Path]:
    found = (e for e in visible(folder) if suffix_of(e.name) in suffixes and not is_folder(e))
    return [Path(entry.path) for entry in found]


def image_files(
    folder: str | Path, others: Counter[str] | None = None, above: tuple[str, ...] = ()
) -> Iterator[str]:
    """Yield every image under a folder, in name order. `others` counts the rest by suffix."""
    real = os.path.realpath(folder)
    if any(Path(outer).is_relative_to(real) for outer in above):  # a link back up the tree
        return
    heartbeat.beat()
    for entry in visible(folder):
        if is_folder(entry):
            yield from image_files(entry.path, others, (*above, real))
        elif is_image(entry.name):
            yield entry.path
        elif others is not None:
            others[suffix_of(entry.name)] += 1


def holds_only_folders(folder: str | Path) -> bool:
    """Tell whether no image lies directly in a folder."""
    return not any(is_image(entry.name) and not is_folder(entry) for entry in _entries(folder))


def name_of(file_name: str) -> str:
    """Compose a name's accents. macOS stores them apart, so equal names can differ in bytes."""
    return unicodedata.normalize("NFC", os.fsencode(file_name).decode(errors="replace"))


def suffix_of(name: str) -> str:
    _, dot, suffix = name.rpartition(".")
    return suffix.lower() if dot else ""


def is_image(name: str) -> bool:
    return suffix_of(name) in IMAGE_SUFFIXES


def is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False
