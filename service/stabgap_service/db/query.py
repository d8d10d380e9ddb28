"""Users' SQL. The database, not a pattern, keeps it read-only."""

import json
import math
import sqlite3
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from stabgap.errors import SpecError
from stabgap_service.db.database import Database, add_sqrt, parse_url
from stabgap_service.errors import SetupError
from stabgap_service.settings import Settings
from stabgap_service.tables import READABLE, metadata

_READ_ONLY = "only one SELECT over the result tables is allowed"
_HOW_TO = (
    "set STABGAP_SQL_URL to postgresql://NEW_USER:PASSWORD@HOST/DATABASE and run "
    "`stabgap db upgrade`, which creates that login with the right to select the result tables only."
)
_PRIVILEGED = """
SELECT bool_or(rolsuper OR rolcreaterole OR rolname IN
           ('pg_read_server_files', 'pg_write_server_files', 'pg_execute_server_program',
            'pg_signal_backend'))
       OR has_table_privilege('runs', 'INSERT, UPDATE, DELETE')
FROM pg_roles WHERE pg_has_role(oid, 'MEMBER')
"""


@dataclass(frozen=True)
class Answer:
    columns: list[str]
    rows: list[list[Any]]
    truncated: bool


def run_query(database: Database, query: str) -> Answer:
    return (_on_sqlite if database.is_sqlite else _on_postgresql)(database, query)


def create_reader(database: Database) -> str:
    """Make the login in STABGAP_SQL_URL, or renew its password and grants."""
    import psycopg
    from psycopg import sql

    url = parse_url(_reader_url(database.settings), database.settings, "STABGAP_SQL_URL")
    if not url.username or url.username == database.url.username:
        raise SetupError(f"SQL needs a login of its own: {_HOW_TO}")
    role = sql.Identifier(url.username)
    try:
        with psycopg.connect(_libpq(database.url)) as conn:
            exists = conn.execute("SELECT 1 FROM pg_roles WHERE rolname = %s", [url.username])
            verb = sql.SQL("ALTER" if exists.fetchone() else "CREATE")
            # Hashed here, so that the server's log cannot hold the password.
            secret = (
                url.password
                and conn.pgconn.encrypt_password(
                    str(url.password).encode(), url.username.encode()
                ).decode()
            )
            conn.execute(sql.SQL("{} ROLE {} LOGIN PASSWORD {}").format(verb, role, secret))
            names = sql.SQL(", ").join(map(sql.Identifier, READABLE))
            conn.execute(sql.SQL("GRANT SELECT ON {} TO {}").format(names, role))
    except psycopg.Error as error:
        raise SetupError(f"cannot create the login {url.username}: {_first_line(error)}") from None
    return url.username


def _on_sqlite(database: Database, query: str) -> Answer:
    settings = database.settings
    deadline = time.monotonic() + settings.sql_seconds
    internal = set(metadata.tables) - set(READABLE)
    allowed = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)

    def authorise(action: int, table: str | None, *_: str | None) -> int:
        reads = action == sqlite3.SQLITE_READ and table not in internal
        return sqlite3.SQLITE_OK if reads or action in allowed else sqlite3.SQLITE_DENY

    with closing(sqlite3.connect(f"{database.file.as_uri()}?mode=ro", uri=True)) as conn:
        add_sqrt(conn)
        # First use of a table-valued function writes to the connection's own schema.
        conn.execute("SELECT 1 FROM json_each('[]'), json_tree('[]')")
        conn.text_factory = lambda raw: raw.decode(errors="replace")
        conn.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, max(settings.sql_bytes // 16, 1 << 20))
        conn.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        conn.set_authorizer(authorise)
        conn.set_progress_handler(lambda: time.monotonic() > deadline, 100)
        try:
            cursor = conn.execute(query)
            if cursor.description is None:
                raise SpecError("query", f"there is no statement; {_READ_ONLY}.")
            return _collect([column[0] for column in cursor.description], cursor, settings)
        except sqlite3.Error as error:
            if time.monotonic() > deadline:
                raise _too_slow(settings) from None
            refused = "authoriz" in str(error) or "prohibited" in str(error)
            raise SpecError("query", f"{error}; {_READ_ONLY}." if refused else str(error)) from None


def _on_postgresql(database: Database, query: str) -> Answer:
    import psycopg

    settings = database.settings
    address = _libpq(parse_url(_reader_url(settings), settings, "STABGAP_SQL_URL"))
    options = f"-c statement_timeout={int(settings.sql_seconds * 1000)}"
    try:
        conn = psycopg.connect(address, connect_timeout=5, options=options)
    except psycopg.Error as error:
        raise SetupError(
            f"the SQL login cannot connect ({_first_line(error)}); {_HOW_TO}"
        ) from None
    backend, started = conn.info.backend_pid, time.monotonic()

    def end_backend() -> None:
        # The login can lift its own statement_timeout, but cannot survive this.
        with suppress(psycopg.Error), psycopg.connect(address, connect_timeout=5) as other:
            other.execute("SELECT pg_terminate_backend(%s)", [backend])

    timer = threading.Timer(settings.sql_seconds, end_backend)
    timer.start()
    try:
        conn.read_only = True
        if conn.execute(_PRIVILEGED).fetchall()[0][0]:
            raise SetupError(f"the SQL login can do more than select; {_HOW_TO}")
        # DECLARE takes one SELECT and nothing else: no SET, DO, COPY or second statement.
        with conn.cursor("answer") as cursor:
            cursor.execute(query.encode())
            return _collect([column.name for column in cursor.description or ()], cursor, settings)
    except psycopg.Error as error:
        if time.monotonic() - started >= settings.sql_seconds:
            raise _too_slow(settings) from None
        raise SpecError("query", f"{_first_line(error)}; {_READ_ONLY}.") from None
    finally:
        timer.cancel()
        conn.close()


def _collect(columns: list[str], cursor: Iterable[Sequence[Any]], settings: Settings) -> Answer:
    rows: list[list[Any]] = []
    size = 0
    for stored in cursor:
        row = [_as_json(value) for value in stored]
        size += sum(len(value) + 3 if isinstance(value, str) else 12 for value in row)
        if len(rows) == settings.sql_rows or size > settings.sql_bytes:
            return Answer(columns, rows, truncated=True)
        rows.append(row)
    return Answer(columns, rows, truncated=False)


def _as_json(value: Any) -> Any:
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, dict | list):  # JSON is text on SQLite, so it is text here too
        return json.dumps(value, default=str)
    return value.hex() if isinstance(value, bytes) else str(value)


def _reader_url(settings: Settings) -> str:
    if settings.sql_url is None:
        raise SetupError(f"on PostgreSQL, SQL needs a login of its own: {_HOW_TO}")
    return settings.sql_url.get_secret_value()


def _libpq(url: Any) -> str:
    return str(url.set(drivername="postgresql").render_as_string(hide_password=False))


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _too_slow(settings: Settings) -> SpecError:
    return SpecError("query", f"stopped at the deadline of {settings.sql_seconds:g} s; narrow it.")
