"""Tests that choose their own pretended card, or read its accounts.

They need a process that has the shim, which tests/training/test_gpu_check.py starts for them.
"""

import pytest

from support.pretend_cuda import has_shim, pretend_cuda
from support.threads import one_thread  # noqa: F401

collect_ignore_glob = [] if has_shim() else ["test_*.py"]


@pytest.fixture
def card():
    with pretend_cuda() as pretended:
        yield pretended
