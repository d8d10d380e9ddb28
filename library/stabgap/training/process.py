"""The process-wide settings that a run needs. All but the allocator's are given back."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch


@contextmanager
def run_settings(threads: int | None, strict: bool, *, tf32: bool = False) -> Iterator[None]:
    cudnn = torch.backends.cudnn
    before = (
        torch.get_num_threads(),
        cudnn.benchmark,
        torch.are_deterministic_algorithms_enabled(),
    )

    def apply(count: int, benchmark: bool, deterministic: bool) -> None:
        if count != torch.get_num_threads():
            torch.set_num_threads(count)
        if deterministic != torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(deterministic)
        cudnn.benchmark = benchmark

    if strict:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    apply(threads or before[0], not strict, strict)
    try:
        with torch.enable_grad(), float32_math(tf32=tf32):
            yield
    finally:
        apply(*before)


@contextmanager
def float32_math(*, tf32: bool) -> Iterator[None]:
    """Keep float32 whole in every kernel, or else let CUDA's round it to TF32.

    torch has a setting for each operation and two older flags, and raises on reading an older one
    that disagrees with the newer. `torch.compile` reads both kinds, so both are set. As with
    torch's own `cudnn.flags`, cuDNN's initial TF32 comes back as if the caller had chosen it.
    """
    backends: Any = torch.backends
    cuda = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    cpu = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    before = [operation.fp32_precision for operation in cuda + cpu]
    _set_each(cuda + cpu, "ieee")
    matmul = torch.get_float32_matmul_precision()
    try:
        convolution = backends.cudnn.allow_tf32
    except RuntimeError:  # it disagrees with "ieee"
        convolution = True
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    backends.cudnn.allow_tf32 = tf32
    _set_each(cuda, "tf32" if tf32 else "ieee")
    _set_each(cpu, "ieee")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul)
        backends.cudnn.allow_tf32 = convolution
        # "none" inherits the backend's setting; only what differed from that is pinned again.
        _set_each(cuda + cpu, "none")
        for operation, precision in zip(cuda + cpu, before, strict=True):
            if operation.fp32_precision != precision:
                operation.fp32_precision = precision


def _set_each(operations: list[Any], precision: str) -> None:
    for operation in operations:
        operation.fp32_precision = precision


@cache
def keep_freed_memory() -> None:
    """glibc returns large blocks to the kernel at once, so every step would fault them in anew."""
    trim_threshold, top_pad, mmap_max = -1, -2, -4
    with suppress(OSError, AttributeError, TypeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_max, 0)
        # An actor trains in a thread, whose 64 MiB heaps are unmapped unless the pad spans one.
        mallopt(top_pad, 1 << 26)
