"""Creating, upgrading and backing up a database."""

import os
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock
from sqlalchemy import Connection, exc, inspect, text

import stabgap_migrations
from stabgap.atomic import replacing
from stabgap_service.db.database import Database, describe_fault, libpq_url
from stabgap_service.errors import SetupError
from stabgap_service.settings import Settings

if TYPE_CHECKING:
    from alembic.config import Config

_MIGRATION_LOCK = 0x5AB6A9


def open_database(settings: Settings) -> Database:
    """Open the database that the settings name, creating or upgrading it if need be."""
    database = Database(settings)
    try:
        if database.is_sqlite:
            database.file.parent.mkdir(parents=True, exist_ok=True)
            # Switching a new file to WAL does not wait for a lock, so racing starts take turns.
            with FileLock(f"{database.file}.lock"):
                upgrade(database)
        else:
            upgrade(database)
    except (exc.DBAPIError, OSError) as error:
        raise SetupError(f"{describe_fault(error)}; check STABGAP_DATABASE_URL.") from None
    return database


def revision(conn: Connection) -> str | None:
    if not inspect(conn).has_table("alembic_version"):
        return None
    return conn.scalar(text("SELECT version_num FROM alembic_version"))  # type: ignore[no-any-return]


def alembic_config(conn: Connection | None = None) -> "Config":
    from alembic.config import Config

    config = Config(attributes={"connection": conn})
    config.set_main_option("script_location", "stabgap_migrations:")
    return config


def upgrade(database: Database) -> None:
    """Apply every missing migration in one transaction. A SQLite file is backed up first."""
    with database.read() as conn:
        found = revision(conn)
    if found == stabgap_migrations.HEAD:
        return
    from alembic import command
    from alembic.script import ScriptDirectory

    known = {s.revision for s in ScriptDirectory.from_config(alembic_config()).walk_revisions()}
    if found and found not in known:
        raise SetupError(
            f"the database is at revision {found}, from a newer stabgap; upgrade stabgap."
        )
    if not database.is_sqlite:
        with database.write() as conn:
            conn.execute(text("SET LOCAL lock_timeout = 0"))
            conn.execute(text(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"))
            command.upgrade(alembic_config(conn), "head")
        return
    if found:
        _copy_sqlite(database, database.file.with_suffix(f".{found}.backup"))
    with database.engine.connect() as conn:
        conn.detach()  # not back into the pool with its foreign keys off
        # With them on, rebuilding a table would cascade and delete its children's rows.
        conn.exec_driver_sql("PRAGMA foreign_keys = OFF")
        conn.exec_driver_sql("BEGIN IMMEDIATE")
        command.upgrade(alembic_config(conn), "head")
        if conn.exec_driver_sql("PRAGMA foreign_key_check").first():
            raise SetupError("the upgrade would orphan rows, and was undone; report this.")
        conn.commit()


def backup(database: Database, target: Path) -> None:
    """Write a consistent copy, whole or not at all. The service may go on writing meanwhile."""
    if target.exists():
        raise SetupError(f"{target} exists; choose another name.")
    try:
        (_copy_sqlite if database.is_sqlite else _dump_postgresql)(database, target)
    except exc.DBAPIError as error:
        raise SetupError(f"{describe_fault(error)}; check STABGAP_DATABASE_URL.") from None
    except (OSError, sqlite3.Error) as error:
        raise SetupError(f"cannot write {target}: {error}") from None


def _copy_sqlite(database: Database, target: Path) -> None:
    with (
        replacing(target) as draft,
        closing(sqlite3.connect(database.file)) as source,
        closing(sqlite3.connect(draft)) as copy,
    ):
        source.backup(copy)


def _dump_postgresql(database: Database, target: Path) -> None:
    if not (program := shutil.which("pg_dump")):
        raise SetupError("pg_dump is not on the PATH; install PostgreSQL's client programs.")
    url = libpq_url(database.url._replace(password=None))
    secret = {"PGPASSWORD": str(database.url.password)} if database.url.password else {}
    command = [program, "--format=custom", f"--dbname={url}", *_schema_option(database)]
    with replacing(target) as draft:
        done = subprocess.run(
            [*command, f"--file={draft}"], env=os.environ | secret, capture_output=True, text=True
        )
        if done.returncode:
            raise SetupError(f"pg_dump failed: {done.stderr.strip()}")


def _schema_option(database: Database) -> list[str]:
    """Return the option that keeps pg_dump out of other schemas, which it may not read."""
    with database.read() as conn:
        told = conn.connection.driver_connection.info.backend_pid  # type: ignore[union-attr]
        if conn.scalar(text("SELECT pg_backend_pid()")) != told:
            raise SetupError(
                "pg_dump cannot work through a pooler such as PgBouncer; for this command, give "
                "PostgreSQL's own address in STABGAP_DATABASE_URL."
            )
        if revision(conn) is None or database.schema == "public":
            return []
        return [f"--schema={conn.dialect.identifier_preparer.quote_identifier(database.schema)}"]
