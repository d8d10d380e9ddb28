"""Hashes of all that an extractor's numbers depend on, apart from its input."""

import hashlib
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from stabgap import __version__
from stabgap.nets.extractors import Extractor
from stabgap.nets.net import Net

_known: WeakKeyDictionary[Extractor, tuple[list[Any], bytes]] = WeakKeyDictionary()


def identity(net: Net) -> bytes:
    """Of the extractor's weights, of the arithmetic, and of what it makes of one fixed image.

    That image stands for the code: an option or an edit can change features, and no weight.
    """
    extractor, rounding = net.extractor, numerics(net)
    tensors = [*extractor.parameters(), *extractor.buffers()]
    # Hashing takes long, so it is done again only when these cheap signs change.
    sums = torch.stack([torch.zeros((), device=net.device), *(t.sum().float() for t in tensors)])
    signs = [rounding, sums.tolist(), [(t.data_ptr(), t._version) for t in tensors]]
    if extractor not in _known or _known[extractor][0] != signs:
        noise = torch.randn(1, net.channels, *net.size, generator=torch.Generator().manual_seed(0))
        final, maps = net.embed(noise.to(net.device))
        parts = [rounding, *map(digest, [*tensors, final, *maps])]
        _known[extractor] = signs, hashlib.sha256(repr(parts).encode()).digest()
    return _known[extractor][1]


def digest(tensor: Tensor) -> str:
    """Of its type, shape and values."""
    found = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    # `contiguous` would leave an empty tensor's stride of 0, which has no view as bytes.
    flat = tensor.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    found.update(flat.view(torch.uint8).numpy().data)
    return found.hexdigest()[:32]


@contextmanager
def same_kernels() -> Iterator[None]:
    """cuDNN otherwise chooses kernels by timing them, so two processes could round differently."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


@cache
def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line for line in lines if line.startswith("model name")), platform.processor())
    return f"{name} {torch.backends.cpu.get_cpu_capability()}"


def numerics(net: Net) -> list[Any]:
    """All that decides how its arithmetic rounds."""
    if net.device.type == "cuda":
        backends: Any = torch.backends
        hardware = [torch.cuda.get_device_name(net.device), backends.cuda.matmul.fp32_precision]
    else:
        hardware = [net.device.type, processor(), torch.get_num_threads()]
    modes = [net.bf16, net.speedups, torch.are_deterministic_algorithms_enabled()]
    return [*hardware, *modes, __version__, str(torch.__version__)]
