"""Users' SQL. The database, not a pattern, keeps it read-only."""

import json
import signal
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from stabgap.errors import SpecError
from stabgap_service.db import query_process
from stabgap_service.db.database import Database, libpq_url
from stabgap_service.db.reader import HOW_TO, reader_url
from stabgap_service.errors import SetupError
from stabgap_service.tables import READABLE, metadata


@dataclass(frozen=True)
class Answer:
    columns: list[str]
    rows: list[list[Any]]
    truncated: bool


def run_query(database: Database, query: str) -> Answer:
    settings = database.settings
    if "\0" in query:  # libpq would run only what comes before it
        raise SpecError("query", "it holds a NUL character; remove it.")
    request = query_process.Request(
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
        raise SetupError(f"{reply['setup']}; {HOW_TO}")
    if "refused" in reply:
        raise SpecError("query", reply["refused"])
    if "late" in reply:
        raise SpecError("query", f"stopped at the deadline of {request.seconds:g} s; narrow it.")
    if "large" in reply:
        raise SpecError(
            "query",
            f"its values are too large for an answer of {request.size:,} bytes; select less.",
        )
    return Answer(**reply)


def _ask(backend: str, request: query_process.Request) -> query_process.Reply:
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
