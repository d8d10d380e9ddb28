"""Backing up a database."""

import os
import shutil
import sqlite3
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import exc, text

from stabgap_service.db.database import Database, libpq_url
from stabgap_service.db.faults import describe_fault
from stabgap_service.db.schema import copy_sqlite, revision
from stabgap_service.errors import SetupError

if TYPE_CHECKING:
    pass


def backup(database: Database, target: Path) -> None:
    """A consistent copy, safe while the service writes. It appears whole or not at all."""
    if target.exists():
        raise SetupError(f"{target} exists; choose another name.")
    try:
        (copy_sqlite if database.is_sqlite else _dump_postgresql)(database, target)
    except exc.DBAPIError as error:
        raise SetupError(f"{describe_fault(error)}; check STABGAP_DATABASE_URL.") from None
    except (OSError, sqlite3.Error) as error:
        raise SetupError(f"cannot write {target}: {error}") from None


def _dumped(database: Database) -> list[str]:
    """The options that keep pg_dump out of other people's schemas, which it may not read."""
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


def _dump_postgresql(database: Database, target: Path) -> None:
    if not (program := shutil.which("pg_dump")):
        raise SetupError("pg_dump is not on the PATH; install PostgreSQL's client programs.")
    partial = target.with_name(f"{target.name}.partial")
    url = libpq_url(database.url._replace(password=None))
    secret = {"PGPASSWORD": str(database.url.password)} if database.url.password else {}
    command = [
        program,
        "--format=custom",
        f"--file={partial}",
        f"--dbname={url}",
        *_dumped(database),
    ]
    done = subprocess.run(command, env=os.environ | secret, capture_output=True, text=True)
    if done.returncode:
        partial.unlink(missing_ok=True)
        raise SetupError(f"pg_dump failed: {done.stderr.strip()}")
    partial.replace(target)
