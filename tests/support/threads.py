import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """Runs are exact for one thread count, and tiny networks gain nothing from more."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
