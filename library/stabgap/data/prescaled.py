"""`data.loading: prescaled`: a split's images, scaled down, in one file in the cache."""

import hashlib
import io
import math
import os
import struct
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from stabgap import pulse
from stabgap.data.cache import cache_folder, one_at_a_time, unused
from stabgap.data.framing import Frame, Framing, shorter_side_to
from stabgap.data.source import Pixels, Split
from stabgap.errors import DataError

RAW_PIXELS = 2 << 30
"""A copy whose frames have more than this is compressed, since it would not stay in memory."""
QUALITY = 90

_FORMAT = 1  # The pixels are part of a run's results: a change needs a new value of the setting.
_OFFSET, _RAW = np.dtype("<i8"), struct.Struct("<3sII")
"""A raw image starts with that word, its height and its width."""


class Prescaled:
    """The file holds the images, then the offset at which each begins, and the last one's end."""

    def __init__(self, file: Path, count: int) -> None:
        """Raises ValueError if the file is not whole."""
        self._file, self._descriptor = file, os.open(file, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        table = _OFFSET.itemsize * (count + 1)
        end = os.fstat(self._descriptor).st_size - table
        self._offsets = np.frombuffer(os.pread(self._descriptor, table, end), _OFFSET)
        if (self._offsets[0], self._offsets[-1]) != (0, end):
            raise ValueError(f"{file} is cut short")
        with suppress(OSError):  # The cache may be another user's.
            os.utime(file)

    def open(self, index: int) -> Image.Image | Pixels:
        start, stop = self._offsets[index : index + 2]
        try:
            stored = os.pread(self._descriptor, stop - start, start)
            mark, *shape = _RAW.unpack_from(stored)
            if mark == b"raw":
                return np.frombuffer(stored, np.uint8, offset=_RAW.size).reshape(*shape, 3)
            image = Image.open(io.BytesIO(stored), formats=["JPEG"])
            image.load()
        except (OSError, ValueError, struct.error) as error:
            raise DataError(f"{self._file} is damaged ({error}); delete it and retry.") from None
        return image


def prescaled(split: Split, content: str, frame: Frame, threads: int) -> Prescaled:
    """The copy of these readable files, whose hash is `content`; made now if there is none."""
    name = hashlib.sha256(repr((_FORMAT, content, frame, split.reading)).encode()).hexdigest()[:32]
    file, count = cache_folder() / "prescaled" / f"{name}.images", len(split.labels)
    with suppress(OSError, ValueError):
        return Prescaled(file, count)
    try:
        with one_at_a_time(file.with_suffix(".lock")):
            with suppress(OSError, ValueError):
                return Prescaled(file, count)
            _drop_unused(file.parent)
            _write(file, split, frame, threads)
            return Prescaled(file, count)
    except OSError as error:
        # To read the originals instead would give other results.
        raise DataError(
            f"data.loading: the pre-scaled copy cannot be written to {file.parent} "
            f"({error.strerror or error}); set STABGAP_CACHE to a folder with room, or use auto."
        ) from None


def _write(file: Path, split: Split, frame: Frame, threads: int) -> None:
    part, positions, offsets = file.with_suffix(".part"), range(len(split.labels)), [0]
    window = 64 * threads
    raw = len(positions) * math.prod(Framing(frame).shape) <= RAW_PIXELS
    try:
        with part.open("wb") as written, ThreadPoolExecutor(threads) as pool:
            for first in positions[::window]:
                own = positions[first : first + window]
                for image in pool.map(partial(_scaled_down, split, frame, raw), own):
                    offsets.append(offsets[-1] + written.write(image))
                    pulse.beat()
            written.write(np.array(offsets, _OFFSET).tobytes())
            written.flush()
            os.fsync(written.fileno())
        part.replace(file)
    finally:
        part.unlink(missing_ok=True)


def _scaled_down(split: Split, frame: Frame, raw: bool, index: int) -> bytes:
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


def _drop_unused(folder: Path) -> None:
    for file in unused([*folder.glob("*.images"), *folder.glob("*.part")]):
        file.unlink(missing_ok=True)
