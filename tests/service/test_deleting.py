"""Deleting an experiment takes nothing from any other."""

from stabgap_service import tables
from stabgap_service.store import jobs
from support.events import FINISHED, LEADER, claim, rows, send, started, submit
from support.local_api import api

WEIGHTS = {
    "kind": "weights",
    "path": "weights",
    "task": 1,
    "epoch": 1,
    "task_end": True,
    "bytes": 1,
}


def succeeded(database):
    (run_id,) = submit(database)
    send(database, claim(database, run_id), [started(), ("artifact", WEIGHTS), FINISHED])
    return run_id


def test_a_finished_cka_outlives_its_reference_and_a_waiting_one_is_cancelled(database):
    reference, compared = succeeded(database), succeeded(database)
    against = {"reference_run_id": reference, "reference_task": 1}
    cka = against | {"task": 1, "branch": "1", "layer": "conv", "layer_index": 0, "cka": 0.5}
    with api(database.settings) as http:
        for _ in range(2):
            asked = against | {"analysis": ["cka"]}
            http.post(f"/v1/runs/{compared}/analyses", json=asked).raise_for_status()
        with database.write() as conn:
            held = jobs.claim(conn, LEADER, tables.analyses, 1, "actor", 1)
        send(database, held, [("analysis", {"cka": [cka], "stages": []}), FINISHED])

        http.delete("/v1/experiments/1").raise_for_status()

        assert [row._asdict() for row in rows(database, tables.cka)] == [cka | {"run_id": compared}]
        finished, waiting = http.get(f"/v1/runs/{compared}").json()["analyses"]
        assert (finished["status"], finished["reference_run_id"]) == ("succeeded", reference)
        assert waiting["status"] == "cancelled" and "was deleted" in waiting["reason"]
        http.delete("/v1/experiments/2").raise_for_status()
    assert rows(database, tables.cka) == rows(database, tables.analyses) == []
