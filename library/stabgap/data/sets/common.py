"""What several named sets share: finding or fetching their files, and photograph defaults."""

import shutil
import socket
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from torchvision.datasets.utils import extract_archive

from stabgap import pulse
from stabgap.data.cache import one_at_a_time
from stabgap.errors import DataError
from stabgap.spec.sections import IMAGENET_STATISTICS, Side

_SIDE: TypeAdapter[int] = TypeAdapter(Side)


def side_of(stated: Mapping[str, Any], default: int) -> int:
    """The stated `data.size`, if it is usable; validation reports it otherwise."""
    try:
        return _SIDE.validate_python(stated.get("data.size"))
    except ValidationError:
        return default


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
    path: Path,
    find: Callable[[], Path | None],
    wanted: str,
    *,
    archive: str | None = None,
    download: Callable[[Path], object] | None = None,
) -> Path:
    """Find a set's files, or else unpack or download them, once however many actors ask."""
    if found := find():
        return found
    fetch, verb, failure = download, "Downloading", ""
    if archive and (packed := path / archive).is_file():
        fetch, verb = (lambda folder: extract_archive(packed, folder)), "Unpacking"
    if fetch:
        try:
            with one_at_a_time(path / ".download.lock"):
                if find() is None:
                    _fetch_whole(fetch, path)
        except Exception as error:  # the network, the disk, or any archive format's own
            failure = f" {verb} failed: {' '.join(str(error).split())[:200]}"
    if found := find():
        return found
    raise DataError(
        f"data.path: put {wanted} in {path}, or set data.path to the folder that has it.{failure}"
    )


def _fetch_whole(fetch: Callable[[Path], object], path: Path) -> None:
    """Fetch beside the target and rename, so that nobody ever finds half a data set."""
    partial = path / ".partial"
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(60)  # torchvision sets none, so a silent network would hang the run
    try:
        with ThreadPoolExecutor(1) as pool:
            work = pool.submit(fetch, partial)
            while wait([work], timeout=1).not_done:
                pulse.beat()
            work.result()
        for made in list(partial.iterdir()):
            if (target := path / made.name).is_dir():
                shutil.copytree(made, target, dirs_exist_ok=True)
            else:
                made.replace(target)
    finally:
        socket.setdefaulttimeout(before)
        shutil.rmtree(partial, ignore_errors=True)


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
