import pytest

from stabgap import registry


@pytest.fixture
def own_registry(monkeypatch):
    """What a test registers is forgotten after it."""
    copied = {kind: dict(known) for kind, known in registry._entries.items()}
    monkeypatch.setattr(registry, "_entries", copied)
