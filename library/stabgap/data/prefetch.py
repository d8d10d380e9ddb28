"""Reading batches ahead in threads; Pillow and torch release the GIL while they work."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from stabgap.any_device import sent
from stabgap.data.augment import Pipeline
from stabgap.data.source import Indices, Pixels

Draws = np.ndarray | None
"""The uniform numbers that decide how images are augmented, a row for each; None if not."""
Request = tuple[Indices, Draws]

_AHEAD = 2
_CHUNK = 16
"""The most images that a thread takes at once."""


def prefetched(
    requests: Iterable[Request],
    read: Callable[[int, Draws], Pixels],
    shape: tuple[int, int],
    pipeline: Pipeline,
) -> Iterator[tuple[Tensor, Draws]]:
    """Each request's images on the device. The threads write straight into pinned memory."""
    device, threads = pipeline.device, torch.get_num_threads()
    ahead: deque[tuple[Tensor, Draws, list[Future[None]]]] = deque()

    def fill(batch: Pixels, indices: Indices, draws: Draws, rows: range) -> None:
        for row in rows:
            batch[row] = read(int(indices[row]), None if draws is None else draws[row])

    def collect() -> tuple[Tensor, Draws]:
        batch, draws, chunks = ahead.popleft()
        started = time.perf_counter()
        for chunk in chunks:
            chunk.result()
        pipeline.waited_seconds += time.perf_counter() - started
        return sent(batch, device), draws

    pool = ThreadPoolExecutor(threads)
    try:
        for indices, draws in requests:
            whole = (len(indices), *shape, pipeline.stored_channels)
            batch = torch.empty(whole, dtype=torch.uint8, pin_memory=device.type == "cuda")
            rows, step = range(len(indices)), min(_CHUNK, len(indices) // threads + 1)
            chunks = [
                pool.submit(fill, batch.numpy(), indices, draws, rows[first : first + step])
                for first in rows[::step]
            ]
            ahead.append((batch, draws, chunks))
            if len(ahead) > _AHEAD:
                yield collect()
        while ahead:
            yield collect()
    finally:
        pool.shutdown(cancel_futures=True)
