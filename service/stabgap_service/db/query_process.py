"""The process that runs one user's query: a request on standard input, the answer on output.

One call of a function can take minutes or gigabytes, and neither driver can interrupt it. A
process can be given a deadline and a memory limit. It imports nothing of ours, to start quickly.
"""

import json
import math
import resource
import signal
import sqlite3
import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

_READ_ONLY = "only one SELECT over the result tables is allowed"
_GRACE_SECONDS = 10
"""For PostgreSQL to end the query itself."""
_PRIVILEGED = """
SELECT bool_or(rolsuper OR rolcreaterole OR rolname IN
           ('pg_read_server_files', 'pg_write_server_files', 'pg_execute_server_program',
            'pg_signal_backend'))
       OR has_table_privilege(to_regclass('runs'), 'INSERT, UPDATE, DELETE')
FROM pg_roles WHERE pg_has_role(oid, 'MEMBER')
"""
# For one transaction, since a pooler keeps no settings from one to the next.
_PREPARE = """
SELECT pg_backend_pid(), date_part('epoch', now()), set_config('statement_timeout', %s, true),
       set_config('search_path', quote_ident(%s), true), set_config('jit', 'off', true),
       set_config('TimeZone', 'UTC', true)
"""
# Behind a pooler, the backend may by now serve someone else.
_TERMINATE = """
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE pid = %s AND date_part('epoch', xact_start) <= %s
"""
QueryReply = dict[str, Any]
"""An answer, or one of the keys `refused`, `setup`, `late` and `large`."""


@dataclass(frozen=True)
class QueryRequest:
    query: str
    address: str
    """A file, or a URL for libpq."""
    schema: str | None
    hidden: list[str]
    seconds: float
    rows: int
    size: int
    memory: int


def on_sqlite(request: QueryRequest) -> QueryReply:
    allowed = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)

    def authorise(action: int, table: str | None, *_: str | None) -> int:
        reads = action == sqlite3.SQLITE_READ and (table or "").lower() not in request.hidden
        return sqlite3.SQLITE_OK if reads or action in allowed else sqlite3.SQLITE_DENY

    signal.setitimer(signal.ITIMER_REAL, request.seconds)  # unhandled, so it ends the process
    with closing(sqlite3.connect(f"{Path(request.address).as_uri()}?mode=ro", uri=True)) as conn:
        conn.create_function("sqrt", 1, sqrt)
        # First use of a table-valued function writes to the connection's own schema.
        conn.execute("SELECT 1 FROM json_each('[]'), json_tree('[]')")
        conn.text_factory = lambda raw: raw.decode(errors="replace")
        conn.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, min(request.memory // 8, 1 << 30))
        conn.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        conn.set_authorizer(authorise)
        try:
            cursor = conn.execute(request.query)
            if cursor.description is None:
                return {"refused": f"there is no statement; {_READ_ONLY}."}
            return _collect([column[0] for column in cursor.description], cursor, request)
        except sqlite3.DataError:
            return {"large": True}
        except sqlite3.Error as error:
            text = str(error).rstrip(".")
            barred = any(word in text for word in ("authoriz", "prohibited", "one statement"))
            return {"refused": f"{text}; {_READ_ONLY}." if barred else f"{text}."}


def on_postgresql(request: QueryRequest) -> QueryReply:
    import psycopg

    signal.setitimer(signal.ITIMER_REAL, request.seconds + _GRACE_SECONDS)
    try:
        conn = psycopg.connect(request.address, connect_timeout=5)
        conn.read_only = True
        limits = [str(math.ceil(request.seconds * 1000)), request.schema]
        backend, began, *_ = conn.execute(_PREPARE, limits).fetchall()[0]
    except psycopg.Error as error:
        return {"setup": f"the SQL login cannot connect ({first_line(error)})"}
    late = threading.Event()

    def end_backend() -> None:
        # The login can lift its own statement_timeout, but cannot survive this.
        late.set()
        with suppress(psycopg.Error), psycopg.connect(request.address, connect_timeout=5) as other:
            other.execute(_TERMINATE, [backend, began])

    timer = threading.Timer(request.seconds, end_backend)
    timer.start()
    signal.setitimer(signal.ITIMER_REAL, request.seconds + _GRACE_SECONDS)
    try:
        if conn.execute(_PRIVILEGED).fetchall()[0][0]:
            return {"setup": "the SQL login can do more than select"}
        # DECLARE takes one SELECT and nothing else: no SET, DO, COPY or second statement.
        with conn.cursor("answer") as cursor:
            cursor.execute(request.query.encode())
            return _collect([column.name for column in cursor.description or ()], cursor, request)
    except psycopg.Error as error:
        text = first_line(error).rstrip(".")
        if late.is_set() or isinstance(error, psycopg.errors.QueryCanceled):
            return {"late": True}
        # Out of memory for a row, libpq drops the connection, and psycopg finds a stray result.
        if error.sqlstate is None and ("memory" in text or "received 2 results" in text):
            return {"large": True}
        # A write is a syntax error inside DECLARE; the rest are privilege, feature and read-only.
        barred = error.sqlstate in ("42601", "42501", "42P11", "0A000", "25006")
        return {"refused": f"{text}; {_READ_ONLY}." if barred else f"{text}."}
    finally:
        timer.cancel()
        conn.close()  # with no commit


def sqrt(value: float | None) -> float | None:
    """SQL's `sqrt`, which the view `summary` needs and some builds of SQLite leave out."""
    return None if value is None or value < 0 else math.sqrt(value)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _collect(
    columns: list[str], cursor: Iterable[Sequence[Any]], request: QueryRequest
) -> QueryReply:
    rows: list[list[Any]] = []
    size = 0
    for stored in cursor:
        row = [_as_json(value) for value in stored]
        size += len(json.dumps(row))
        if size > request.size and not rows:
            return {"large": True}
        if len(rows) == request.rows or size > request.size:
            return {"columns": columns, "rows": rows, "truncated": True}
        rows.append(row)
    return {"columns": columns, "rows": rows, "truncated": False}


def _as_json(value: Any) -> Any:
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, Decimal) and value.as_tuple().exponent == 0 and abs(value) < 2**63:
        return int(value)  # PostgreSQL's sum of big integers
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, dict | list):  # JSON is text on SQLite, so it is text here too
        return json.dumps(value, default=str)
    return value.hex() if isinstance(value, bytes) else str(value)


def main() -> None:
    request = QueryRequest(**json.load(sys.stdin))
    with suppress(ValueError, OSError):  # a lower limit is set already, or this is macOS
        resource.setrlimit(resource.RLIMIT_DATA, (request.memory, request.memory))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    try:
        reply = (on_sqlite if sys.argv[1] == "sqlite" else on_postgresql)(request)
    except MemoryError:
        reply = {"large": True}
    signal.setitimer(signal.ITIMER_REAL, 0)
    sys.stdout.write(json.dumps(reply))


if __name__ == "__main__":
    main()
