"""Creating and upgrading a database."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock
from sqlalchemy import Connection, exc, inspect, text

import stabgap_migrations
from stabgap_service.db.database import Database
from stabgap_service.db.faults import describe_fault
from stabgap_service.errors import SetupError
from stabgap_service.settings import Settings

if TYPE_CHECKING:
    from alembic.config import Config

_MIGRATION_LOCK = 0x5AB6A9


def open_database(settings: Settings) -> Database:
    """A database at the present revision: a new one is created and an older one upgraded."""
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
        copy_sqlite(database, database.file.with_suffix(f".{found}.backup"))
    with database.engine.connect() as conn:
        conn.detach()  # not back into the pool with its foreign keys off
        # With them on, rebuilding a table would cascade and delete its children's rows.
        conn.exec_driver_sql("PRAGMA foreign_keys = OFF")
        conn.exec_driver_sql("BEGIN IMMEDIATE")
        command.upgrade(alembic_config(conn), "head")
        if conn.exec_driver_sql("PRAGMA foreign_key_check").first():
            raise SetupError("the upgrade would orphan rows, and was undone; report this.")
        conn.commit()


def copy_sqlite(database: Database, target: Path) -> None:
    partial = target.with_name(f"{target.name}.partial")
    with (
        closing(sqlite3.connect(database.file)) as source,
        closing(sqlite3.connect(partial)) as copy,
    ):
        source.backup(copy)
    partial.replace(target)
