"""The tests' own servers, for benchmarks that need a service."""

import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from stabgap_service.db.query import create_reader
from stabgap_service.db.schema import open_database
from stabgap_service.settings import Settings
from support import runs
from support.cluster import Cluster
from support.disk import Disk
from support.postgres import Postgres
from support.processes import free_port, until
from support.service import Service

__all__ = ["Cluster", "Disk", "database_settings", "free_port", "runs", "service_for", "until"]


@contextmanager
def service_for(**settings):
    """Not yet started."""
    with tempfile.TemporaryDirectory() as folder, closing(Service(folder, **settings)) as service:
        yield service


@contextmanager
def database_settings(kind):
    if kind == "sqlite":
        yield {}
        return
    with closing(Postgres()) as server:
        settings = server.new_database()
        create_reader(database := open_database(Settings(**settings)))
        database.engine.dispose()
        yield settings
