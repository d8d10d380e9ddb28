"""What several named sets share: finding or fetching their files, and photograph defaults."""

import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from stabgap.data.cache import one_at_a_time
from stabgap.errors import DataError

IMAGENET_STATISTICS = {"data.mean": [0.485, 0.456, 0.406], "data.std": [0.229, 0.224, 0.225]}


def side_of(stated: Mapping[str, Any], default: int) -> int:
    """The stated `data.size`, if it is usable; validation reports it otherwise."""
    size = stated.get("data.size")
    return size if isinstance(size, int) and 0 < size <= 4096 else default


def photograph_defaults(size: int, *, squash: bool = False) -> dict[str, Any]:
    """ImageNet's recipe at any size: 224 of 256 becomes the same share."""
    resize = min(round(size * 256 / 224), 4096)
    return IMAGENET_STATISTICS | {
        "data.size": size,
        "data.resize": [resize, resize] if squash else resize,
        "data.augment": "resized_crop",
    }


def holding(path: Path, marker: str, *subfolders: str) -> Path | None:
    """The path itself, or one of the folders an archive unpacks to, that has the marker file."""
    places = [path, *(path / name for name in subfolders)]
    return next((place for place in places if any(place.glob(marker))), None)


def obtain(
    path: Path, find: Callable[[], Path | None], download: Callable[[], object] | None, wanted: str
) -> Path:
    """Find a set's files, downloading them once however many actors ask together."""
    lock, failure = path / ".download.lock", ""
    # Where there is a lock, files that seem present may be another actor's half-done download.
    if not lock.exists() and (found := find()):
        return found
    try:
        if download is not None:
            with one_at_a_time(lock):
                if find() is None:
                    _patiently(download)
    except (OSError, RuntimeError) as error:
        failure = f" Downloading failed: {str(error).strip()[:200]}"
    if found := find():
        return found
    raise DataError(f"data.path: put {wanted} in {path}, or set data.path to where it is.{failure}")


def _patiently(download: Callable[[], object]) -> None:
    """torchvision sets no timeout, so a silent network would hang the run."""
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(60)
    try:
        download()
    finally:
        socket.setdefaulttimeout(before)


def table(file: Path, columns: int) -> list[list[str]]:
    """A text file of fields split by white space; the last may hold spaces itself."""
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise DataError(f"cannot read {file} ({error}); unpack the archive again.") from None
    rows = [line.strip().split(maxsplit=columns - 1) for line in lines if line.strip()]
    if any(len(row) != columns for row in rows):
        raise DataError(f"every line of {file} needs {columns} fields; unpack the archive again.")
    return rows
