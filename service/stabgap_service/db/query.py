"""Users' SQL, and the PostgreSQL login under which it runs.

The database itself keeps a query read-only. `query_process.py` runs it, under a deadline.
"""

import json
import signal
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from sqlalchemy import URL

from stabgap.errors import SpecError
from stabgap_service.db import query_process
from stabgap_service.db.database import Database, libpq_url, parse_url
from stabgap_service.errors import SetupError
from stabgap_service.settings import Settings
from stabgap_service.tables import READABLE, metadata

_HOW_TO = (
    "set STABGAP_SQL_URL to postgresql://NEW_USER:PASSWORD@HOST/DATABASE and run "
    "`stabgap db upgrade`, which creates that login with the right to select the result tables."
)
_BRIEFLY = {"connect_timeout": "5"}


@dataclass(frozen=True)
class QueryResult:
    columns: list[str]
    rows: list[list[Any]]
    truncated: bool


def run_query(database: Database, query: str) -> QueryResult:
    """Run one SELECT within the limits of the settings. A bad query raises `SpecError`."""
    settings = database.settings
    if "\0" in query:  # libpq would run only what comes before it
        raise SpecError("query", "it holds a NUL character; remove it.")
    request = query_process.QueryRequest(
        query,
        address=str(database.file) if database.is_sqlite else libpq_url(reader_url(settings)),
        schema=None if database.is_sqlite else database.schema,
        hidden=sorted(set(metadata.tables) - set(READABLE)),
        seconds=settings.sql_seconds,
        rows=settings.sql_rows,
        size=settings.sql_bytes,
        memory=(256 << 20) + 16 * settings.sql_bytes,
    )
    reply = _ask(database.url.get_backend_name(), request)
    if "setup" in reply:
        raise SetupError(f"{reply['setup']}; {_HOW_TO}")
    if "refused" in reply:
        raise SpecError("query", reply["refused"])
    if "late" in reply:
        raise SpecError("query", f"stopped at the deadline of {request.seconds:g} s; narrow it.")
    if "large" in reply:
        raise SpecError(
            "query",
            f"its values are too large for an answer of {request.size:,} bytes; select less.",
        )
    return QueryResult(**reply)


def _ask(backend: str, request: query_process.QueryRequest) -> query_process.QueryReply:
    # -P keeps the script's folder off the path; SQLite needs no site-packages either.
    flags = ["-P", "-S"] if backend == "sqlite" else ["-P"]
    done = subprocess.run(
        [sys.executable, *flags, query_process.__file__, backend],
        input=json.dumps(vars(request)).encode(),
        capture_output=True,
    )
    if done.returncode == -signal.SIGALRM:
        return {"late": True}
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise SetupError(f"the query's process failed: {cause or f'status {done.returncode}'}")
    return dict(json.loads(done.stdout))


def create_reader(database: Database) -> str:
    """Grant the tables to the login in STABGAP_SQL_URL, first making it if it cannot connect."""
    import psycopg
    from psycopg import sql

    url = reader_url(database.settings)
    if not url.username or url.username == database.url.username:
        raise SetupError(f"SQL needs a login of its own: {_HOW_TO}")
    role, schema = sql.Identifier(url.username), sql.Identifier(database.schema)
    try:
        with psycopg.connect(libpq_url(database.url)) as conn:
            found = conn.execute("SELECT 1 FROM pg_roles WHERE rolname = %s", [url.username])
            connects, password = _try_login(url, exists=(exists := bool(found.fetchone())))
            if not connects:
                verb = sql.SQL("ALTER" if exists else "CREATE")
                conn.execute(sql.SQL("{} ROLE {} LOGIN").format(verb, role))
            if password and not connects:
                # Hashed here, so that the server's log cannot hold the password.
                secret = conn.pgconn.encrypt_password(password, url.username.encode()).decode()
                conn.execute(sql.SQL("ALTER ROLE {} PASSWORD {}").format(role, secret))
            names = sql.SQL(", ").join(map(sql.Identifier, READABLE))
            conn.execute(sql.SQL("GRANT SELECT ON {} TO {}").format(names, role))
            # Only a schema's owner can; anyone else gets a warning, and no error.
            conn.execute(sql.SQL("GRANT USAGE ON SCHEMA {} TO {}").format(schema, role))
            asked = [url.username, database.schema]
            usable = conn.execute("SELECT has_schema_privilege(%s, %s, 'USAGE')", asked).fetchall()
    except psycopg.errors.InsufficientPrivilege:
        raise SetupError(
            f"the login {url.username} cannot connect, and {database.url.username} may not create "
            f"or change logins. Check STABGAP_SQL_URL, or ask an administrator to run `CREATE ROLE "
            f"{role.as_string()} LOGIN PASSWORD '...'`; then run `stabgap db upgrade` again."
        ) from None
    except psycopg.Error as error:
        cause = query_process.first_line(error)
        raise SetupError(f"cannot create the login {url.username}: {cause}") from None
    if not usable[0][0]:
        raise SetupError(
            f"the login {url.username} may not use the tables' schema. Ask its owner to run "
            f"`GRANT USAGE ON SCHEMA {schema.as_string()} TO {role.as_string()}`."
        )
    return url.username


def _try_login(url: URL, *, exists: bool) -> tuple[bool, bytes]:
    """Return whether the login connects, and its password, which may be from .pgpass."""
    from psycopg.pq import ConnStatus, PGconn

    # After a failed login PgBouncer turns the next away for a while, so a hopeless one stops short.
    begin = PGconn.connect if exists else PGconn.connect_start
    tried = begin(libpq_url(url.update_query_dict(_BRIEFLY)).encode())
    answer = tried.status == ConnStatus.OK, tried.password
    tried.finish()
    return answer


def reader_url(settings: Settings) -> URL:
    if settings.sql_url is None:
        raise SetupError(f"on PostgreSQL, SQL needs a login of its own: {_HOW_TO}")
    return parse_url(settings.sql_url.get_secret_value(), settings, "STABGAP_SQL_URL")
