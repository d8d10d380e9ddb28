"""The device that a run trains on, and the precision that it really has there."""

import os

import torch

from stabgap import grant
from stabgap.errors import NoGpuError
from stabgap.rows import Precision
from stabgap.training.threads import beside_a_gpu


def default_device() -> str:
    """The type of this machine's GPU, or else "cpu"."""
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def usable_devices() -> list[str]:
    numbered = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    return list(dict.fromkeys(["cpu", default_device(), *numbered]))


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def default_threads(device: str, usual: int) -> int:
    """`resources.cpus: auto` in this process. `usual` is the most that the backbone can use."""
    usual = min(usual, cpus := grant.cpus())
    if torch.device(device).type == "cpu":
        return usual
    return beside_a_gpu(usual, cpus / max(1, torch.cuda.device_count()))


def limit_memory(device: str, share: float) -> None:
    """Keep this process to its share of the GPU, so that it cannot starve those beside it."""
    if share < 1 and device == "cuda":
        torch.cuda.set_per_process_memory_fraction(float(share))
    elif share < 1 and device == "mps":
        torch.mps.set_per_process_memory_fraction(float(share))


def require_gpu(share: float) -> None:
    """For a run that was given `share` of a GPU, and must not fall back to the CPU unnoticed."""
    if default_device() != "cpu":
        return
    built = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    facts = f"torch {torch.__version__}, built with {built}, sees none"
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # only this says why
        facts += f" and reports: {str(error).rstrip('.')}"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        facts += f". CUDA_VISIBLE_DEVICES is {visible!r}"
    raise NoGpuError(
        f"resources.gpus={share:g} needs a GPU, but {facts}. "
        "Mend the driver or torch's build, or set resources.gpus: 0 to train on the CPU."
    )


def precision_on(device: torch.device, asked: str) -> Precision:
    """What `training.precision` comes to. TF32 exists only on GPUs, from Ampere on."""
    cuda = device.type == "cuda"
    if asked == "auto" and cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        return "bf16"
    if asked == "tf32" and cuda and torch.cuda.is_tf32_supported():
        return "tf32"
    return "bf16" if asked == "bf16" else "fp32"
