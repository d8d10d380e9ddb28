"""Trying a slot's GPU before any run is given to it, and marking a run that the GPU failed.

The trial is this module, run as a process of its own. So a card that hangs cannot hang the slot,
and the slot keeps no CUDA context on a card that another program, or its own command, needs.
"""

import json
import subprocess
import sys
from typing import NamedTuple

from stabgap.errors import GpuAssertionError, GpuFaultError, StabgapError, UnsupportedGpuError
from stabgap.runs.events import FailedData
from stabgap_workers.node import START_SECONDS
from stabgap_workers.text import storable

GPU_FAULT = "gpu_fault"
"""The `code` of a `failed` event that another GPU might not have led to."""
_LEAST_FREE = 0.5
"""A card counts as occupied unless this part of the slot's share of its memory is free."""


class GpuProblem(NamedTuple):
    reason: str
    lasting: bool = False
    """Whether only another driver or another build of torch would mend it."""


def gpu_failure(fault: GpuFaultError) -> FailedData:
    """Describe a job's end by a GPU's error, marked for the dispatcher if the GPU may be bad."""
    if isinstance(fault, GpuAssertionError):
        return FailedData(reason=str(fault), traceback="", retry=False)
    return FailedData(reason=str(fault), traceback="", retry=True, code=GPU_FAULT)


def probe(share: float, *, fake: bool) -> GpuProblem | None:
    """Say what is wrong with the GPU that this process sees, or return None if it is fit for use.

    Args:
        share: How much of the GPU was granted.
        fake: Whether the CPU stands in for it.
    """
    command = [sys.executable, "-P", "-m", __name__, str(0 if fake else share)]
    trial = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, errors="replace"
    )
    try:
        printed, errors = trial.communicate(timeout=START_SECONDS)
    except subprocess.TimeoutExpired:
        trial.kill()  # with no wait, since a process that is stuck in the driver may never end
        return GpuProblem(f"the GPU did not finish a small computation in {START_SECONDS} s")
    try:
        verdict = json.loads(printed.splitlines()[-1])
    except (IndexError, ValueError):
        last_words = errors.strip().rpartition("\n")[2] or f"status {trial.returncode}"
        return GpuProblem(storable(f"a small computation on the GPU crashed ({last_words})"))
    return GpuProblem(*verdict) if verdict else None


def examine(share: float) -> GpuProblem | None:
    """Do the trial in this process. With a `share` of 0, it computes on the CPU."""
    import torch

    from stabgap.gpu_faults import naming_gpu_errors, try_computing
    from stabgap.runtime import require_gpu

    try:
        with naming_gpu_errors():
            device = require_gpu() if share else "cpu"
            # Before computing, which on a full card would fail with a less telling message.
            if device == "cuda" and (problem := _occupied(share, *torch.cuda.mem_get_info())):
                return problem
            try_computing(torch.device(device))
    except StabgapError as error:
        return GpuProblem(storable(str(error)), isinstance(error, UnsupportedGpuError))
    return None


def _occupied(share: float, free: int, total: int) -> GpuProblem | None:
    if free >= _LEAST_FREE * share * total:
        return None
    return GpuProblem(
        f"other programs leave {free / 2**30:.1f} of the GPU's {total / 2**30:.1f} GiB free, too "
        f"little for resources.gpus={share:g}; end them, or ask for a smaller share"
    )


if __name__ == "__main__":
    print(json.dumps(examine(float(sys.argv[1]))))
