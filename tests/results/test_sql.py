import json
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pandas as pd
import pytest
from pydantic import SecretStr
from sqlalchemy import text

from results.written import add_experiment
from stabgap import Client, SpecError
from stabgap_api.server import serving
from stabgap_service.db.database import Database
from stabgap_service.db.query import create_reader, run_query
from stabgap_service.db.schema import open_database
from stabgap_service.errors import SetupError
from stabgap_service.settings import Settings
from support.processes import BIN, clean_environment, until
from support.runs import Gate

FOREVER = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n"
WRITES = [
    "DELETE FROM experiments",
    "UPDATE experiments SET name = 'changed'",
    "INSERT INTO experiments (name, tags, spec, created_at) SELECT name, tags, spec, created_at "
    "FROM experiments",
    "DELETE FROM experiments RETURNING id",
    "WITH gone AS (DELETE FROM experiments RETURNING id) SELECT * FROM gone",
    "SELECT 1; DELETE FROM experiments",
    "SELECT 1; COMMIT; DELETE FROM experiments",
    "DROP VIEW summary",
    "CREATE TABLE mine (a int)",
    "CREATE TEMP TABLE mine (a int)",
    "SELECT * INTO mine FROM experiments",
    "SELECT * FROM experiments FOR UPDATE",
    "BEGIN",
    "ANALYZE",
    "VACUUM",
]
REFUSED = {
    "sqlite": [
        "ATTACH '{other}' AS other",
        "ATTACH '{new}' AS other",
        "VACUUM INTO '{new}'",
        "SELECT readfile('{secret}')",
        "SELECT writefile('{new}', 'x')",
        "SELECT load_extension('{secret}')",
        "PRAGMA journal_mode = DELETE",
        "PRAGMA writable_schema = ON",
        "PRAGMA wal_checkpoint(TRUNCATE)",
    ],
    "postgresql": [
        "SELECT pg_read_file('{secret}')",
        "SELECT pg_ls_dir('{folder}')",
        "SELECT lo_import('{secret}')",
        "COPY experiments TO '{new}'",
        "COPY (SELECT 1) TO PROGRAM 'touch {new}'",
        "SELECT nextval('runs_id_seq')",
        "SET statement_timeout = 0",
        "ALTER ROLE CURRENT_USER SET statement_timeout = 0",
        "ALTER SYSTEM SET fsync = off",
        "DO $$ BEGIN NULL; END $$",
        "SELECT set_config('transaction_read_only', 'off', false)",
        "SELECT set_config('role', 'stabgap', false)",
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
        "WHERE usename = 'stabgap' AND datname = current_database()",
    ],
}
ENDLESS = {
    # The second is one call of one function, which no progress handler could interrupt.
    "sqlite": "SELECT instr(hex(zeroblob(20000000)), hex(zeroblob(10000000)) || '1')",
    "postgresql": "SELECT pg_sleep(CASE set_config('statement_timeout', '0', false) "
    "WHEN '0' THEN i - 1 END) FROM generate_series(1, 10000) AS i",
}
TEXT = {"sqlite": "hex(zeroblob({} / 2))", "postgresql": "repeat('0', {})"}


def kind(database):
    return database.url.get_backend_name()


def with_settings(database, **changed):
    other = Database(database.settings.model_copy(update=changed))
    other.engine.dispose()
    return other


@pytest.fixture
def readable(database):
    if not database.is_sqlite:
        create_reader(database)
    with database.write() as conn:
        add_experiment(conn, "kept")
    return database


def test_values_arrive_alike_from_both_databases(readable):
    answer = run_query(
        readable,
        """SELECT name, tags, 0.25 AS share, NULL AS unknown, sum(CAST(id AS bigint)) OVER () AS n,
                  '100% é; --' AS words, created_at FROM experiments; -- a comment""",
    )
    assert answer.columns == ["name", "tags", "share", "unknown", "n", "words", "created_at"]
    assert json.dumps(answer.rows[0][:-1]) == json.dumps(
        ["kept", "[]", 0.25, None, 1, "100% é; --"]
    )
    assert answer.rows[0][-1].startswith("2025-01-01 00:00:00")
    assert not answer.truncated


def test_writes_files_and_settings_are_refused(readable, tmp_path):
    files = {name: tmp_path / name for name in ("other", "new", "secret")} | {"folder": tmp_path}
    files["secret"].write_text("secret")
    with closing(sqlite3.connect(files["other"])) as other:
        other.execute("CREATE TABLE private (a)")
    internal = [f"SELECT * FROM {name}" for name in ("service", "SERVICE", "events")]

    for query in [*WRITES, *REFUSED[kind(readable)], *internal]:
        with pytest.raises(SpecError) as refusal:
            run_query(readable, query.format(**files))
        assert "deadline" not in str(refusal.value), query
        if "{secret}" in query and not readable.is_sqlite:  # and not for the file's own mode
            assert "permission denied for function" in str(refusal.value)

    assert run_query(readable, "SELECT name FROM experiments").rows == [["kept"]]
    assert run_query(readable, "SELECT count(*) FROM summary").rows == [[0]]
    assert not files["new"].exists()


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("SELECT nmae FROM experiments", "nmae"),
        ("-- nothing", "only one SELECT"),
        ("DELETE FROM runs", "only one SELECT"),
        ("SELECT 1\0 and more", "NUL"),
    ],
)
def test_a_bad_query_is_told_why(readable, query, words):
    with pytest.raises(SpecError, match=words):
        run_query(readable, query)


def test_an_endless_query_is_stopped_and_leaves_nothing_running(readable):
    hasty = with_settings(readable, sql_seconds=0.5)
    for query in (FOREVER, ENDLESS[kind(readable)]):
        with pytest.raises(SpecError, match=r"stopped at the deadline of 0\.5 s"):
            run_query(hasty, query)
    if not readable.is_sqlite:

        def sessions():
            ours = "datname = current_database() AND usename LIKE '%reader'"
            with readable.read() as conn:
                return conn.scalar(text(f"SELECT count(*) FROM pg_stat_activity WHERE {ours}"))

        until(lambda: not sessions(), "the query's backend to end")


def test_answers_are_cut_at_the_caps(readable):
    def numbers(n, value="i"):
        recursion = f"n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {n})"
        return f"WITH RECURSIVE {recursion} SELECT {value} FROM n"

    capped = with_settings(readable, sql_rows=50, sql_bytes=10_000)
    exact, endless = run_query(capped, numbers(50)), run_query(capped, numbers(10**9))
    wide = run_query(capped, numbers(50, TEXT[kind(readable)].format(3000)))

    assert (len(exact.rows), exact.truncated) == (50, False)
    assert (endless.rows, endless.truncated) == (exact.rows, True)
    assert (len(wide.rows), wide.truncated) == (3, True)


def test_huge_values_are_refused(readable):
    capped = with_settings(readable, sql_bytes=10_000, sql_seconds=120)
    value = TEXT[kind(readable)].format
    many = ", ".join([value(f"30000000 + {n} * id") for n in range(10)])
    for values in (value(20_000), value(300_000_000), many):
        with pytest.raises(SpecError, match="too large for an answer of 10,000 bytes"):
            run_query(capped, f"SELECT {values} FROM experiments")


@pytest.mark.parametrize("backend", ["postgresql"], indirect=True)
def test_postgresql_needs_a_login_that_only_selects(database):
    owner = SecretStr(database.url.render_as_string(hide_password=False))
    for asking, words in [
        (with_settings(database, sql_url=None), "needs a login of its own"),
        (database, "cannot connect"),  # it is named, but not made yet
        (with_settings(database, sql_url=owner), "can do more than select"),
    ]:
        with pytest.raises(SetupError, match=f"{words}.*STABGAP_SQL_URL.*stabgap db upgrade"):
            run_query(asking, "SELECT 1")


def test_training_goes_on_beside_refused_and_endless_queries(service, tmp_path):
    def ask(query):
        return service.http.post("/v1/sql", json={"query": query})

    gate = Gate(tmp_path)
    run, _ = gate.hold(service)
    try:
        assert ask(f"DELETE FROM runs WHERE id = {run}").status_code == 422
    finally:
        gate.open()
    # It reads a table that training writes, for as long as it is let.
    reading = FOREVER.replace("SELECT 1", "SELECT count(*) FROM metrics")
    with ThreadPoolExecutor(2) as pool:
        while True:
            stopped = list(pool.map(ask, [reading, ENDLESS[kind(service.database)]]))
            assert all("deadline of 2 s" in response.json()["detail"] for response in stopped)
            if (found := service.client.run(run))["status"] != "running":
                break
    assert (found["status"], found["attempt"]) == ("succeeded", 1)


def test_the_read_token_may_query_and_no_token_may_not(sqlite_service):
    with Client(sqlite_service.url, sqlite_service.read_token) as reader:
        assert reader.sql("SELECT 7 AS n").n[0] == 7
    headers = {"Authorization": "Bearer wrong"}
    refused = sqlite_service.http.post("/v1/sql", json={"query": "SELECT 1"}, headers=headers)
    assert refused.status_code == 401


def test_the_command_gives_every_format(service, study, tmp_path):
    query = f"""SELECT run_id, variant, acc, CASE WHEN seed > 0 THEN seed END AS gaps FROM results
                WHERE experiment_id = {study["id"]} AND classifier = 'nmc' ORDER BY run_id"""
    expected = pd.DataFrame(service.rows(query))

    assert service.cli("sql", query, "-o", tmp_path / "a.parquet").returncode == 0
    assert service.cli("sql", "-", "-o", tmp_path / "a.csv", input=query).returncode == 0
    answer = json.loads(service.cli("sql", query, "--json").stdout)
    lines = service.cli("sql", query).stdout.splitlines()

    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "a.parquet"), expected)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "a.csv"), expected)
    pd.testing.assert_frame_equal(pd.DataFrame(answer["rows"], columns=answer["columns"]), expected)
    assert lines[0].split() == list(expected.columns)
    assert lines[2].split() == [str(expected.run_id[0]), "replay", str(expected.acc[0])]


COUNTING = FOREVER.replace("max(i)", "i")


def test_the_command_writes_all_rows_or_nothing(tmp_path):
    def ask(query):
        command = [BIN / "stabgap", "sql", query, "-o", tmp_path / "a.csv"]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    open_database(Settings(home=tmp_path)).engine.dispose()
    env = clean_environment() | {"STABGAP_HOME": str(tmp_path), "STABGAP_SQL_ROWS": "3"}
    refused = ask(COUNTING)
    assert refused.returncode == 1 and "limit of 3 rows" in refused.stderr
    assert not (tmp_path / "a.csv").exists()
    assert ask(f"{COUNTING} LIMIT 3").returncode == 0
    assert (tmp_path / "a.csv").read_text().split() == ["i", "1", "2", "3"]


@pytest.mark.parametrize("cap", [{"sql_rows": 3}, {"sql_bytes": 1024}], ids=["rows", "bytes"])
def test_an_answer_past_a_cap_is_refused_unless_a_preview_was_asked_for(tmp_path, cap):
    with (
        serving(Settings(home=tmp_path, **cap), dispatch=False, quiet=True) as running,
        Client(running.url, running.token) as client,
    ):
        with pytest.raises(SpecError, match="STABGAP_SQL_ROWS and STABGAP_SQL_BYTES"):
            client.sql(COUNTING)
        ask = partial(client.request, "POST", "/v1/sql", json={"query": COUNTING})
        for preview in (False, True):
            with pytest.raises(SpecError, match="limit of"):
                ask(params={"format": "csv", "preview": preview})
        first = ask(params={"preview": True}).json()
    assert first["truncated"] and first["rows"][:3] == [[1], [2], [3]]


def test_the_command_keeps_text_as_text(sqlite_service):
    odd = "SELECT '=1+1' AS a, char(27) || '[2J[red]' AS b"
    assert sqlite_service.cli("sql", odd).stdout.split()[-2:] == ["=1+1", r"\x1b[2J[red]"]
    assert "\n'=1+1," in sqlite_service.cli("sql", odd, "-f", "csv").stdout
    refused = sqlite_service.cli("sql", "DROP TABLE runs")
    assert (refused.returncode, "only one SELECT" in refused.stderr) == (1, True)
