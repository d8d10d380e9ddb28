"""Named tokens, owners and the queue between them."""

import json
from functools import partial

import pytest
from sqlalchemy import select

from stabgap import Client, StabgapError, stored_code
from stabgap_service import tables
from stabgap_service.reasons import Code, Reason
from stabgap_service.settings import Settings
from stabgap_service.store import leader, queue, runs
from stabgap_service.submission import Submissions
from support.events import FINISHED, LEADER, claim, send
from support.folders import monitored
from support.local_api import api
from support.runs import Gate, tiny


@pytest.fixture
def http(database):
    with api(database.settings) as client:
        yield client


def named(http, name, role="user", **rights):
    made = http.post("/v1/tokens", json={"name": name, "role": role, **rights}).raise_for_status()
    return {"Stabgap-Token": made.json()["token"]}


def test_only_its_owner_or_an_admin_changes_an_experiment(http):
    one, other, boss = named(http, "one"), named(http, "other"), named(http, "boss", "admin")
    reader = named(http, "guest", "reader")
    made = http.post("/v1/experiments", json=tiny(), headers=one).json()
    unowned = http.post("/v1/experiments", json=tiny()).json()
    assert (made["owner"], unowned["owner"]) == ("one", None)
    changes = [
        (method.upper(), path)
        for path, methods in http.get("/openapi.json").json()["paths"].items()
        for method in methods
        if method != "get" and "{id}" in path
    ]
    changes.sort(key=lambda change: change[0] == "DELETE")
    assert len(changes) >= 9

    def refused(headers, experiment, method, path):
        number = experiment["runs"][0]["id"] if "/runs/" in path else experiment["id"]
        answer = http.request(method, path.format(id=number), json={}, headers=headers)
        assert answer.status_code < 500
        return answer.status_code == 403

    for change in changes:
        assert refused(other, made, *change) and refused(reader, made, *change), change
        assert refused(one, unowned, *change), change
        assert not refused(one, made, *change) and not refused(boss, unowned, *change), change
    assert http.get("/v1/experiments", headers=reader).json()["items"] == []


def test_a_token_is_stored_hashed_and_revoking_ends_it_but_not_its_ownership(http, database):
    first = named(http, "zoë")
    assert http.get("/v1/me", headers=first).json() == {
        "name": "zoë",
        "role": "user",
        "may_send_code": False,
    }
    assert http.get("/v1/me").json() == {"name": None, "role": "admin", "may_send_code": True}
    with database.read() as conn:
        assert first["Stabgap-Token"][3:] not in str(conn.execute(select(tables.tokens)).all())
    assert http.post("/v1/tokens", json={"name": "zoë"}).status_code == 409
    assert http.post("/v1/tokens", json={"name": "x"}, headers=first).status_code == 403
    made = http.post("/v1/experiments", json=tiny(), headers=first).json()

    http.delete("/v1/tokens/zoë").raise_for_status()
    assert http.get("/v1/me", headers=first).status_code == 401
    assert http.delete("/v1/tokens/zoë").status_code == 404
    again = named(http, "zoë")
    assert http.delete(f"/v1/experiments/{made['id']}", headers=again).status_code == 204


CODE = stored_code.pack({"lab.py": b"FACTOR = 1"})


@pytest.mark.parametrize("role", ["user", "admin"])
def test_a_named_token_sends_no_code_by_default(tmp_path, role):
    with api(Settings(home=tmp_path)) as http:
        headers = named(http, "one", role)
        refused = http.post("/v1/code", content=CODE, headers=headers)
        assert refused.status_code == 403 and "--may-send-code" in refused.json()["detail"]
        stored = {"code": http.post("/v1/code", content=CODE).json()["digest"]}
        for params in (stored, stored | {"dry_run": True}):
            answer = http.post("/v1/experiments", params=params, json=tiny(), headers=headers)
            assert answer.status_code == 403
        for asking, granted, status in [(headers, "user", 403), ({}, "reader", 422)]:
            token = {"name": "more", "role": granted, "may_send_code": True}
            assert http.post("/v1/tokens", json=token, headers=asking).status_code == status


def test_only_a_token_that_may_send_code_queues_more_runs_of_stored_code(tmp_path):
    with api(Settings(home=tmp_path)) as http:
        granted = named(http, "one", may_send_code=True)
        stored = {"code": http.post("/v1/code", content=CODE, headers=granted).json()["digest"]}
        http.post("/v1/experiments", params=stored, json=tiny(), headers=granted).raise_for_status()
        http.post("/v1/runs/1/cancel", headers=granted).raise_for_status()
        http.post("/v1/runs/1/retry", headers=granted).raise_for_status()

        http.delete("/v1/tokens/one").raise_for_status()
        plain = named(http, "one")
        queueing = [f"experiments/1/{verb}" for verb in ("seeds", "variants", "retry")]
        for path in (*queueing, "runs/1/retry", "runs/1/analyses"):
            refused = http.post(f"/v1/{path}", json={}, headers=plain)
            assert "--may-send-code" in refused.json().get("detail", ""), path
        assert http.post("/v1/experiments/1/cancel", headers=plain).is_success


def test_a_named_token_names_no_data_outside_the_root_even_on_loopback(tmp_path):
    spec = {"data": {"name": "image_folder", "path": str(tmp_path / "private")}}
    with api(Settings(home=tmp_path / "home", data_root=tmp_path / "data")) as http:
        check = partial(http.post, "/v1/experiments?dry_run=true", json=spec)
        assert "outside the data root" in check(headers=named(http, "one")).text
        assert check().is_success
        assert check(headers=named(http, "other", may_send_code=True)).is_success


def test_names_that_could_mislead_are_refused_and_sql_cannot_read_tokens(service):
    for name in ("", "a b", "a\n", "..", "a/b", "-x", "x" * 65):
        assert service.http.post("/v1/tokens", json={"name": name}).status_code == 422, name
    answer = service.http.post("/v1/sql", json={"query": "SELECT * FROM tokens"})
    assert answer.status_code == 422


def test_two_people_may_choose_the_same_key(http):
    people = [named(http, "one"), named(http, "other"), {}]

    def submit(headers):
        headers = headers | {"Idempotency-Key": "job"}
        return http.post("/v1/experiments", json=tiny(), headers=headers).json()["id"]

    assert [submit(headers) for headers in people * 2] == [1, 2, 3] * 2


def test_an_empty_key_is_no_key(http):
    sent = [
        http.post("/v1/experiments", json=tiny(), headers={"Idempotency-Key": ""}) for _ in "ab"
    ]
    assert [answer.json()["id"] for answer in sent] == [1, 2]


def test_an_import_belongs_to_who_sent_it(http, tmp_path):
    def send_folder(headers, seed):
        return http.post(
            "/v1/imports", content=monitored(tmp_path / str(seed), seed), headers=headers
        )

    one, other = named(http, "one"), named(http, "other")
    assert send_folder(one, 0).status_code == 201
    assert "give yours another name" in send_folder(other, 1).json()["detail"]
    found = http.get("/v1/experiments/1").json()
    assert (found["owner"], len(found["runs"])) == ("one", 1)


def queued(database, owner, seeds, **spec):
    document = {"data": "digits", "seeds": list(range(seeds))} | spec
    number = Submissions(database, confined=False).submit(document, None, owner)
    with database.write() as conn:
        leader.hold(conn, LEADER, 3600, take_over=True)
        return [run["id"] for run in runs.page(conn, experiment_id=number)]


def line(database):
    """As the dispatcher sees it, which is also what the cluster's page shows."""
    with database.read() as conn:
        seen = [job.id for job in queue.waiting(conn, 4)][:4]
        assert seen == [run["id"] for run in runs.next_in_line(conn, 4)]
    return seen


def test_owners_take_turns_and_priority_orders_only_ones_own(database):
    many = queued(database, "one", 20, priority=9)
    few, (urgent,) = queued(database, "other", 2), queued(database, "other", 1, priority=1)
    assert line(database) == [many[0], urgent, many[1], few[0]]

    held = claim(database, many[0])
    assert line(database)[0] == urgent
    send(database, held, [FINISHED])
    assert line(database)[:2] == [urgent, many[1]]  # neither has one running, and `one` was served

    claim(database, urgent), claim(database, few[0])
    assert line(database) == [many[1], many[2], many[3], few[1]]


def test_a_reason_is_passed_down_only_its_owners_line(database):
    first, second = queued(database, "one", 2), queued(database, None, 2)
    with database.write() as conn:
        job = next(job for job in queue.waiting(conn, 1) if job.id == first[0])
        queue.explain_behind(conn, [(job, Reason(Code.NO_FREE_SLOT, "full"))])
        reasons = [runs.require(conn, run)["reason"] for run in (first[1], *second)]
    assert reasons == ["full", None, None]


@pytest.mark.slow
def test_with_one_slot_a_second_owner_is_next_behind_a_thousand(start_service, tmp_path):
    service, gate = start_service(cpus=1), Gate(tmp_path)
    tokens = [service.cli("token", "create", name).stdout.strip() for name in ("one", "other")]
    assert [
        token["name"] for token in json.loads(service.cli("token", "list", "--json").stdout)
    ] == [
        "one",
        "other",
    ]
    with Client(service.url, tokens[0]) as one, Client(service.url, tokens[1]) as other:
        try:
            held = one.submit(gate.spec)["runs"][0]["id"]
            service.run_when(held, lambda run: run["status"] == "running")
            crowd = one.submit(tiny(seeds=list(range(1000))))
            late = other.submit(tiny())["runs"][0]["id"]
        finally:
            gate.open()
        service.ended(late)
        with pytest.raises(StabgapError, match="its owner, one,"):
            other.cancel(crowd)
        one.cancel(crowd)
    begun = service.rows("SELECT run_id FROM attempts ORDER BY started_at LIMIT 2")
    assert [row["run_id"] for row in begun] == [held, late]
    assert service.cli("token", "revoke", "other").returncode == 0
    assert service.cli("token").stdout.strip() == service.token
