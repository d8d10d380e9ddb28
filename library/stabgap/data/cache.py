"""The one disk cache, in which a machine's runs share what they have made of their data.

Everything in it is an entry, `<kind>/<two digits>/<hash of its key>`, which is a file or a folder.
Three rules hold for all kinds. An entry is checked against its checksum before a run uses it, and
is made again if it is damaged. All entries share one budget. Past that budget, those that were used
longest ago are deleted, except for the ones that a process is using.
"""

import fcntl
import functools
import hashlib
import logging
import math
import os
import secrets
import shutil
import threading
import time
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar, get_args

import numpy as np
import safetensors.numpy
from filelock import FileLock, Timeout

from stabgap import heartbeat
from stabgap.atomic import replacing
from stabgap.errors import StabgapError

T = TypeVar("T")
Arrays = dict[str, np.ndarray]
CacheKind = Literal["decoded", "frames", "prescaled", "parquet", "features", "code"]

BUDGET_SETTING = "STABGAP_CACHE_GB"
DEFAULT_GB = 50
_SLACK = 0.05
"""The share of the budget that a trim frees, and that a process writes before it trims again."""
_PATIENCE_SECONDS = 300
"""How long to wait for features that another process has claimed, since it may be suspended."""
_MANIFEST = ".manifest"
"""Marks a folder as whole. It holds the size, the checksum and the files' names, parted by NUL."""

_guard = threading.RLock()
_users: Counter[Path] = Counter()
"""How many objects in this process use each folder."""
_written_since_trim: dict[Path, int] = {}
_in_use_files: dict[Path, int] = {}


def cache_folder() -> Path:
    if stated := os.environ.get("STABGAP_CACHE"):
        return Path(stated).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stabgap"


def budget() -> int:
    """Return how many bytes the cache may take."""
    stated = os.environ.get(BUDGET_SETTING) or DEFAULT_GB
    with suppress(ValueError):
        if 0 <= float(stated) < math.inf:
            return round(float(stated) * 1e9)
    raise StabgapError(f"{BUDGET_SETTING}={stated} is not a size; give gigabytes, such as 50.")


def usage() -> dict[str, int]:
    """Return how many bytes each kind of entry takes."""
    return {kind: sum(found.size for found in _stored(kind)) for kind in get_args(CacheKind)}


@contextmanager
def one_at_a_time(lock: Path) -> Iterator[None]:
    """Let one process do shared work while the others wait without seeming stuck."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    held = FileLock(lock)
    while not held.is_locked:
        with suppress(Timeout):
            held.acquire(timeout=1)
        heartbeat.beat()
    try:
        yield
    finally:
        held.release()


def entry(
    kind: CacheKind,
    key: object,
    make: Callable[[Path], object],
    *,
    user: object = None,
    check: bool = True,
) -> Path:
    """Return a folder of files, which is made only if the cache has no sound copy of it.

    Args:
        kind: What the folder holds.
        key: All that its content depends on. The key's `repr` names the folder.
        make: Fills the empty folder that it is given. One process does so while the others wait.
        user: The folder is kept while this object lives, or by default until the process ends.
        check: False spares reading the files. The caller must then ask again before it reads any.

    Raises:
        OSError: If the folder is needed and cannot be written.
    """
    folder = _path(kind, key)
    _mark_in_use(folder, user)
    usable = _is_sound(folder) if check else (folder / _MANIFEST).is_file()
    if not usable:
        with one_at_a_time(_lock_of(folder)):
            if not _is_sound(folder):
                _note_written(_make(folder, make))
    _touch(folder)
    return folder


def discard(folder: Path) -> None:
    """Have an entry made again the next time that it is asked for."""
    (folder / _MANIFEST).unlink(missing_ok=True)


class FeatureCache:
    """Pieces of frozen features, a file for each. When the disk fails, a piece is a miss."""

    def __init__(self) -> None:
        self._enabled = budget() > 0

    def read(self, key: str, names: Sequence[str]) -> Arrays | None:
        """Return the named arrays of a piece, or None if it is missing or damaged."""
        file = _path("features", key)
        try:
            stored = file.read_bytes() if self._enabled else b""
        except OSError:
            return None
        checksum, content = stored[:4], stored[4:]
        if not content or checksum != zlib.crc32(content).to_bytes(4):
            return None
        _touch(file)
        arrays = safetensors.numpy.load(content)
        return {name: arrays[name] for name in names} if set(names) <= set(arrays) else None

    @contextmanager
    def claim(self, key: str, *, wait: bool) -> Iterator[bool]:
        """Yield whether to compute this piece now. A killed process's claim ends with it."""
        lock = FileLock(_lock_of(_path("features", key)))
        busy, deadline = False, time.monotonic() + _PATIENCE_SECONDS
        with suppress(OSError, NotImplementedError):  # the latter where a disk has no locks
            while self._enabled and not (lock.is_locked or busy) and time.monotonic() < deadline:
                try:
                    lock.acquire(timeout=1 if wait else 0)
                except Timeout:
                    busy = not wait
                    heartbeat.beat()
        try:
            yield not busy
        finally:
            lock.release()

    def write(self, key: str, arrays: Arrays) -> None:
        if not self._enabled:
            return
        file = _path("features", key)
        content = safetensors.numpy.save({n: np.ascontiguousarray(a) for n, a in arrays.items()})
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with replacing(file, sync=False) as draft:
                draft.write_bytes(zlib.crc32(content).to_bytes(4) + content)
            _note_written(len(content))
        except OSError as error:
            _warn_once(cache_folder(), error.strerror)


class KeptFrames:
    """The frames that a streamed split has decoded, since evaluation returns to them every epoch.

    They lie in one file, which is deleted with this object. When its room is used up, the frames
    that came first stay: to replace old ones would miss every time on a pass over more than fit.
    """

    def __init__(self, count: int, shape: tuple[int, ...]) -> None:
        self._shape, self._bytes = shape, math.prod(shape)
        self._offsets = np.full(count, -1)
        self._lock, self._end, self._room = threading.Lock(), 0, 0
        self._folder = _path("frames", secrets.token_hex(16))
        _mark_in_use(self._folder, self)
        with suppress(OSError):
            self._folder.mkdir(parents=True)
            weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
            self._file = os.open(self._folder / "frames", os.O_RDWR | os.O_CREAT, 0o600)
            weakref.finalize(self, os.close, self._file)
            self._leave_free = shutil.disk_usage(self._folder).free // 2
            self._room = budget() // 4

    def get(self, index: int, decode: Callable[[int], np.ndarray]) -> np.ndarray:
        """Return a frame, decoding it if it is not kept. Several threads may call this at once."""
        if (offset := self._offsets[index]) >= 0:
            stored = os.pread(self._file, self._bytes, offset)
            return np.frombuffer(stored, np.uint8).reshape(self._shape)
        frame = decode(index)
        with suppress(OSError):  # A full disk costs time, not the run.
            self._keep(index, frame)
        return frame

    def _keep(self, index: int, frame: np.ndarray) -> None:
        with self._lock:
            offset = self._end
            if offset + self._bytes > self._room:
                return
            if shutil.disk_usage(self._folder).free < self._leave_free:  # others fill it too
                return
            self._end += self._bytes
        if os.pwrite(self._file, frame.tobytes(), offset) == self._bytes:
            self._offsets[index] = offset
            _note_written(self._bytes)


def blocks_of(file: str) -> Iterator[bytes]:
    """Yield a file's bytes. A `Path` and a file object cost several times a small file's read."""
    descriptor = os.open(file, os.O_RDONLY)
    try:
        while block := os.read(descriptor, 1 << 16):
            heartbeat.beat()
            yield block
    finally:
        os.close(descriptor)


def kept_warm(read: Callable[[Path], T]) -> Callable[[Path], T]:
    """Keep what a file was read as in memory until it changes, so that the next run starts fast."""

    @functools.lru_cache(maxsize=8)
    def remembered(path: Path, *_: int) -> T:
        return read(path)

    @functools.wraps(read)
    def checked(path: Path) -> T:
        stat = path.stat()
        return remembered(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    return checked


# Making and checking entries.


def _path(kind: CacheKind, key: object) -> Path:
    name = hashlib.sha256(ascii(key).encode()).hexdigest()[:32]
    return cache_folder().absolute() / kind / name[:2] / name


def _lock_of(path: Path) -> Path:
    """The entries of one folder share a lock, so that lock files do not pile up."""
    return path.with_name("lock")


def _touch(path: Path) -> None:
    with suppress(OSError):  # The cache may be another user's.
        os.utime(path)


def _make(folder: Path, make: Callable[[Path], object]) -> int:
    """Fill the folder and return its size. The manifest comes last, so a part never counts."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        make(folder)
        names = _files_in(folder)
        size, checksum = _measure(folder, names)
        manifest = "\0".join([str(size), str(checksum), *names])
        (folder / _MANIFEST).write_bytes(os.fsencode(manifest))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return size


def _is_sound(folder: Path) -> bool:
    try:
        size, checksum, *names = os.fsdecode((folder / _MANIFEST).read_bytes()).split("\0")
        return _measure(folder, names) == (int(size), int(checksum))
    except (OSError, ValueError):
        return False


def _files_in(folder: Path) -> list[str]:
    """A link is left out, since what it leads to is not the cache's."""
    paths = (f"{place}/{name}" for place, _, names in os.walk(folder) for name in names)
    start = len(f"{folder}/")
    return sorted(path[start:] for path in paths if not os.path.islink(path))  # noqa: PTH114


def _measure(folder: Path, names: Iterable[str]) -> tuple[int, int]:
    """Read these files, and return their total size and their checksum."""
    size = checksum = 0
    for name in names:
        for block in blocks_of(f"{folder}/{name}"):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return size, checksum


@functools.cache
def _warn_once(folder: Path, cause: str | None) -> None:
    logging.getLogger(__name__).warning(
        "Frozen features cannot be kept in %s (%s), so they will be computed again; "
        "set STABGAP_CACHE to another folder.",
        folder,
        cause,
    )


# Keeping to the budget.


class _Stored(NamedTuple):
    used_at: float
    size: int
    path: Path
    whole: bool
    """False for a folder without a manifest, which is of no use once its process has ended."""


def _stored(kind: CacheKind) -> Iterator[_Stored]:
    """Yield only names of our own making: the user chose the folder, and may keep more there."""
    digit, parent = "[0-9a-f]", cache_folder().absolute() / kind
    for name in (digit * 32, f".{digit * 16}.partial"):
        for path in parent.glob(f"{digit * 2}/{name}"):
            with suppress(OSError):  # Another process may be deleting it.
                yield _stat(path)


def _stat(path: Path) -> _Stored:
    stat = path.stat()
    if not path.is_dir():
        return _Stored(stat.st_mtime, stat.st_size, path, whole=True)
    with suppress(OSError, ValueError), (path / _MANIFEST).open("rb") as manifest:
        return _Stored(stat.st_mtime, int(manifest.read(32).split(b"\0")[0]), path, whole=True)
    size = sum((path / name).stat().st_size for name in _files_in(path))
    return _Stored(stat.st_mtime, size, path, whole=False)


def _note_written(size: int) -> None:
    """Trim at a process's first write, and then whenever it has written enough to matter."""
    root = cache_folder()
    with _guard:
        written = _written_since_trim.get(root)
        if written is not None and written + size <= _SLACK * budget():
            _written_since_trim[root] = written + size
            return
        _written_since_trim[root] = 0
        _trim()


def _trim() -> None:
    """Delete what killed processes left, and what was used longest ago until the rest fits."""
    entries = [found for kind in get_args(CacheKind) for found in _stored(kind)]
    excess = sum(found.size for found in entries) - (1 - _SLACK) * budget()
    for found in sorted(entries, key=lambda found: (found.whole, found.used_at)):
        if found.whole and excess <= 0:
            break
        if _delete_unless_in_use(found.path):
            excess -= found.size
        heartbeat.beat()


def _mark_in_use(folder: Path, user: object) -> None:
    with _guard:
        _users[folder] += 1
        with suppress(OSError):
            _lock_byte(folder, fcntl.LOCK_SH)
    if user is not None:
        weakref.finalize(user, _unmark, folder)


def _unmark(folder: Path) -> None:
    with _guard, suppress(OSError):
        _users[folder] -= 1
        if not _users[folder]:
            del _users[folder]
            _lock_byte(folder, fcntl.LOCK_UN)


def _delete_unless_in_use(path: Path) -> bool:
    if path in _users:
        return False
    try:
        if path.is_dir():
            _lock_byte(path, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path, ignore_errors=True)
            _lock_byte(path, fcntl.LOCK_UN)
        else:
            path.unlink()
    except OSError:
        return False
    return True


def _lock_byte(folder: Path, mode: int) -> None:
    """Lock or unlock the byte of the file `in-use` that stands for this entry.

    The system drops such locks when their process ends, however it ends, and any number of them
    take one open file.
    """
    root = folder.parents[2]
    # The file stays open, since closing it drops all of the locks. Once the user has deleted the
    # cache, other processes lock a new file, and would not see locks on the old one.
    if root not in _in_use_files or not os.fstat(_in_use_files[root]).st_nlink:
        root.mkdir(parents=True, exist_ok=True)
        _in_use_files[root] = os.open(root / "in-use", os.O_RDWR | os.O_CREAT, 0o666)
    fcntl.lockf(_in_use_files[root], mode, 1, int(folder.name[:12], 16))
