"""The tests that need a GPU. benchmarks/gpu_check.py runs each file here as a row of its table.

It runs them where only the library's dependencies and pytest are installed, so nothing here may
use tests/conftest.py. A file's first line is its row's name. The slow tests run them on
tests/support/pretend_cuda.py, which is no GPU.
"""

import os
from contextlib import nullcontext

import pytest
import torch

from support.pretend_cuda import has_shim, pretend_cuda
from support.registry import own_registry  # noqa: F401
from support.threads import one_thread  # noqa: F401


@pytest.fixture
def device():
    """A device that gpu_check.py names is never skipped."""
    named = os.environ.get("GPU_CHECK_DEVICE")
    if not (named or has_shim() or torch.cuda.is_available()):
        pytest.skip("there is no GPU")
    with pretend_cuda() if has_shim() else nullcontext():
        yield named or "cuda"


@pytest.fixture
def whole_memory_afterwards(device):
    """A share of memory would otherwise last for the rest of the process."""
    yield
    if device == "cuda":
        torch.cuda.set_per_process_memory_fraction(1.0)
