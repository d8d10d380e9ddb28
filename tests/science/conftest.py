import pytest
import torch

from stabgap import registry


@pytest.fixture(autouse=True)
def one_thread():
    """Runs are exact for one thread count, and tiny networks gain nothing from more."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def own_registry(monkeypatch):
    """What a test registers is forgotten after it."""
    copied = {kind: dict(known) for kind, known in registry._entries.items()}
    monkeypatch.setattr(registry, "_entries", copied)
