import pytest
import torch

from support.network import cache, host, hub_model, loopback_only  # noqa: F401


@pytest.fixture
def instruction_set(monkeypatch):
    """Makes torch report AVX2, or the set that is passed, so any machine tests every kernel."""

    def report(name):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: name)

    report("AVX2")
    return report
