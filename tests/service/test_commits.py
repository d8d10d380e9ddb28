"""Whichever commit fails, and however, nothing in memory runs ahead of SQL."""

import itertools
import random
import sqlite3

import psycopg
import pytest
from sqlalchemy import exc, text

from stabgap_service import tables
from stabgap_service.db.database import describe_fault, is_lasting, is_outage
from stabgap_service.db.schema import open_database
from stabgap_service.dispatch import dispatcher
from stabgap_service.settings import Settings
from support.events import rows, submit
from support.local_pool import LocalPool, dispatch
from support.runs import stored_in, tiny, undisturbed

SPEC = tiny("training.epochs=2", "scenario.stop_after_task=2")


@pytest.fixture
def database(backend, tmp_path, monkeypatch):
    for pause in ("_OUTAGE_PAUSE_SECONDS", "_SCHEDULE_SECONDS"):
        monkeypatch.setattr(dispatcher, pause, 0)
    quick = {"retry_seconds": 0, "share_first_task": False}
    opened = open_database(Settings(home=tmp_path / "home", **quick, **backend))
    yield opened
    opened.engine.dispose()


def fault_of(database):
    if not database.is_sqlite:
        return psycopg.errors.DiskFull("no space left on device")
    error = sqlite3.OperationalError("database or disk is full")
    error.sqlite_errorcode = sqlite3.SQLITE_FULL
    return error


@pytest.mark.parametrize("lands", [False, True], ids=["before it lands", "after it lands"])
def test_each_commit_of_a_run_fails_in_turn(database, monkeypatch, lands):
    expected, dialect = undisturbed(SPEC), database.engine.dialect
    usual = dialect.do_commit
    for failing in itertools.count(1):
        (run_id,), commits = submit(database, **SPEC), itertools.count(1)

        def commit(connection, commits=commits, failing=failing):
            fails = next(commits) == failing
            if lands or not fails:
                usual(connection)
            if fails:
                raise fault_of(database)

        with monkeypatch.context() as patch:
            patch.setattr(dialect, "do_commit", commit)
            # The first actor dies, so that losing, retrying and rolling back have their turns.
            run = dispatch(database, LocalPool(random.Random(0), lives=[8]), run_id)
        assert (run.status, run.attempt) == ("succeeded", 2), failing
        assert stored_in(database, run_id) == expected, failing
        numbers = [row.id for row in rows(database, tables.events, run_id=run_id)]
        assert numbers == list(range(1, run.stream_position + 1))
        if next(commits) <= failing:
            break
    assert failing > 8


@pytest.mark.parametrize("online", [False, True], ids=["epochs", "online"])
def test_switches_and_drop_parts_are_whole_after_rollbacks(database, online):
    spec = tiny("training.epochs=2", "evaluation.first_steps=auto", "evaluation.explain=true")
    if online:  # its checkpoints lie inside the epoch
        spec["training"] |= {"online": True, "epochs": 1, "batch_size": 24}
        del spec["memory"]
    (run_id,) = submit(database, **spec)
    run = dispatch(database, LocalPool(random.Random(0), lives=[16, 6, 6]), run_id)
    assert run.status == "succeeded" and run.attempt > 2, run.reason
    stored = stored_in(database, run_id)
    assert stored == undisturbed(spec) and stored["switches"] and stored["drop_parts"]


def test_a_lasting_fault_fails_the_run_with_its_cause_and_a_retry_resumes(database):
    (run_id,) = submit(database, **SPEC)
    with database.write() as conn:
        conn.execute(text("ALTER TABLE losses RENAME TO mislaid"))
    run = dispatch(database, LocalPool(random.Random(0)), run_id)
    assert (run.status, run.reason_code) == ("failed", "error")
    assert "the database refuses its work" in run.reason and "losses" in run.reason

    with database.write() as conn:
        conn.execute(text("ALTER TABLE mislaid RENAME TO losses"))
        dispatcher.jobs.retry(conn, tables.runs.c.id == run_id)
    assert dispatch(database, LocalPool(random.Random(0)), run_id).status == "succeeded"
    assert stored_in(database, run_id) == undisturbed(SPEC)


def raised_by(database, *statements):
    with pytest.raises(exc.DBAPIError) as caught, database.write() as conn:
        conn.detach()
        for statement in statements:
            conn.exec_driver_sql(statement)
    return caught.value


def test_faults_are_told_apart_by_the_drivers_codes(database):
    if database.is_sqlite:
        big = "UPDATE service SET problem = zeroblob(1000000)"
        passing = raised_by(database, "PRAGMA max_page_count = 1", big)
        lasting = raised_by(database, "PRAGMA query_only = ON", big)
    else:
        passing = raised_by(database, "SET statement_timeout = 1", "SELECT pg_sleep(5)")
        noise = "(SELECT string_agg(md5(CAST(n AS text)), '') FROM generate_series(1, 900) n)"
        lasting = raised_by(
            database, "CREATE INDEX ON service (problem)", f"UPDATE service SET problem = {noise}"
        )
    assert type(passing) is type(lasting) is exc.OperationalError
    assert is_outage(passing) and not is_lasting(passing)
    assert is_lasting(lasting) and not is_outage(lasting)
    assert describe_fault(lasting).startswith("the database refuses its work: ")
