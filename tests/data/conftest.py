import pytest

from support.encoders import tiny_bert, tiny_hub  # noqa: F401
from support.network import cache, host, hub_model, loopback_only  # noqa: F401


@pytest.fixture
def tmp_path(tmp_path):
    """Readers look for images beside a table's folder, where no other test's may lie."""
    folder = tmp_path / "work"
    folder.mkdir()
    return folder
