"""Working with SQLite or PostgreSQL: transactions, the clock, rows in bulk, and faults."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import psutil
from pydantic_core import to_json
from sqlalchemy import (
    URL,
    Connection,
    Double,
    Engine,
    Executable,
    Table,
    create_engine,
    event,
    exc,
    make_url,
    select,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from stabgap.local_server import SQLITE_FILE
from stabgap_service import tables
from stabgap_service.db.query_process import sqrt
from stabgap_service.errors import SetupError
from stabgap_service.settings import Settings

_NETWORK_FILE_SYSTEMS = {"nfs", "nfs4", "cifs", "smb3", "smbfs", "afs", "lustre", "gpfs", "beegfs"}
_NETWORK_FILE_SYSTEMS |= {"ceph", "glusterfs", "sshfs", "9p", "panfs", "wekafs", "s3fs", "gcsfuse"}
_SCHEMA = """
SELECT nspname FROM pg_class JOIN pg_namespace ON relnamespace = pg_namespace.oid
WHERE pg_class.oid = 'runs'::regclass
"""
_OLDEST_SQLITE = (3, 35)
"""The first with RETURNING."""


class now(FunctionElement[Any]):
    """The time on the database's clock."""

    type = tables.UTC_TIME
    inherit_cache = True


class clock(FunctionElement[float]):
    """Seconds on the database's clock, which all services share."""

    type = Double()
    inherit_cache = True


for _element, _dialect, _sql in [
    (now, "sqlite", "strftime('%Y-%m-%d %H:%M:%f000', 'now')"),
    (now, "postgresql", "clock_timestamp()"),
    (clock, "sqlite", "((julianday('now') - 2440587.5) * 86400.0)"),
    (clock, "postgresql", "date_part('epoch', clock_timestamp())"),
]:
    compiles(_element, _dialect)(lambda *_, sql=_sql, **__: sql)


class Database:
    """The connections to one database. `schema.open_database` also creates or upgrades it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        stated = settings.database_url
        self.url = parse_url(stated.get_secret_value() if stated else None, settings)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self.engine = self._sqlite() if self.is_sqlite else self._postgresql()

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """Open a transaction in which every query sees the same state."""
        with self.engine.connect() as conn:
            if self.is_sqlite:
                conn.exec_driver_sql("BEGIN")
            else:
                conn.execution_options(isolation_level="REPEATABLE READ")
                conn.exec_driver_sql(self._limits)
            yield conn

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """Open a transaction that commits unless its block raises."""
        with self.engine.begin() as conn:
            if self.is_sqlite:  # a read lock that is upgraded later fails instead of waiting
                conn.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                conn.exec_driver_sql(self._limits)
            yield conn

    @cached_property
    def id(self) -> str:
        with self.read() as conn:
            return str(conn.scalar(select(tables.service.c.database_id)))

    @cached_property
    def own_folder(self) -> str:
        """Where new files go under the artifact root: empty, or a copy's folder and a slash."""
        with self.read() as conn:
            return str((conn.scalar(select(tables.service.c.own_folders)) or [""])[-1])

    @cached_property
    def schema(self) -> str:
        """The PostgreSQL schema that holds the tables."""
        with self.read() as conn:
            return str(conn.exec_driver_sql(_SCHEMA).scalar_one())

    @property
    def ray_namespace(self) -> str:
        """The namespace of its actors. A copy has another, or it would end the original's."""
        return "-".join(filter(None, ["stabgap", self.id, self.own_folder.rstrip("/")]))

    @property
    def artifact_root(self) -> str:
        return self.settings.artifact_root(self.id)

    @property
    def file(self) -> Path:
        return Path(self.url.database or "")

    def _sqlite(self) -> Engine:
        _refuse_old_sqlite()
        _refuse_network_file_system(self.file)
        waits = {"timeout": self.settings.lock_seconds, "isolation_level": None}
        engine = create_engine(self.url, connect_args=waits, **_OPTIONS)

        @event.listens_for(engine, "connect")
        def prepare(connection: sqlite3.Connection, _: object) -> None:
            # FULL, since an actor forgets an event once it is committed.
            for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
                connection.execute(f"PRAGMA {pragma}")
            connection.create_function("sqrt", 1, sqrt, deterministic=True)

        return engine

    def _postgresql(self) -> Engine:
        # A pooler may give each transaction another connection, which lacks what was prepared.
        arguments = {"connect_timeout": 5, "tcp_user_timeout": 30_000, "prepare_threshold": None}
        return create_engine(self.url, connect_args=arguments, pool_pre_ping=True, **_OPTIONS)

    @cached_property
    def _limits(self) -> str:
        """The timeouts, set in each transaction since a pooler keeps no settings between them."""
        lock = int(self.settings.lock_seconds * 1000)
        # A paused process must not hold a run's row lock for longer than its lease.
        idle = int(max(self.settings.lease_seconds, self.settings.lock_seconds) * 1000)
        limits = {"lock_timeout": lock, "idle_in_transaction_session_timeout": idle, "jit": "off"}
        return "; ".join(f"SET LOCAL {name} = {value}" for name, value in limits.items())


def as_json(value: Any) -> str:
    return to_json(value, inf_nan_mode="null").decode()


_OPTIONS: dict[str, Any] = {
    "json_serializer": as_json,
    "hide_parameters": True,
    "pool_size": 10,
    "max_overflow": 35,
}


def parse_url(stated: str | None, settings: Settings, name: str = "STABGAP_DATABASE_URL") -> URL:
    if stated is None:
        return URL.create("sqlite", database=str(settings.make_home() / SQLITE_FILE))
    try:
        url = make_url(stated)
    except (exc.ArgumentError, ValueError):
        url = URL.create("unknown")
    if url.get_backend_name() in ("postgresql", "postgres"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        return url.set(database=str(Path(url.database or "").expanduser().absolute()))
    raise SetupError(f"{name}: use sqlite:///FILE or postgresql://USER:PASSWORD@HOST/DATABASE.")


def libpq_url(url: URL) -> str:
    # SQLAlchemy writes a space in the query as `+`, which libpq would keep.
    base = url.set(drivername="postgresql", query={}).render_as_string(hide_password=False)
    return f"{base}?{urlencode(url.query, doseq=True, quote_via=quote)}".rstrip("?")


def _refuse_old_sqlite() -> None:
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        found = ".".join(map(str, sqlite3.sqlite_version_info))
        raise SetupError(
            f"this Python has SQLite {found}, and stabgap needs 3.35 or newer. Use a Python from "
            "conda-forge or uv, which brings its own, or set STABGAP_DATABASE_URL to PostgreSQL."
        )


def _refuse_network_file_system(file: Path) -> None:
    mounts = [
        m for m in psutil.disk_partitions(all=True) if file.resolve().is_relative_to(m.mountpoint)
    ]
    kind = max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype if mounts else ""
    if kind.removeprefix("fuse.") in _NETWORK_FILE_SYSTEMS:
        raise SetupError(
            f"{file} is on a network file system ({kind}), where SQLite can be corrupted. Set "
            "STABGAP_HOME to a local folder, or STABGAP_DATABASE_URL to a local file or PostgreSQL."
        )


def rows_of(conn: Connection, query: Executable) -> list[Any]:
    """Return a query's rows as dictionaries, whose shape the caller's annotation names."""
    result = conn.execute(query)
    # Keys of SQLAlchemy's own subclass of str make encoding as JSON fifty times slower.
    names = list(map(str, result.keys()))
    return [dict(zip(names, row, strict=True)) for row in result]


def insert_rows(conn: Connection, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
    """Insert rows without SQLAlchemy's work on each value. Optional columns may be left out."""
    for _, alike in groupby(rows, key=lambda row: row.keys()):
        _insert_alike(conn, table, list(alike))


def _insert_alike(conn: Connection, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
    names = [table.c[key].name for key in rows[0]]
    columns = ", ".join(names)
    into = f"INSERT INTO {table.name} ({columns})"
    if conn.dialect.name == "sqlite":
        marks = ", ".join("?" * len(names))
        conn.exec_driver_sql(f"{into} VALUES ({marks})", list(map(itemgetter(*names), rows)))
    else:  # one statement, where executemany would run one for each row
        source = f"json_populate_recordset(NULL::{table.name}, %s::json)"
        conn.exec_driver_sql(f"{into} SELECT {columns} FROM {source}", (as_json(rows),))


_PASSING_ON_SQLITE = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_NOMEM,
    sqlite3.SQLITE_INTERRUPT,
    sqlite3.SQLITE_IOERR,  # which a full disk also gives
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_PROTOCOL,
}
# SQLSTATE prefixes: the connection, a deadlock, resources, a lock, a shutdown, the disk.
_PASSING_ON_POSTGRESQL = ("08", "40", "53", "55P03", "55006", "57", "58030")


def is_outage(error: BaseException) -> bool:
    """Tell whether the database is away, locked or full, so that the work may succeed later."""
    if not isinstance(error, exc.DBAPIError):
        return isinstance(error, exc.TimeoutError)
    if error.connection_invalidated:
        return True
    if isinstance(error.orig, sqlite3.Error):
        return getattr(error.orig, "sqlite_errorcode", 0) & 0xFF in _PASSING_ON_SQLITE
    if state := getattr(error.orig, "sqlstate", None):
        return str(state).startswith(_PASSING_ON_POSTGRESQL)
    # libpq has no code for a connection that could not be made.
    return isinstance(error, exc.OperationalError | exc.InterfaceError)


def is_lasting(error: BaseException) -> bool:
    """Tell whether the database is damaged, read-only or altered, and needs an administrator."""
    ours = isinstance(error, exc.IntegrityError | exc.DataError)  # a bug, not the database's fault
    return isinstance(error, exc.DBAPIError) and not ours and not is_outage(error)


def describe_fault(error: BaseException) -> str:
    cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
    return f"the database {'refuses its work' if is_lasting(error) else 'is unavailable'}: {cause}"
