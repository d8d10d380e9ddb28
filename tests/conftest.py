import itertools
import os
from contextlib import ExitStack, closing

import pytest
from hypothesis import HealthCheck, settings

from stabgap_service.db.schema import open_database
from stabgap_service.settings import Settings
from support import postgres as server
from support.registry import own_registry  # noqa: F401
from support.service import Service

# With this, `precision: auto` is fp32 on every CPU, also in the processes that tests start. So
# results match stored ones whether or not the machine has bf16.
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
BACKENDS = ["sqlite", "postgresql"]


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """No test sees the developer's service or fills their cache."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("STABGAP_")]:
            patch.delenv(name)
        patch.setenv("STABGAP_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield


@pytest.fixture(scope="session")
def need():
    """Skip for want of a program; where CI is set, fail instead."""

    def check(found, what):
        if not found:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")
        return found

    return check


@pytest.fixture(scope="session")
def postgres(need):
    need(server.programs(), "PostgreSQL's server")
    with closing(server.Postgres(durable=False)) as running:
        yield running


@pytest.fixture(params=BACKENDS)
def backend(request):
    """The settings for an empty database of each kind."""
    if request.param == "sqlite":
        yield {}
        return
    postgres = request.getfixturevalue("postgres")
    yield (stated := postgres.new_database())
    postgres.drop_database(stated)  # hundreds of them would take a minute to delete from the disk


@pytest.fixture
def database(backend, tmp_path):
    opened = open_database(Settings(home=tmp_path / "home", **backend))
    yield opened
    opened.engine.dispose()


@pytest.fixture(scope="session")
def sqlite_service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sqlite")
    with closing(Service(folder, sql_seconds=2, idle_seconds=1800)) as running:
        yield running.start()


@pytest.fixture(scope="session")
def postgresql_service(tmp_path_factory, postgres):
    folder, stated = tmp_path_factory.mktemp("postgresql"), postgres.new_database()
    with closing(Service(folder, sql_seconds=2, idle_seconds=1800, **stated)) as running:
        yield running.start()


@pytest.fixture(scope="session", params=BACKENDS)
def service(request):
    """A running service on each database, shared by all tests."""
    return request.getfixturevalue(f"{request.param}_service")


@pytest.fixture
def start_service(tmp_path):
    """Starts services of a test's own."""
    numbers = itertools.count()
    with ExitStack() as stack:

        def start(**stated):
            service = Service(tmp_path / f"service-{next(numbers)}", **stated)
            return stack.enter_context(closing(service)).start()

        yield start
