"""What is made once from a split's files and kept in the cache: their pixels, or small copies."""

import hashlib
import io
import json
import math
import os
import struct
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from stabgap import heartbeat
from stabgap.data import cache
from stabgap.data.images.decoding import (
    FrameSize,
    Framing,
    Pixels,
    array_levels,
    levels,
    shorter_side_to,
)
from stabgap.data.source import Split
from stabgap.errors import DataError

T = TypeVar("T")
_HASH_BYTES = 16
FACTS = np.dtype(
    [("digest", f"V{_HASH_BYTES}"), ("identity", f"V{_HASH_BYTES}"), ("levels", "<f4", 3)]
)
"""What is known of one image.

`digest` is a hash of its file's bytes and its box, which is the same on every machine. `identity`
is equal for two images that are copies of each other. `levels` is what `decoding.levels` returns.
"""
RAW_PIXELS = 2 << 30
"""A pre-scaled copy with more pixels than this is compressed, since it would not stay in memory."""
QUALITY = 90

_DECODED_FORMAT = 5  # Raise it when decoding changes, to leave old entries behind.
_PRESCALED_FORMAT = 1  # Its pixels are part of a run's results, so a change needs a new setting.
_CHUNK = 16
_RAW = struct.Struct("<3sII")
"""An uncompressed image in a pre-scaled copy starts with "raw", its height and its width."""


class Decoded(NamedTuple):
    """The result of reading a split once."""

    pixels: Pixels | None
    """Of the readable images, if they are to be held."""
    facts: np.ndarray
    """The `FACTS` of each readable image."""
    problems: dict[int, str]
    """Why each unreadable file, by its position, could not be read."""


def describe_arrays(pixels: Pixels) -> Decoded:
    """Return for a contiguous stack of images what `decode_files` returns for files."""
    hashes = b"".join(hashlib.sha256(image.data).digest()[:_HASH_BYTES] for image in pixels)
    facts = np.empty(len(pixels), FACTS)
    facts["digest"] = facts["identity"] = np.frombuffer(hashes, FACTS["digest"])
    facts["levels"] = array_levels(pixels)
    return Decoded(pixels, facts, {})


def decode_files(
    split: Split, framing: Framing | None, threads: int, *, by_pixels: bool = False
) -> Decoded:
    """Read every file of a split, or take the result from the cache if no file has changed.

    Args:
        split: The files.
        framing: Makes the pixels to return. Without it the files are only checked.
        threads: How many files are read at once.
        by_pixels: Whether files with the same pixels have one identity, whatever their formats and
            metadata. Otherwise their bytes must be the same, which spares decoding a JPEG in full.
    """
    key = (_DECODED_FORMAT, framing, split.reading, by_pixels, fingerprint(split))
    fresh: Decoded | None = None

    def make(folder: Path) -> None:
        nonlocal fresh
        fresh = _decode(split, framing, threads, by_pixels)
        np.save(folder / "facts.npy", fresh.facts)
        (folder / "problems.json").write_text(json.dumps(list(fresh.problems.items())))
        if fresh.pixels is not None:
            np.save(folder / "pixels.npy", fresh.pixels)

    with suppress(OSError):  # A read-only or full cache costs time, not the run.
        folder = cache.entry("decoded", key, make, user=make)
        if fresh is None:
            problems = dict(json.loads((folder / "problems.json").read_text()))
            # A failure may have been the disk's or the network's, and not the file's.
            if not any(_is_readable(split, index) for index in problems):
                pixels = np.load(folder / "pixels.npy", mmap_mode="c") if framing else None
                return Decoded(pixels, np.load(folder / "facts.npy"), problems)
            cache.discard(folder)
            cache.entry("decoded", key, make, user=make)
    return fresh or _decode(split, framing, threads, by_pixels)


def content_of_files(split: Split, threads: int) -> bytes:
    """Return a hash of the files' bytes. They are read again only if one has changed."""

    def digest_of(index: int) -> bytes:
        with suppress(DataError):
            return _digest(split.images[index], split.box(index))
        return b""

    def compute() -> bytes:
        split.verify()
        return hashlib.sha256(b"".join(_in_threads(digest_of, len(split.labels), threads))).digest()

    def make(folder: Path) -> None:
        (folder / "hash").write_bytes(compute())

    with suppress(OSError):
        folder = cache.entry("decoded", ("content", fingerprint(split)), make, user=make)
        return (folder / "hash").read_bytes()
    return compute()


def fingerprint(split: Split) -> str:
    """Return a hash of which files these are, and of their sizes and times."""
    digest = hashlib.sha256(b"" if split.boxes is None else split.boxes.tobytes())
    for file in split.images:
        digest.update(os.fsencode(file) + b"\0")
        with suppress(OSError):
            stat = os.stat(file)  # noqa: PTH116 (a Path for each of a million files is slow)
            digest.update(b"%d %d %d\0" % (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        heartbeat.beat()
    return digest.hexdigest()


def _is_readable(split: Split, index: int) -> bool:
    try:
        split.open(index, least=1)
    except DataError:
        return False
    return True


def _digest(file: str, box: list[int] | None) -> bytes:
    """Hash the bytes, since another machine's decoder may round a JPEG's pixels differently."""
    digest = hashlib.sha256()
    try:
        for block in cache.blocks_of(file):
            digest.update(block)
    except OSError as error:
        raise DataError(f"{file}: {error.strerror}") from None
    digest.update(np.array(box or [], "<i8").tobytes())
    return digest.digest()[:_HASH_BYTES]


def _hash_of_pixels(image: Image.Image) -> bytes:
    digest = hashlib.sha256(repr(image.size).encode())
    digest.update(image.tobytes())
    return digest.digest()[:_HASH_BYTES]


def _decode(split: Split, framing: Framing | None, threads: int, by_pixels: bool) -> Decoded:
    split.verify()
    count = len(split.labels)
    pixels = None if framing is None else np.empty((count, *framing.shape, 3), np.uint8)
    facts = np.zeros(count, FACTS)

    def read(i: int) -> str | None:
        try:
            image = split.open(i, least=None if framing or by_pixels else 1)
            digest = _digest(split.images[i], split.box(i))
        except DataError as error:
            return str(error)
        facts[i] = digest, _hash_of_pixels(image) if by_pixels else digest, levels(image)
        if pixels is not None and framing is not None:
            pixels[i] = framing(image)
        return None

    problems = {i: why for i, why in enumerate(_in_threads(read, count, threads)) if why}
    if pixels is not None and problems:
        pixels = np.delete(pixels, list(problems), axis=0)
    return Decoded(pixels, np.delete(facts, list(problems)), problems)


def _in_threads(work: Callable[[int], T], count: int, threads: int) -> Iterator[T]:
    """Yield the result for each index in order. Only a few chunks are in memory at a time."""

    def chunk(start: int) -> list[T]:
        return [work(index) for index in range(start, min(start + _CHUNK, count))]

    starts = iter(range(0, count, _CHUNK))
    with ThreadPoolExecutor(threads) as pool:
        while window := list(islice(starts, 8 * threads)):
            for results in pool.map(chunk, window):
                heartbeat.beat()
                yield from results


class Prescaled:
    """A split's images, scaled down, in one file in the cache: `data.loading: prescaled`.

    Args:
        split: The files, which are all readable.
        content: Their hash, by which the copy is found wherever they lie.
        frame: What they are scaled to.
        threads: How many are scaled at once, if there is no copy yet.
    """

    def __init__(self, split: Split, content: str, frame: FrameSize, threads: int) -> None:
        key = (_PRESCALED_FORMAT, content, frame, split.reading)
        make = partial(_write_copy, split, frame, threads)
        try:
            self._folder = cache.entry("prescaled", key, make, user=self)
            self._offsets = np.load(self._folder / "offsets.npy")
            self._file = os.open(self._folder / "images", os.O_RDONLY)
        except OSError as error:
            # To read the originals instead would give other results.
            raise DataError(
                f"data.loading: the pre-scaled copy cannot be written to {cache.cache_folder()} "
                f"({error.strerror or error}); set STABGAP_CACHE to a folder with room, or use "
                "auto."
            ) from None
        weakref.finalize(self, os.close, self._file)

    def open(self, index: int) -> Image.Image | Pixels:
        start, stop = self._offsets[index : index + 2]
        try:
            stored = os.pread(self._file, stop - start, start)
            mark, *shape = _RAW.unpack_from(stored)
            if mark == b"raw":
                return np.frombuffer(stored, np.uint8, offset=_RAW.size).reshape(*shape, 3)
            image = Image.open(io.BytesIO(stored), formats=["JPEG"])
            image.load()
        except (OSError, ValueError, struct.error) as error:
            raise DataError(
                f"the pre-scaled copy in {self._folder} was damaged during this run ({error}); "
                "retry the run, which makes the copy again."
            ) from None
        return image


def _write_copy(split: Split, frame: FrameSize, threads: int, folder: Path) -> None:
    split.verify()
    count, offsets = len(split.labels), [0]
    raw = count * math.prod(Framing(frame).shape) <= RAW_PIXELS
    with (folder / "images").open("wb") as file:
        for image in _in_threads(partial(_scaled_down, split, frame, raw), count, threads):
            offsets.append(offsets[-1] + file.write(image))
    np.save(folder / "offsets.npy", np.array(offsets, np.int64))


def _scaled_down(split: Split, frame: FrameSize, raw: bool, index: int) -> bytes:
    image = split.open(index, least=2 * int(np.max(frame)))
    if isinstance(frame, tuple):
        size = frame[::-1]
    else:
        size = shorter_side_to(min(frame, *image.size), image.size)
    small = image.resize(size, Image.Resampling.BICUBIC)
    if raw:
        return _RAW.pack(b"raw", small.height, small.width) + small.tobytes()
    small.info.clear()  # or else its comment is copied, which may be long
    small.save(jpeg := io.BytesIO(), "JPEG", quality=QUALITY)
    return jpeg.getvalue()
