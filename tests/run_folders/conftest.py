import shutil
from contextlib import ExitStack

import fsspec
import pytest

from run_folders.commands import SPEC, Site, command, write_spec
from support.processes import free_port


@pytest.fixture
def open_site(tmp_path):
    """Databases behind real HTTP, with no dispatcher."""
    with ExitStack() as stack:
        yield lambda name, **backend: stack.enter_context(Site(tmp_path / name, **backend))


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def site(open_site, request):
    sqlite = request.param == "sqlite"
    return open_site("home", **{} if sqlite else request.getfixturevalue("postgres").new_database())


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """One finished run's folder. Tests change only copies of it."""
    top = tmp_path_factory.mktemp("trained")
    command("train", write_spec(top, SPEC), "--out", top / "runs")
    return top / "runs" / "default-seed0"


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "runs" / trained.name)


@pytest.fixture
def s3(monkeypatch):
    from moto.server import ThreadedMotoServer  # slow to import, and only slow tests need it

    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    server.start()
    options = {"key": "test", "secret": "test", "endpoint_url": f"http://127.0.0.1:{port}"}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    store = fsspec.filesystem("s3", use_listings_cache=False)
    store.mkdir("folders")
    yield store
    store.rm("folders", recursive=True)  # moto keeps its buckets for the whole process
    server.stop()
