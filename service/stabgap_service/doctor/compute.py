"""Checks of the CPUs, the memory and the GPUs."""

import os
import shutil
import subprocess
from collections.abc import Iterator

from stabgap import grant
from stabgap_service.doctor.findings import Finding, gigabytes
from stabgap_service.settings import Settings

_LEAST_MEMORY = 3 << 30
"""For the service, Ray and one small run."""


def cpus(settings: Settings) -> Iterator[Finding]:
    granted, cores = grant.cpus(), os.cpu_count() or 1
    said = f"{granted} of the machine's {cores} may be used"
    if settings.cpus and settings.cpus > granted:
        fix = "so runs would slow each other; lower it, or unset it."
        yield Finding("warning", f"{said}, but STABGAP_CPUS is {settings.cpus}, {fix}")
    elif granted == 1 < cores:
        fix = "ask for more, as with Slurm's --cpus-per-task or Docker's --cpus."
        yield Finding("warning", f"{said}, too few to decode images while training; {fix}")
    else:
        yield Finding("ok", f"{said}.")
    if (load := os.getloadavg()[0]) > 1.5 * cores:
        yield Finding("warning", f"the load is {load:.0f}; wait, or use an idler machine.")


def memory(_: Settings) -> Iterator[Finding]:
    said = f"{gigabytes(grant.memory())} may be used"
    if grant.memory() < _LEAST_MEMORY:
        fix = f"ask for {gigabytes(_LEAST_MEMORY)} or more, as with Slurm's --mem."
        yield Finding("warning", f"{said}, and a run may be killed for want of more; {fix}")
    else:
        yield Finding("ok", f"{said}.")


def gpus(settings: Settings) -> Iterator[Finding]:
    import torch

    from stabgap.training.devices import default_device, device_name

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if grant.gpus() == 0:
        yield Finding("ok", "this Slurm job was granted none; --gpus=1 asks for one.")
    elif count:
        yield from map(_gpu, range(count))
    elif driver := _driver():
        built = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
        fix = "install a torch that is built for this driver, or update the driver"
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            fix = f"check CUDA_VISIBLE_DEVICES, which is {visible!r}; or {fix}"
        text = f"torch, built with {built}, sees none, so runs would train on the CPU"
        yield Finding("warning", f"nvidia-smi reports {driver}, but {text}; {fix}.")
    else:
        device = device_name(torch.device(default_device()))
        yield Finding("ok", f"there is no NVIDIA GPU; runs train on: {device}.")
    count = count or int(default_device() == "mps")
    if (settings.gpus or 0) > count and not settings.fake_gpus:
        text = f"STABGAP_GPUS is {settings.gpus}, but torch sees {count}"
        yield Finding("warning", f"{text}, so runs would be given one that is not there; lower it.")


def _gpu(number: int) -> Finding:
    import torch

    name = f"cuda:{number}, {torch.cuda.get_device_name(number)}"
    try:
        torch.ones(1, device=f"cuda:{number}").add(1).item()
        free, total = torch.cuda.mem_get_info(number)
    except RuntimeError as error:
        fix = "free it, install a torch that is built for it, or hide it by CUDA_VISIBLE_DEVICES."
        return Finding("stop", f"{name}, cannot compute ({str(error).splitlines()[0]}); {fix}")
    said = f"{name}, has {gigabytes(free)} of {gigabytes(total)} free"
    if free < total / 2:
        return Finding("warning", f"{said}; end what holds it, or hide it by CUDA_VISIBLE_DEVICES.")
    return Finding("ok", f"{said}.")


def _driver() -> str | None:
    """What NVIDIA's own tool says of the first GPU, or of why it has none."""
    if not (program := shutil.which("nvidia-smi")):
        return None
    command = [program, "--query-gpu=name,driver_version", "--format=csv,noheader"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    return repr((done.stdout + done.stderr).strip().partition("\n")[0])
