from contextlib import closing

import pytest

from support.cluster import Cluster
from support.runs import Gate


@pytest.fixture(scope="module")
def cluster():
    """A head that runs nothing, and two nodes of one CPU."""
    with closing(Cluster()) as running:
        running.start_head()
        running.add_worker(gpus=1)
        running.add_worker(gpus=1)
        yield running


@pytest.fixture
def join(start_service, cluster):
    """Starts a service on that cluster."""

    def start(**settings):
        settings = {"ray_address": cluster.address, "fake_gpus": True} | settings
        return start_service(environment=cluster.secret, **settings)

    return start


@pytest.fixture
def gate(tmp_path):
    made = Gate(tmp_path)
    yield made
    made.open()
