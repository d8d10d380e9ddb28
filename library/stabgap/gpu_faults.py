"""Telling a GPU's faults from a run's, and saying what would mend them."""

import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

import torch

from stabgap.errors import (
    GpuAssertionError,
    GpuFaultError,
    NoGpuError,
    StabgapError,
    UnsupportedGpuError,
    causes,
)

# Only the CUDA runtime's errors have a class. Its libraries raise a plain RuntimeError.
_GPU_REPORT = re.compile(
    r"(?:(?:CUDA|CUDA driver|HIP|cuDNN|cuDNN Frontend|cuFFT|cusolver) error|Triton Error \[CUDA\]):"
)
_CALLERS_MISTAKE = re.compile("contains NaN|captur")
"""A solver that is given NaN, and an operation that no CUDA graph can capture, harm no GPU."""
_OLD_CUDA, _NEW_CUDA = "12.6", "13.0"
_FIRST_FOR_NEW_CUDA = (7, 5)
"""The compute capability of Turing cards, such as the T4."""
_ON_THE_CPU = "`resources.gpus: 0` trains on the CPU."


# A GPU's errors


def try_computing(device: torch.device) -> None:
    """Compute a little with torch's own kernels, cuBLAS and cuDNN, and check the answers."""
    side = 64
    with naming_gpu_errors(device):
        ones = torch.ones(side, side, device=device)
        image = ones[None, None]
        sums = [(ones @ ones).sum(), torch.nn.functional.conv2d(image, image).sum()]
        if [total.item() for total in sums] != [side**3, side**2]:
            raise GpuFaultError("the GPU gave a wrong answer to a small computation")


def gpu_error(error: BaseException, device: torch.device | None = None) -> StabgapError | None:
    """Return the error to show if a GPU raised this one, or one that led to it; otherwise None.

    A GPU reports a fault at some later call, so the code that caught it may not be its cause.
    `device` is the GPU in use, by default torch's current one.
    """
    for cause in reversed(causes(error)):
        if isinstance(cause, RuntimeError) and (report := _gpu_report(str(cause))):
            return _no_kernel(device) if "no kernel image" in report else _fault(report)
    return None


def printed_gpu_fault(output: str) -> GpuFaultError | None:
    """Return the GPU's fault that another program's last lines tell of, if they do."""
    report = _gpu_report(output)
    return _fault(report) if report and "no kernel image" not in report else None


def _gpu_report(text: str) -> str | None:
    """Return the first line of an error from CUDA or one of its libraries, if the text has one."""
    found = _GPU_REPORT.search(text)
    if found is None:
        return None
    line = text[found.start() :].splitlines()[0].rstrip(". ")
    return None if _CALLERS_MISTAKE.search(line) else line


@contextmanager
def naming_gpu_errors(device: torch.device | None = None) -> Iterator[None]:
    """Raise what `gpu_error` returns in place of a GPU's own error."""
    try:
        yield
    except Exception as error:
        if named := gpu_error(error, device):
            raise named from error
        raise


def _fault(report: str) -> GpuFaultError:
    if "device-side assert" in report:
        return GpuAssertionError(
            "an assertion failed on the GPU, as it does when an index or a label is out of range. "
            "With `resources.gpus: 0`, the traceback shows where."
        )
    return GpuFaultError(f"the GPU failed ({report})")


def _no_kernel(device: torch.device | None) -> UnsupportedGpuError:
    major, minor = capability = torch.cuda.get_device_capability(device)
    card = f"{torch.cuda.get_device_name(device)}, of compute capability {major}.{minor}"
    suited = _OLD_CUDA if capability < _FIRST_FOR_NEW_CUDA else _NEW_CUDA
    if suited == torch.version.cuda:
        fix = "Use another GPU, or build for this one any CUDA extension that a plug-in loads."
    else:
        fix = f"Install its build for CUDA {suited}, with `{how_to_install_torch(suited)}`."
    return UnsupportedGpuError(f"{_this_torch()} has no kernel for the {card}. {fix} {_ON_THE_CPU}")


# A GPU that torch does not see


def no_gpu_error() -> NoGpuError:
    """Say why torch sees no GPU, to a run that is meant to train on one."""
    if problem := old_driver():
        return UnsupportedGpuError(f"{problem} {_ON_THE_CPU}")
    refusal, facts = _cuda_refusal(), f"{_this_torch()} sees none"
    if refusal:
        facts += f" and reports: {refusal.rstrip('.')}"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        facts += f". CUDA_VISIBLE_DEVICES is {visible!r}"
    # Any other refusal may be one card's, as when it has fallen off the bus.
    lasting = torch.version.cuda is None or "no NVIDIA driver" in refusal
    return (UnsupportedGpuError if lasting else NoGpuError)(
        f"this run is meant to train on a GPU, but {facts}. "
        "Mend the driver or torch's build, or set resources.gpus: 0 to train on the CPU."
    )


def old_driver() -> str | None:
    """Say what to install if NVIDIA's driver is too old for this torch; otherwise return None."""
    if torch.cuda.is_available():
        return None
    found = re.search(r"too old \(found version (\d+)\)", _cuda_refusal())
    if found is None:
        return None
    major, minor = divmod(int(found[1]) // 10, 100)  # CUDA 12.2 is written 12020
    problem = f"NVIDIA's driver supports CUDA {major}.{minor}, too old for {_this_torch()}"
    fix = f"install torch's build for CUDA {_OLD_CUDA}, with `{how_to_install_torch(_OLD_CUDA)}`"
    if major < 12:
        fix = f"update it to 525 or newer and {fix}"
    return f"{problem}. Update the driver to 580 or newer, or {fix}."


def how_to_install_torch(cuda: str) -> str:
    """Return the command that replaces this torch with its build for another version of CUDA.

    pip would need the address of that build's index, which the installer uv knows.
    """
    python, build = shlex.quote(sys.executable), f"cu{cuda.replace('.', '')}"
    releases = {name: version(name).partition("+")[0] for name in ("torch", "torchvision")}
    wheels = " ".join(f"{name}=={release}+{build}" for name, release in releases.items())
    return (
        f"{python} -m pip install uv && {python} -m uv pip install --torch-backend={build} {wheels}"
    )


def _cuda_refusal() -> str:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # only this call says why
        return str(error)
    return ""


def _this_torch() -> str:
    built = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    return f"torch {torch.__version__} (built with {built})"
