"""Python runs this as it starts. It makes the probe of a broken GPU meet that GPU's error."""

import os
import sys
from pathlib import Path


def is_broken():
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES")
    return Path(os.environ["SIMULATED_GPUS"], f"broken-{gpu}").exists()


def fail(*_):
    raise RuntimeError("CUDA error: uncorrectable ECC error encountered")


if "stabgap_workers.probe" in sys.orig_argv and is_broken():
    import torch

    torch.nn.functional.conv2d = fail
