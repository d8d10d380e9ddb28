"""Runs that format 0002 stored as paused, halved or unfinished have those states, and go on."""

import json
from pathlib import Path

import pytest
from sqlalchemy import inspect, select, text

from formats.contents import contents
from formats.test_formats import restore
from stabgap_service import tables
from stabgap_service.db.database import Database
from stabgap_service.db.schema import open_database
from stabgap_service.settings import Settings
from support.events import rows, submit
from support.local_api import api

STORED = Path(__file__).with_name("0002-states")
STATUSES = ["paused", "queued", "halved", "halved", "succeeded", "succeeded", "incomplete"]
LOSSES = "SELECT value FROM losses WHERE run_id = 1 ORDER BY task, epoch, term"


@pytest.fixture
def restored(backend, tmp_path):
    return restore(STORED, backend, tmp_path)


@pytest.fixture
def old(restored, tmp_path):
    """The copy, before its upgrade."""
    database = Database(Settings(home=tmp_path, **restored))
    yield database
    database.engine.dispose()


def recorded(database):
    return json.loads((STORED / f"{database.url.get_backend_name()}.json").read_text())


def test_only_the_states_change(old):
    before = recorded(old)["tables"]
    # These columns spelled the states. Every other one must be as it was.
    spelling = {"runs": {"status", "not_before"}, "events": {"data"}}
    kept = {
        name: {"columns": ", ".join(c for c in table["columns"].split(", ") if c not in changed)}
        for name, table in before.items()
        for changed in [spelling.get(name, ())]
    }
    expected = contents(old, like=kept)
    assert contents(old, like=before) == before and before["cka"]["rows"]
    others = select(tables.events).where(tables.events.c.kind != "status").order_by("run_id", "id")
    with old.read() as conn:
        events = conn.execute(others).all()

    database = open_database(old.settings)

    assert contents(database, like=kept) == expected
    with database.read() as conn:
        assert conn.execute(others).all() == events
    runs = rows(database, tables.runs)
    assert [run.status for run in runs] == STATUSES
    assert [run.halving_group for run in runs] == ["tuned"] * 4 + ["plain", None, None]
    assert {run.not_before for run in runs} == {0}
    for run in runs:
        told = rows(database, tables.events, run_id=run.id, kind="status")
        assert told[-1].data["status"] == run.status
    assert {row.spec_format for row in rows(database, tables.experiments)} == {1}


def test_an_upgraded_cka_outlives_its_reference(old):
    database = open_database(old.settings)
    before = rows(database, tables.cka)
    with api(database.settings) as http:
        listed = http.get("/v1/experiments").json()["items"]
        assert [item["status"] for item in listed] == ["incomplete", "succeeded", "queued"]
        http.delete("/v1/experiments/1").raise_for_status()
    assert rows(database, tables.cka) == before != []


def test_an_upgrade_keeps_a_users_view_and_gives_no_id_twice(old):
    with old.write() as conn:
        conn.execute(text("CREATE VIEW mine AS SELECT id, status FROM runs"))
        conn.execute(text("DELETE FROM experiments WHERE id = 3"))
    database = open_database(old.settings)
    assert submit(database) == [8]
    with database.read() as conn:
        assert conn.scalar(text("SELECT count(*) FROM mine WHERE status = 'halved'")) == 2
        checks = {check["name"] for check in inspect(conn).get_check_constraints("runs")}
    assert checks == {"ck_runs_status", "ck_runs_fence"}


def test_an_upgrade_keeps_a_users_indexes_and_triggers(tmp_path):
    old = Database(Settings(home=tmp_path, **restore(STORED, {}, tmp_path)))
    added = {
        "CREATE INDEX \"my index\" ON runs (json_extract(spec, '$.training.lr'))",
        "CREATE TRIGGER mine BEFORE DELETE ON Runs BEGIN SELECT raise(ABORT, 'no: 100%'); END",
    }
    with old.write() as conn:
        for statement in added:
            conn.exec_driver_sql(statement)
    with open_database(old.settings).read() as conn:
        assert added < set(conn.scalars(text("SELECT sql FROM sqlite_master")))


@pytest.mark.slow
def test_the_paused_run_goes_on_to_the_rows_that_it_would_have_had(restored, start_service):
    service = start_service(**restored)
    ended = service.client.wait(1, timeout=500)
    assert [run["status"] for run in ended["runs"]] == ["succeeded", *["halved"] * 3, "succeeded"]
    expected = recorded(service.database)["losses_of_the_paused_run_at_its_end"]
    # Another kind of CPU rounds differently.
    assert [row["value"] for row in service.rows(LOSSES)] == pytest.approx(expected, rel=1e-3)
