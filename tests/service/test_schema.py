"""Formats, migrations and backups."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import text

import stabgap_migrations
from stabgap_service import tables
from stabgap_service.db import schema
from stabgap_service.db.database import Database
from stabgap_service.errors import SetupError
from stabgap_service.settings import Settings
from support.events import claim, evaluation, rows, send, started, submit
from support.postgres import programs
from support.processes import free_port

NEXT_MIGRATION = """
import sqlalchemy as sa
from alembic import op

revision, down_revision = "next", "{head}"


def upgrade():
    with op.batch_alter_table("analyses", recreate="{recreate}") as batch:
        batch.add_column(sa.Column("note", sa.Text()))
    op.execute("{last}")
"""


def test_the_newest_migration_equals_the_tables(database):
    assert ScriptDirectory.from_config(schema.alembic_config()).get_heads() == [
        stabgap_migrations.HEAD
    ]
    with database.read() as conn:
        context = MigrationContext.configure(conn, opts={"compare_type": True})
        assert compare_metadata(context, tables.metadata) == []


def test_racing_starts_make_one_database(backend, tmp_path):
    script = "from stabgap_service.db.schema import *; print(open_database(Settings()).id)"
    stated = {f"STABGAP_{k.upper()}": v for k, v in backend.items()}
    environment = os.environ | stated | {"STABGAP_HOME": str(tmp_path)}

    def start(_):
        return subprocess.check_output([sys.executable, "-c", script], env=environment)

    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(start, range(3)))) == 1


def test_a_newer_database_is_refused(database):
    with database.write() as conn:
        conn.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(SetupError, match="9999, from a newer stabgap; upgrade"):
        schema.open_database(database.settings)


@pytest.fixture
def next_release(database, tmp_path, monkeypatch):
    """Makes this a stabgap with one more migration, which ends with the given statement."""

    def install(last):
        folder = shutil.copytree(Path(stabgap_migrations.__file__).parent, tmp_path / "migrations")
        recreate = "always" if database.is_sqlite else "auto"
        source = NEXT_MIGRATION.format(head=stabgap_migrations.HEAD, recreate=recreate, last=last)
        (folder / "versions" / "next.py").write_text(source)
        usual = schema.alembic_config

        def config(conn=None):
            made = usual(conn)
            made.set_main_option("script_location", str(folder))
            return made

        monkeypatch.setattr(schema, "alembic_config", config)
        monkeypatch.setattr(stabgap_migrations, "HEAD", "next")

    send(database, claim(database, *submit(database)), [started(), evaluation(1)])
    return install


def test_an_older_database_is_upgraded_with_its_rows(database, next_release):
    before = rows(database, tables.metrics)
    next_release("SELECT 1")
    upgraded = schema.open_database(database.settings)
    with upgraded.read() as conn:
        assert schema.revision(conn) == "next"
        assert conn.execute(text("SELECT note FROM analyses")).all() == []
    assert rows(upgraded, tables.metrics) == before != []
    assert not database.is_sqlite or list(database.file.parent.glob("*.backup"))


def test_a_failing_upgrade_changes_nothing(database, next_release):
    found = stabgap_migrations.HEAD
    next_release("SELECT * FROM missing")
    with pytest.raises(SetupError, match="missing"):
        schema.open_database(database.settings)
    with database.read() as conn:
        assert schema.revision(conn) == found
        assert "note" not in conn.execute(text("SELECT * FROM analyses")).keys()  # noqa: SIM118


def test_a_backup_taken_during_writes_is_consistent(database, tmp_path, request):
    held, stop, target = claim(database, *submit(database)), threading.Event(), tmp_path / "copy"
    send(database, held, [evaluation(1)])

    def write():
        number = 1
        while not stop.wait(0.002):
            number += 1
            send(database, held, [evaluation(number)], first=number)

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        try:
            schema.backup(database, target)
        finally:
            stop.set()
        writing.result()
    url = f"sqlite:///{target}"
    if not database.is_sqlite:
        url = request.getfixturevalue("postgres").new_database()["database_url"]
        subprocess.run([programs() / "pg_restore", f"--dbname={url}", target], check=True)
    copy = schema.open_database(Settings(home=tmp_path, database_url=url))
    assert len(rows(copy, tables.metrics)) == rows(copy, tables.runs)[0].last_event > 0
    with pytest.raises(SetupError, match="exists"):
        schema.backup(database, target)


def test_an_old_sqlite_is_refused_before_a_file_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr("sqlite3.sqlite_version_info", (3, 34, 1))
    with pytest.raises(SetupError, match=r"SQLite 3\.34\.1, and stabgap needs 3\.35"):
        schema.open_database(Settings(home=tmp_path))
    assert list(tmp_path.iterdir()) == []


def test_sqlite_on_a_network_file_system_says_what_to_set(tmp_path, monkeypatch):
    mounts = [
        SimpleNamespace(mountpoint=p, fstype=t) for p, t in [("/", "ext4"), (str(tmp_path), "nfs4")]
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    with pytest.raises(SetupError, match=r"nfs4.*STABGAP_HOME.*STABGAP_DATABASE_URL"):
        Database(Settings(home=tmp_path / "home"))


def test_an_unreachable_database_is_named_without_its_password(tmp_path):
    url = f"postgresql://someone:hunter2@127.0.0.1:{free_port()}/db"
    with pytest.raises(SetupError, match="STABGAP_DATABASE_URL") as raised:
        schema.open_database(Settings(home=tmp_path, database_url=url))
    assert "hunter2" not in str(raised.value)
