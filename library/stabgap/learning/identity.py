"""Hashes of all that an extractor's numbers depend on, apart from its input."""

import hashlib
import inspect
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from stabgap import __version__
from stabgap.nets.extractors import Extractor
from stabgap.nets.net import Net
from stabgap.registry import file_digest

_known: WeakKeyDictionary[Extractor, tuple[list[Any], bytes]] = WeakKeyDictionary()


def identity(net: Net) -> bytes:
    """Of the extractor's weights, of the arithmetic, and of what it makes of one fixed image.

    An option or an edit can change features and no weight, so the layers' code is hashed too.
    """
    extractor, rounding = net.extractor, numerics(net)
    tensors = [*extractor.parameters(), *extractor.buffers()]
    # Hashing takes long, so it is done again only when these cheap signs change.
    sums = torch.stack([torch.zeros((), device=net.device), *(t.sum().float() for t in tensors)])
    signs = [rounding, sums.tolist(), [(t.data_ptr(), t._version) for t in tensors]]
    if extractor not in _known or _known[extractor][0] != signs:
        noise = torch.randn(1, net.channels, *net.size, generator=torch.Generator().manual_seed(0))
        final, maps = net.embed(noise.to(net.device))
        parts = [rounding, _code_of(extractor), *map(digest, [*tensors, final, *maps])]
        _known[extractor] = signs, hashlib.sha256(repr(parts).encode()).digest()
    return _known[extractor][1]


def _code_of(network: nn.Module) -> list[str]:
    """Describe a network's layers, and hash the files that define them, however they were loaded.

    A file's path is included: stored code lies in a folder named by the hash of all its files.
    """
    forwards = {inspect.unwrap(type(layer).forward) for layer in network.modules()}
    files = {Path(inspect.getfile(f)) for f in forwards if inspect.isfunction(f)}
    layers = [f"{type(layer).__name__}({layer.extra_repr()})" for layer in network.modules()]
    return [*layers, *(f"{file} {file_digest(file)}" for file in sorted(files))]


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
