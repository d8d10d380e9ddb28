"""What differs between machines: devices, precision, random state and torch's global settings."""

import ctypes
import os
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from stabgap import registry, resource_limits
from stabgap.errors import NoGpuError
from stabgap.gpu_faults import no_gpu_error
from stabgap.runs.events import Precision
from stabgap.spec.schema import RunSpec

_GPUS = ("cuda", "mps")
NO_FLOAT64 = {"mps"}
"""The types of device that have no float64, and so hand that work to the CPU."""
HALF_TYPES: dict[Precision, torch.dtype] = {"bf16": torch.bfloat16, "fp16": torch.float16}
"""The precisions in which a backbone runs under autocast."""
_FIRST_WITH_TENSOR_CORES = (7, 0)
_PRODUCTS = {
    *("convolution", "convolution_backward", "conv2d", "linear", "matmul"),
    *("mm", "addmm", "bmm", "baddbmm"),
}


# Choosing a device


def default_device() -> str:
    """Return the type of this machine's GPU, or "cpu" if torch sees none."""
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def require_gpu() -> str:
    """Return the type of the GPU that a run asked for or was granted, or raise torch's reason."""
    if (device := default_device()) == "cpu":
        raise no_gpu_error()
    return device


def local_device(gpus: float | str) -> str:
    """Return the device for a run in this process, given its `resources.gpus`.

    A GPU that the spec asks for, or that Slurm granted, is never replaced by the CPU.
    """
    granted = resource_limits.gpus()
    if gpus == 0 or (gpus == "auto" and granted == 0):
        return "cpu"
    if granted == 0:
        raise NoGpuError(
            f"resources.gpus is {gpus:g}, but Slurm granted this job no GPU. "
            "Ask Slurm for one, as with --gpus=1, or set resources.gpus: 0 to train on the CPU."
        )
    return default_device() if gpus == "auto" and granted is None else require_gpu()


def usable_devices() -> list[str]:
    """Return every name that a user may give as the device on this machine."""
    numbered = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    return list(dict.fromkeys(["cpu", default_device(), *numbered]))


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def default_threads(device: str, usual: int) -> int:
    """Resolve `resources.cpus: auto` here. `usual` is the most that the backbone can use."""
    usual = min(usual, cpus := resource_limits.cpus())
    if torch.device(device).type == "cpu":
        return usual
    return resource_limits.beside_a_gpu(usual, cpus / max(1, torch.cuda.device_count()))


def limit_memory(device: str, share: float) -> None:
    """Keep this process to its share of the GPU, so that it cannot starve those beside it."""
    if share < 1 and device == "cuda":
        torch.cuda.set_per_process_memory_fraction(float(share))
    elif share < 1 and device == "mps":
        torch.mps.set_per_process_memory_fraction(float(share))


def usable_memory(device: torch.device) -> float:
    """Return how many bytes of a GPU's memory this process may use. A CPU sets no limit."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    if device.type != "cuda":
        return np.inf
    whole: int = torch.cuda.get_device_properties(device).total_memory
    return whole * torch.cuda.get_per_process_memory_fraction(device.index)


# Precision


def precision_of(spec: RunSpec, device: torch.device, kept: Precision | None = None) -> Precision:
    """Resolve `training.precision` on a device, by a rule and never by a timing.

    Args:
        spec: The run's spec.
        device: Where it trains.
        kept: What an earlier attempt or another seed used. It takes the place of the spec's.
    """
    asked = kept or spec.training.precision
    if asked == "auto":
        backbone = registry.find("backbone", spec.model.backbone).component(spec.model)
        gains = device.type != "cpu" or backbone.gains_from_bf16
        return fastest_precision(device) if gains else "fp32"
    if asked == "tf32" and not (device.type == "cuda" and torch.cuda.is_tf32_supported()):
        return "fp32"
    return asked


def fastest_precision(device: torch.device) -> Precision:
    """Return the half precision that a device has instructions for, or else fp32."""
    if device.type == "cpu" and cpu_has_bf16():
        return "bf16"
    if device.type != "cuda":
        return "fp32"
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return "bf16"
    has_fp16 = torch.cuda.get_device_capability(device) >= _FIRST_WITH_TENSOR_CORES
    return "fp16" if has_fp16 else "fp32"


def cpu_has_bf16() -> bool:
    """Return whether the CPU has bf16 instructions, and `ONEDNN_MAX_CPU_ISA` allows them."""
    return torch.cpu._is_avx512_bf16_supported() and _cpu_has_kernels("bf16")


def half_math(device: torch.device, precision: str) -> AbstractContextManager[object]:
    """Keep a half precision usable on a CPU that torch has no fast kernels of it for.

    A retry or a seed can land on such a CPU, where torch's own loops take many times as long.
    """
    if device.type == "cpu" and precision in HALF_TYPES and not _cpu_has_kernels(precision):
        return _Float32Sums()  # type: ignore[no-untyped-call]
    return nullcontext()


@cache
def _cpu_has_kernels(half: str) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if half == "bf16":
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())


class _Float32Sums(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return with_float32_sums(func, args, kwargs or {})


def with_float32_sums(operation: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call one of torch's operations. A half-precision product is computed as hardware does it.

    That is with sums in float32, and one rounding of the result.
    """
    if operation.overloadpacket.__name__ not in _PRODUCTS or operation._schema.is_mutable:
        return operation(*args, **kwargs)
    if (half := args[0].dtype) not in HALF_TYPES.values():
        return operation(*args, **kwargs)
    widened = [given.float() if isinstance(given, Tensor) else given for given in args]
    result = operation(*widened, **kwargs)
    if isinstance(result, Tensor):
        return result.to(half)
    return tuple(None if gradient is None else gradient.to(half) for gradient in result)


# Moving tensors


def sent(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """Copy values to a device, without making the host wait for it."""
    if not isinstance(values, Tensor):
        values = torch.from_numpy(np.ascontiguousarray(values))
    if values.is_cpu and device.type == "cuda":
        values = values.pin_memory()
    # Apple's GPU would read the source after it has been freed: PyTorch issue 139550.
    return values.to(device, non_blocking=values.is_cpu and device.type != "mps")


def fetched(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Copy tensors to the host, which waits for a GPU only once for all of them."""
    copies, devices = [], set()
    for tensor in tensors:
        copies.append(tensor.detach().to("cpu", non_blocking=tensor.is_cuda))
        if tensor.is_cuda:
            devices.add(tensor.device)
    for device in devices:
        torch.cuda.synchronize(device)
    return copies


def all_equal(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    """Tell whether two lists hold equal tensors. The host waits for a GPU only once."""
    if [tensor.shape for tensor in first] != [tensor.shape for tensor in second]:
        return False
    if all(tensor.is_cpu for tensor in first):
        return all(map(torch.equal, first, second))
    return all(fetched((a == b).all() for a, b in zip(first, second, strict=True)))


def float64_device(device: torch.device) -> torch.device:
    """Return the device that does this one's work in float64."""
    return torch.device("cpu") if device.type in NO_FLOAT64 else device


def as_float64(tensor: Tensor) -> Tensor:
    """Convert a tensor as `tensor.double()` does, on the CPU if its device has no float64."""
    return tensor.to(float64_device(tensor.device)).double()


# Random state


def random_state(device: torch.device) -> dict[str, Tensor]:
    """Return torch's random state for the CPU and for this device, keyed by their types."""
    state = {"cpu": torch.get_rng_state()}
    if device.type in _GPUS:
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: Mapping[str, Tensor], device: torch.device) -> None:
    """Restore torch's random state, which may come from another type of device."""
    torch.set_rng_state(state["cpu"])
    if device.type in _GPUS and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch inside the block, and restore its random state after."""
    before = random_state(device)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
    try:
        yield
    finally:
        set_random_state(before, device)


@contextmanager
def separate_randomness(
    seed: int, device: torch.device, generators: Iterable[torch.Generator] = ()
) -> Iterator[None]:
    """Seed torch, NumPy and `random` inside the block, and restore them and `generators` after."""
    python, numpy = random.getstate(), np.random.get_state()
    states = [(generator, generator.get_state()) for generator in generators]
    with seeded(seed, device):
        try:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
            for generator, state in states:
                generator.set_state(state)


# Settings of the whole process


@contextmanager
def run_settings(threads: int | None, strict: bool, *, tf32: bool = False) -> Iterator[None]:
    """Apply a run's thread count, determinism and float32 precision, and restore them after."""
    cudnn, was_strict = torch.backends.cudnn, torch.are_deterministic_algorithms_enabled()
    before = torch.get_num_threads(), cudnn.benchmark, was_strict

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
    """Compute float32 in full precision, or let CUDA round it to TF32.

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
    """Make glibc keep freed memory for the rest of the process.

    It otherwise returns large blocks to the kernel at once, and every step faults them in again.
    """
    trim_threshold, top_pad, mmap_max = -1, -2, -4
    with suppress(OSError, AttributeError, TypeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_max, 0)
        # An actor trains in a thread, whose 64 MiB heaps are unmapped unless the pad spans one.
        mallopt(top_pad, 1 << 26)
