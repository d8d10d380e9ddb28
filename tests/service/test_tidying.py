"""Names, tags and notes, and the disk that experiments take."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from sqlalchemy import insert, text

from stabgap_service import tables
from stabgap_service.db.database import now
from stabgap_service.db.schema import open_database
from stabgap_service.errors import ConflictError
from stabgap_service.settings import Settings
from stabgap_service.store import experiments, runs
from support.events import FINISHED, claim, send, started, submit
from support.processes import until
from support.runs import tiny


def found(service, **filters):
    return [item["id"] for item in service.client.pages("/v1/experiments", **filters)]


def test_name_tags_and_notes_are_changed_and_found(service):
    made = service.client.submit(tiny("resources.cpus=99", tags=["draft", "größe"]))
    service.client.cancel(number := made["id"])
    words = ("--name", "renamed", "--tag", "kept", "--untag", "draft", "--notes", "50%\nlower")
    edited = json.loads(service.cli("edit", number, *words, "--json").stdout)
    assert [edited[key] for key in ("name", "tags", "notes")] == [
        "renamed",
        ["größe", "kept"],
        "50%\nlower",
    ]
    assert edited["spec"] == made["spec"]

    for filters in ({"tag": ["größe", "kept"]}, {"search": "röß"}, {"search": "50%"}):
        assert found(service, **filters) == [number]
    for filters in ({"tag": ["kept", "draft"]}, {"tag": ["kep"]}, {"owner": "nobody"}):
        assert found(service, **filters) == []
    path = f"/v1/experiments/{number}"
    cleared = service.http.patch(path, json={"notes": ""}).json()
    assert (cleared["name"], cleared["notes"]) == ("renamed", None)
    for bad in ({"name": ""}, {"notes": "a\0b"}, {"owner": "me"}, {"notes": "x" * 10_001}):
        assert service.http.patch(path, json=bad).status_code == 422, bad


def test_prune_frees_what_du_counts_and_keeps_every_row(service):
    made = service.finish(tiny("training.epochs=1"))
    number, run = made["id"], made["runs"][0]["id"]
    prune, rows = f"/v1/experiments/{number}/prune", service.client.metrics(run)

    def on_disk():
        folder = Path(service.database.artifact_root, f"run-{run}")
        with suppress(FileNotFoundError):  # the janitor is at work, so look again
            return sum(file.stat().st_size for file in folder.rglob("*.safetensors"))

    def counted():
        usage = service.client.pages("/v1/disk")
        return sum(item["weights_bytes"] for item in usage if item["id"] == number)

    until(lambda: on_disk() == counted(), "the checkpoints to go")
    whole, tasks = counted(), service.client.run(run)["weights"]
    freed = service.http.post(prune, json={"keep": "last"}).json()
    assert freed == {"files": len(tasks) - 1, "bytes": whole - counted()}
    until(lambda: on_disk() == counted())
    assert service.client.run(run)["weights"] == tasks[-1:]
    assert service.http.get(f"/v1/runs/{run}/export").is_success
    assert made["name"] in service.cli("du").stdout

    assert "Freed" in service.cli("prune", number, "--keep", "none", "--yes").stdout
    until(lambda: on_disk() == 0)
    assert "pruned" in service.http.get(f"/v1/runs/{run}/export").json()["detail"]
    assert service.client.metrics(run).equals(rows)


def test_prune_leaves_weights_that_an_analysis_waits_for(service):
    made = service.finish(tiny("training.epochs=1"))
    run = made["runs"][0]["id"]
    job = {"run_id": run, "kinds": ["probe"], "options": {}, "status": "queued", "priority": 0}
    job |= {"cpus": 99, "cpus_auto": False, "created_at": now()}
    with service.database.write() as conn:
        conn.execute(insert(tables.analyses).values(job))
    refusal = service.http.post(f"/v1/experiments/{made['id']}/prune", json={"keep": "none"})
    service.client.cancel(made)
    assert refusal.status_code == 409 and service.client.run(run)["weights"]


def test_an_analysis_asked_for_during_a_prune_is_refused(postgres, tmp_path):
    """SQLite has one writer at a time, so only PostgreSQL could let the two overlap."""
    database = open_database(Settings(home=tmp_path, **postgres.new_database()))
    (run,) = submit(database)
    weights = {"kind": "weights", "path": "w", "bytes": 1, "task": 1, "epoch": 1, "task_end": True}
    send(database, claim(database, run), [started(), ("artifact", weights), FINISHED])

    def analyse():
        with database.write() as conn:
            runs.queue_analysis(conn, run, ["probe"], {}, None, None)

    with ThreadPoolExecutor() as pool, database.write() as conn:
        assert experiments.prune(conn, 1, "none") == [1]
        asking = pool.submit(analyse)
        blocked = text("SELECT 1 FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))")
        until(lambda: asking.done() or conn.scalar(blocked), "the analysis to wait")
    with pytest.raises(ConflictError, match="pruned"):
        asking.result()
    database.engine.dispose()
