"""Files are checked, and small sets decoded, once; actors share the result on disk."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from stabgap import pulse
from stabgap.data.decode import fit, open_image
from stabgap.data.source import Pixels, Split
from stabgap.errors import DataError

Frame = int | tuple[int, int]
Problems = dict[int, str]
"""Why each unreadable file, by position, could not be read."""


class Decoded(NamedTuple):
    pixels: Pixels | None
    """Of the readable files, if they are to be held."""
    problems: Problems
    digests: np.ndarray
    """A hash of each readable file's bytes and box. Names and dates play no part."""

    @property
    def content(self) -> str:
        return hashlib.sha256(self.digests.tobytes()).hexdigest()


CACHE_BYTES = 20 << 30
"""Beyond this, the entries that were used longest ago are deleted."""

_FORMAT = 3  # Raise when decoding or the report changes, to leave old entries behind.
_CHUNK = 128
_DIGEST_BYTES = 16
_ENTRY = "[0-9a-f]{20}-[0-9a-f]{20}"


def cache_folder() -> Path:
    if stated := os.environ.get("STABGAP_CACHE"):
        return Path(stated).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stabgap"


@contextmanager
def one_at_a_time(lock: Path) -> Iterator[None]:
    """Let one process do shared work while the others wait without seeming stuck."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    held = FileLock(lock)
    while not held.is_locked:
        with suppress(Timeout):
            held.acquire(timeout=1)
        pulse.beat()
    try:
        yield
    finally:
        held.release()


def decode_files(split: Split, frame: Frame | None, threads: int) -> Decoded:
    """Read every file. With a `frame`, also return the readable ones' pixels."""
    name, state = fingerprint(split, frame)
    folder = cache_folder()
    report, pixels = folder / f"{name}-{state}.json", folder / f"{name}-{state}.npy"
    decoded = None
    try:
        with one_at_a_time(folder / f"{name}.lock"):
            with suppress(OSError, ValueError, EOFError):
                listed, hashes = json.loads(report.read_text())
                digests = np.frombuffer(bytes.fromhex(hashes), f"V{_DIGEST_BYTES}")
                problems = {int(i): why for i, why in listed.items()}
                # A failure may have been the disk's or the network's, and not the file's.
                if all(_problem(split, i) for i in problems):
                    report.touch()
                    held = np.load(pixels, mmap_mode="c") if frame else None
                    return Decoded(held, problems, digests)
            decoded = _decode(split, frame, threads)
            for stale in folder.glob(f"{name}-*"):
                stale.unlink()
            if decoded.pixels is not None:
                np.save(pixels, decoded.pixels)
            # Last, since it marks the entry as whole.
            report.write_text(json.dumps([decoded.problems, decoded.digests.tobytes().hex()]))
            _trim(folder)
    except OSError:  # A read-only or full cache costs time, not the run.
        pass
    return decoded or _decode(split, frame, threads)


def fingerprint(split: Split, frame: Frame | None) -> tuple[str, str]:
    """Which selection of files this is, and the state that they are in."""
    files = split.images
    name = hashlib.sha256(ascii((_FORMAT, frame)).encode())
    name.update(b"" if split.boxes is None else split.boxes.tobytes())
    state = hashlib.sha256()
    for file in files:
        name.update(os.fsencode(file) + b"\0")
        with suppress(OSError):
            stat = os.stat(file)  # noqa: PTH116 (a Path for each of a million files is slow)
            state.update(b"%d %d %d," % (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        pulse.beat()
    return name.hexdigest()[:20], state.hexdigest()[:20]


def _trim(folder: Path) -> None:
    total = 0
    reports = sorted(folder.glob("*-*.json"), key=lambda file: -file.stat().st_mtime_ns)
    # Only our own names: the folder is the user's choice and may hold other things.
    for n, report in enumerate(r for r in reports if re.fullmatch(_ENTRY, r.stem)):
        pixels = report.with_suffix(".npy")
        total += pixels.stat().st_size if pixels.exists() else 0
        if n and total > CACHE_BYTES and pixels.exists():
            report.unlink(missing_ok=True)
            pixels.unlink(missing_ok=True)


def _problem(split: Split, index: int) -> str | None:
    try:
        open_image(split.images[index], split.box(index), rough=True)
    except DataError as error:
        return str(error)
    return None


def _digest(file: str, box: list[int] | None) -> bytes:
    """Of the bytes, since another machine's decoder may round a JPEG's pixels differently."""
    try:
        with open(file, "rb") as opened:  # noqa: PTH123 (a Path for each file is slow)
            digest = hashlib.file_digest(opened, "sha256")
    except OSError as error:
        raise DataError(f"{file}: {error.strerror}") from None
    digest.update(np.array(box or [], "<i8").tobytes())
    return digest.digest()[:_DIGEST_BYTES]


def _decode(split: Split, frame: Frame | None, threads: int) -> Decoded:
    count = len(split.labels)
    shape = (frame, frame) if isinstance(frame, int) else frame
    pixels = None if shape is None else np.empty((count, *shape, 3), np.uint8)
    digests = np.zeros(count, f"V{_DIGEST_BYTES}")
    problems: Problems = {}

    def read(start: int) -> None:
        for i in range(start, min(start + _CHUNK, count)):
            try:
                image = open_image(split.images[i], split.box(i), rough=frame is None)
                digests[i] = _digest(split.images[i], split.box(i))
            except DataError as error:
                problems[i] = str(error)
                continue
            if pixels is not None and frame is not None:
                pixels[i] = fit(image, frame)
            pulse.beat()

    starts = iter(range(0, count, _CHUNK))
    with ThreadPoolExecutor(threads) as pool:
        while window := list(islice(starts, 8 * threads)):
            list(pool.map(read, window))
    if pixels is not None and problems:
        pixels = np.delete(pixels, list(problems), axis=0)
    return Decoded(pixels, dict(sorted(problems.items())), np.delete(digests, list(problems)))
