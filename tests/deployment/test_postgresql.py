"""PostgreSQL as a department runs it."""

import secrets
import subprocess
from contextlib import ExitStack

import psycopg
import pytest
from sqlalchemy import make_url, text

from results.written import add_experiment
from stabgap.errors import SpecError
from stabgap_service.db.query import create_reader, run_query
from stabgap_service.db.schema import backup, open_database
from stabgap_service.errors import SetupError
from stabgap_service.settings import Settings
from support import pgbouncer
from support.postgres import programs
from support.processes import until
from support.runs import tiny

ENDLESS = "SELECT set_config('statement_timeout', '0', false), pg_sleep(600)"


@pytest.fixture
def opened(tmp_path):
    with ExitStack() as stack:

        def open_with(stated, **more):
            database = open_database(Settings(home=tmp_path, **stated, **more))
            stack.callback(database.engine.dispose)
            return database

        yield open_with


class Tenant:
    """A login that owns one schema and may do nothing else, beside a schema it may not read."""

    def __init__(self, postgres, schema):
        stated = postgres.new_database()
        self.admin, self.reader = stated["database_url"], make_url(stated["sql_url"])
        self.name = f"tenant_{secrets.token_hex(4)}"
        self.administer(
            f"CREATE ROLE {self.name} LOGIN PASSWORD 'own'",
            f'CREATE SCHEMA "{schema}" AUTHORIZATION {self.name}',
            "CREATE SCHEMA neighbour CREATE TABLE runs (secret int)",
        )
        url = postgres.url(self.reader.database, self.name, "own")
        self.stated = stated | {"database_url": url}

    def administer(self, *statements):
        with psycopg.connect(self.admin) as conn:
            for statement in statements:
                conn.execute(statement)

    def get_reader(self):
        self.administer(
            f"CREATE ROLE {self.reader.username} LOGIN PASSWORD '{self.reader.password}'"
        )


def names(database):
    with database.write() as conn:
        add_experiment(conn, "kept")
    return run_query(database, "SELECT name FROM experiments").rows


@pytest.mark.parametrize("where", ["role", "address"])
def test_a_login_with_one_schema_and_no_right_to_create_roles(postgres, opened, tmp_path, where):
    tenant = Tenant(postgres, schema := {"role": "Vision Lab", "address": "lab"}[where])
    if where == "role":
        tenant.administer(f'ALTER ROLE {tenant.name} SET search_path = "{schema}"')
    else:
        tenant.stated["database_url"] += "?options=-c%20search_path=lab"
    database = opened(tenant.stated)

    with pytest.raises(SetupError, match=f'administrator.*CREATE ROLE "{tenant.reader.username}"'):
        create_reader(database)
    tenant.get_reader()
    create_reader(database)

    assert database.schema == schema
    assert names(database) == [["kept"]]
    assert run_query(database, "SELECT count(*) FROM summary").rows == [[0]]
    backup(database, tmp_path / "copy")
    listed = subprocess.check_output(
        [programs() / "pg_restore", "-l", tmp_path / "copy"], text=True
    )
    assert f"TABLE DATA {schema} experiments" in listed and "neighbour" not in listed


def test_a_schema_that_is_only_lent_says_what_its_owner_must_grant(postgres, opened):
    tenant = Tenant(postgres, "unused")
    tenant.get_reader()
    tenant.administer(
        "CREATE SCHEMA lent",
        f"GRANT USAGE, CREATE ON SCHEMA lent TO {tenant.name}",
        f"ALTER ROLE {tenant.name} SET search_path = lent",
    )
    database = opened(tenant.stated)
    with pytest.raises(SetupError, match="GRANT USAGE") as refusal:
        create_reader(database)
    tenant.administer(str(refusal.value).split("`")[1])
    assert names(database) == [["kept"]]


def test_a_changed_password_of_the_sql_login_is_renewed(postgres, opened):
    stated = postgres.new_database()
    create_reader(opened(stated))
    changed = make_url(stated["sql_url"]).set(password="new").render_as_string(False)
    create_reader(database := opened(stated | {"sql_url": changed}))
    assert names(database) == [["kept"]]


def into_pgpass(stated, home):
    urls = {name: make_url(url) for name, url in stated.items()}
    (file := home / ".pgpass").touch(mode=0o600)
    file.write_text("".join(f"*:*:*:{url.username}:{url.password}\n" for url in urls.values()))
    return {name: url._replace(password=None).render_as_string() for name, url in urls.items()}


def test_passwords_in_pgpass_are_used_and_kept(postgres, opened, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    database = opened(into_pgpass(postgres.new_database(), tmp_path))
    create_reader(database)
    create_reader(database)
    assert names(database) == [["kept"]]
    backup(database, tmp_path / "copy")
    assert (tmp_path / "copy").stat().st_size


def test_limits_hold_in_every_transaction_through_pgbouncer(postgres, opened, need, tmp_path):
    need(pgbouncer.PROGRAM, "PgBouncer")
    with pgbouncer.pooled(postgres, direct := postgres.new_database()) as stated:
        database = opened(stated, lock_seconds=7, sql_seconds=2)
        create_reader(database)
        with database.read() as a, database.read() as b, database.read() as c:
            for conn in (a, b, c):  # so that the pooler has three connections to choose from
                conn.execute(text("SELECT 1"))
        backends = set()
        for _ in range(30):  # the driver would prepare a statement that it has seen five times
            for begin in (database.read, database.write):
                with begin() as conn:
                    asked = text("SELECT current_setting(:name), pg_backend_pid()")
                    limit, backend = conn.execute(asked, {"name": "lock_timeout"}).one()
                assert limit == "7s"
                backends.add(backend)
        assert len(backends) > 1
        assert names(database) == [["kept"]]

        with pytest.raises(SpecError, match="deadline"):
            run_query(database, ENDLESS)
        with psycopg.connect(direct["database_url"], autocommit=True) as conn:
            asleep = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = %s"
            until(
                lambda: not conn.execute(asleep, [conn.info.dbname]).fetchall(), "the query's end"
            )
        with pytest.raises(SetupError, match="pooler"):
            backup(database, tmp_path / "copy")


@pytest.mark.slow
def test_a_service_trains_through_pgbouncer_with_its_passwords_in_pgpass(
    postgres, need, start_service, tmp_path, monkeypatch
):
    need(pgbouncer.PROGRAM, "PgBouncer")
    monkeypatch.setenv("HOME", str(tmp_path))
    with pgbouncer.pooled(postgres, postgres.new_database()) as stated:
        stated = into_pgpass(stated, tmp_path)
        service = start_service(**stated).ready()
        # The dispatcher, whose home is now Ray's, has to connect anew.
        before = service.dispatcher()
        with psycopg.connect(stated["database_url"], dbname="pgbouncer", autocommit=True) as admin:
            admin.execute(f"KILL {service.database.url.database}")
            admin.execute(f"RESUME {service.database.url.database}")

        assert service.finish(tiny())["status"] == "succeeded"
        assert list(service.client.sql("SELECT DISTINCT task FROM metrics ORDER BY 1").task) == [
            1,
            2,
            3,
        ]
        assert service.dispatcher() == before
        service.stop()
