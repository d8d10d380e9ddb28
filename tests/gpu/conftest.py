"""The tests that need a GPU. benchmarks/gpu_check.py runs each file here as a row of its table.

It runs them where only the library's dependencies and pytest are installed, so nothing here may
use tests/conftest.py. A file's first line is its row's name.
"""

import os

import pytest
import torch

from support.registry import own_registry  # noqa: F401
from support.threads import one_thread  # noqa: F401


@pytest.fixture
def device():
    """A device that gpu_check.py names is never skipped."""
    named = os.environ.get("GPU_CHECK_DEVICE")
    if not named and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return named or "cuda"
