"""Pieces of frozen features on disk, which every process of a machine shares.

The cache only saves time: when its disk fails, a piece is computed again.
"""

import logging
import os
import time
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from stabgap import pulse
from stabgap.data.cache import cache_folder
from stabgap.errors import StabgapError

Arrays = dict[str, np.ndarray]
SETTING = "STABGAP_FEATURE_CACHE_GB"
_DEFAULT_GB = "10"
_PATIENCE_SECONDS = 300
"""For a process that holds a piece but has been suspended."""
_SLACK = 0.05
"""The share of the limit that a trim frees, and that a process writes before it trims again."""

_untrimmed: Counter[Path] = Counter()


class FeatureCache:
    """A piece is named by a hexadecimal key."""

    def __init__(self) -> None:
        self._folder, self._limit = cache_folder() / "features", _limit()

    def read(self, key: str, names: Sequence[str]) -> Arrays | None:
        if not self._limit:
            return None
        try:
            # A zip file checks each member's CRC, so damage is a miss.
            with self._file(key).open("rb") as file, np.load(file) as stored:
                arrays = {name: stored[name] for name in names}
        except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
            return None
        with suppress(OSError):
            os.utime(self._file(key))
        return arrays

    @contextmanager
    def claim(self, key: str, *, wait: bool) -> Iterator[bool]:
        """Whether to compute this piece now. A killed process's claim ends with it."""
        lock = FileLock(self._file(key).with_name("lock"))
        busy, deadline = False, time.monotonic() + _PATIENCE_SECONDS
        with suppress(OSError, NotImplementedError):  # the latter where a disk has no locks
            while self._limit and not lock.is_locked and not busy and time.monotonic() < deadline:
                try:
                    lock.acquire(timeout=1 if wait else 0)
                except Timeout:
                    busy = not wait
                    pulse.beat()
        try:
            yield not busy
        finally:
            lock.release()

    def write(self, key: str, arrays: Arrays) -> None:
        if not self._limit:
            return
        file = self._file(key)
        partial = file.with_suffix(f".{os.getpid()}.partial")
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as opened:
                np.savez(opened, allow_pickle=False, **arrays)
                size = opened.tell()
            partial.replace(file)
            self._count(size)
        except OSError as error:
            _warn_once(self._folder, error.strerror)
            with suppress(OSError):
                partial.unlink()

    def _file(self, key: str) -> Path:
        """The pieces of one folder share a lock, so that locks do not pile up."""
        return self._folder / key[:2] / f"{key}.npz"

    def _count(self, size: int) -> None:
        first = self._folder not in _untrimmed
        _untrimmed[self._folder] += size
        if first or _untrimmed[self._folder] > _SLACK * self._limit:
            _untrimmed[self._folder] = 0
            self._trim()

    def _trim(self) -> None:
        """Delete what was used longest ago, and with it what killed processes left."""
        found = []
        for file in self._folder.glob(f"??/{'[0-9a-f]' * 8}*.*"):
            with suppress(FileNotFoundError):
                found.append((file.stat(), file))
        room = (1 - _SLACK) * self._limit
        for stat, file in sorted(found, key=lambda pair: -pair[0].st_mtime_ns):
            if (room := room - stat.st_size) < 0:
                file.unlink(missing_ok=True)


def _limit() -> float:
    stated = os.environ.get(SETTING) or _DEFAULT_GB
    with suppress(ValueError):
        if float(stated) >= 0:
            return float(stated) * 1e9
    raise StabgapError(f"{SETTING}={stated} is not a size; give gigabytes, such as 10, or 0.")


@cache
def _warn_once(folder: Path, cause: str | None) -> None:
    logging.getLogger(__name__).warning(
        "Frozen features cannot be kept in %s (%s), so they will be computed again; "
        "set STABGAP_CACHE to another folder.",
        folder,
        cause,
    )
