"""A streamed split's frames, kept once decoded, since evaluation returns to them every epoch."""

import math
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from stabgap import grant
from stabgap.data.source import Pixels

KEEP_BYTES = 16 << 30
"""The most that a split keeps."""


class KeptFrames:
    """In a temporary file without a name, which goes with its process however that ends.

    The system holds as much of it in memory as it can spare. When there is no more room, the frames
    that came first stay: to replace old ones would miss every time on a pass over more than fit.
    """

    def __init__(self, count: int, shape: tuple[int, ...]) -> None:
        self._shape, self._bytes = shape, math.prod(shape)
        self._offsets = np.full(count, -1)
        self._lock, self._end, self._room = threading.Lock(), 0, 0
        with suppress(OSError):
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (closed with `self`)
            weakref.finalize(self, self._file.close)
            self._left_free = _free_bytes() // 2
            # The temporary folder may itself be in memory.
            self._room = min(KEEP_BYTES, grant.memory() // 4)

    def get(self, index: int, decode: Callable[[int], Pixels]) -> Pixels:
        """Several threads may call this at once."""
        if (offset := self._offsets[index]) >= 0:
            stored = os.pread(self._file.fileno(), self._bytes, offset)
            return np.frombuffer(stored, np.uint8).reshape(self._shape)
        pixels = decode(index)
        with suppress(OSError):  # A full disk costs time, not the run.
            self._keep(index, pixels)
        return pixels

    def _keep(self, index: int, pixels: Pixels) -> None:
        with self._lock:
            offset = self._end
            # Other runs fill the same disk meanwhile.
            if offset + self._bytes > self._room or _free_bytes() < self._left_free:
                return
            self._end += self._bytes
        if os.pwrite(self._file.fileno(), pixels.tobytes(), offset) == self._bytes:
            self._offsets[index] = offset


def _free_bytes() -> int:
    return shutil.disk_usage(tempfile.gettempdir()).free
