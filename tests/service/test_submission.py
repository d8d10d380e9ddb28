"""What a submission stores, and what may be queued for a run that is already stored."""

import json
import logging
import signal
import sqlite3
import subprocess
import tracemalloc
from contextlib import closing

import pytest
from sqlalchemy import event, update

from stabgap import Client, SpecError
from stabgap.spec.keys import as_text, flatten
from stabgap_service import tables
from stabgap_service.db.schema import open_database
from stabgap_service.errors import ConflictError
from stabgap_service.settings import Settings
from stabgap_service.submission import Submissions
from support.events import (
    FAILED,
    FINISHED,
    checkpoint,
    claim,
    evaluation,
    rows,
    send,
    started,
    submit,
)
from support.local_api import api
from support.processes import BIN, until

VARIED = {
    "data": "digits",
    "training": {"epochs": 3},
    "evaluation": {"classifiers": ["head", {"name": "knn", "label": "near"}]},
    "variants": {"plain": {}, "fast": {"training": {"lr": 1e-7}}},
    "sweep": {"priority": [1, 2]},
}
TRAINED = ("trained", {})


def weights(task):
    return "artifact", checkpoint(1)[1] | {"kind": "weights", "path": f"w{task}", "task": task}


def with_long_names(count, seeds):
    order = [f"{n:01000}" for n in range(count)]
    return {"data": {"path": "birds"}, "scenario": {"class_order": order}, "seeds": list(seeds)}


def mark_imported(database, **more):
    with database.write() as conn:
        conn.execute(update(tables.runs).values(imported=True, **more))


def test_first_and_added_seeds_get_their_variants_spec_params_and_overrides(database):
    with api(database.settings) as http:
        dry = http.post("/v1/experiments?dry_run=true", json=VARIED | {"seeds": [7, 3, 5]}).json()
        http.post("/v1/experiments", json=VARIED | {"seeds": [7, 3]}).raise_for_status()
        http.post("/v1/experiments/1/seeds", json={"seeds": [3, 5]}).raise_for_status()
        stored = [http.get(f"/v1/runs/{n}").json() for n in range(1, 13)]

    assert [{key: run[key] for key in ("variant", "seed", "spec")} for run in stored] == dry["runs"]
    assert [run["spec"]["seeds"] for run in stored] == [[7]] * 4 + [[3]] * 4 + [[5]] * 4
    fast = {"name": "fast", "sweep": {"priority": 2}, "set": {"training.lr": 1e-7}}
    assert [run["overrides"] for run in stored[3::4]] == [fast] * 3
    written = set()
    for run in stored:
        settings = {key: value for key, value in flatten(run["spec"]).items() if key != "seeds"}
        params = rows(database, tables.run_params, run_id=run["id"])
        texts = {p.key: p.value for p in params}
        entries = texts.pop("evaluation.classifiers")
        assert json.loads(entries) == settings.pop("evaluation.classifiers")
        written.add(entries)
        assert texts == {key: None if v is None else as_text(v) for key, v in settings.items()}
        assert {p.key: p.number for p in params if p.number is not None} == {
            key: value for key, value in settings.items() if type(value) in (int, float)
        }
    assert len(written) == 1  # in one order of keys, or GROUP BY would split a variant


def test_seeds_reach_a_variant_that_is_added_while_they_are_being_checked(database, monkeypatch):
    submissions = Submissions(database, confined=False)
    number = submissions.submit({"data": "digits", "variants": {"replay": {}}}, None)
    check = submissions._check_stored

    def check_while_a_variant_arrives(*arguments):
        submissions.add_variants(number, {"lwf": {"method": "lwf"}})
        check(*arguments)

    monkeypatch.setattr(submissions, "_check_stored", check_while_a_variant_arrives)
    submissions.add_seeds(number, [1, 2])
    assert sorted((run.variant, run.seed) for run in rows(database, tables.runs)) == [
        (variant, seed) for variant in ("lwf", "replay") for seed in (0, 1, 2)
    ]


@pytest.mark.slow
def test_ctrl_c_while_run_submits_cancels_the_runs(start_service, tmp_path):
    (code := tmp_path / "code").mkdir()
    reached, gate = tmp_path / "reached", tmp_path / "gate"
    (code / "slow.py").write_text(
        f"import os, time\nopen({str(reached)!r}, 'w').close()\n"
        f"while not os.path.exists({str(gate)!r}):\n    time.sleep(0.05)\n"
        "import stabgap\n@stabgap.register('slow')\nclass Slow(stabgap.Method): ...\n"
    )
    service = start_service()
    words = [BIN / "stabgap", "run", "demo", "--code", code, "--set", "resources.cpus=99"]
    # A shell's background job ignores SIGINT, and would pass that on.
    options = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), "text": True}
    with subprocess.Popen(words, env=service.env, stderr=subprocess.PIPE, **options) as command:
        try:
            until(reached.exists, "the service to check the code")
            command.send_signal(signal.SIGINT)
            command.stderr.readline()
            gate.touch()
            command.communicate(timeout=120)
        finally:
            command.kill()
    until(lambda: service.rows("SELECT 1 FROM runs"), "the submission")
    assert command.returncode == 130
    assert service.rows("SELECT status FROM runs") == [{"status": "cancelled"}]


def test_a_plan_holds_one_spec_however_many_seeds_it_has(tmp_path):
    submissions = Submissions(open_database(Settings(home=tmp_path)), confined=False)
    spec = {"data": {"path": "x"}, "scenario": {"class_order": list(range(2000))}}
    submissions.plan(spec)
    tracemalloc.start()
    try:
        plan = submissions.plan(spec | {"seeds": list(range(1000))})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (len(plan.variants), len(plan.seeds)) == (1, 1000)
    assert peak < 4e6  # a copy for each run takes 16 MB for that list alone


def test_added_seeds_cannot_pass_the_limit_on_stored_specs(tmp_path):
    with api(Settings(home=tmp_path)) as http:
        http.post("/v1/experiments", json=with_long_names(500, [0])).raise_for_status()
        refused = http.post("/v1/experiments/1/seeds", json={"seeds": list(range(10_000))})
        assert (refused.status_code, "64 MiB" in refused.json()["detail"]) == (422, True)
        assert len(http.get("/v1/experiments/1").json()["runs"]) == 1


def test_added_variants_cannot_pass_it_either(tmp_path, monkeypatch):
    with api(Settings(home=tmp_path)) as http:
        http.post("/v1/experiments", json=with_long_names(50, range(3))).raise_for_status()
        monkeypatch.setattr("stabgap.spec.expand.MAX_STORED", 250_000)  # five of these six
        refused = http.post("/v1/experiments/1/variants", json={"variants": {"more": {}}})
        assert (refused.status_code, "limit" in refused.json()["detail"]) == (422, True)
        assert len(http.get("/v1/experiments/1").json()["runs"]) == 3


def test_the_spec_for_a_rerun_keeps_a_range_of_fractions(tmp_path):
    sweep = {"training.momentum": {"range": [0.0, 0.5]}}
    with api(Settings(home=tmp_path)) as http:
        spec = {"sweep": sweep, "tuning": {"trials": 2}, "evaluation": {"split": "validation"}}
        spec["data"] = {"name": "digits", "validation": 0.1}
        http.post("/v1/experiments", json=spec).raise_for_status()
        http.post("/v1/experiments/1/seeds", json={"seeds": [4]}).raise_for_status()
        again = http.get("/v1/experiments/1/spec")
        empty = http.get("/v1/experiments/1/report", params={"best": True, "format": "csv"})
    assert "0.0," in again.text
    assert again.json() == spec | {"name": "digits-finetune", "tags": [], "seeds": [0, 4]}
    assert empty.text.count("\n") == 1  # only the header, since no run has succeeded


def test_runs_are_stored_in_bulk(database):
    statements = []
    event.listen(database.engine, "before_cursor_execute", lambda *call: statements.append(call[2]))
    assert len(submit(database, seeds=list(range(300)))) == 300
    assert len(statements) < 30


def test_an_analysis_that_failed_after_training_is_shown_and_can_be_queued_again(database):
    (run,) = submit(database, analysis=["probe"], keep_weights="last")
    send(database, claim(database, run), [started(), weights(1), weights(2), TRAINED, FAILED])
    with api(database.settings) as http:
        (listed,) = http.get("/v1/experiments/1").json()["runs"]
        again = http.post(f"/v1/runs/{run}/analyses", json={"analysis": ["probe"]})
        after = http.get(f"/v1/runs/{run}").json()

    assert (listed["status"], listed["analysis_error"]) == ("succeeded", "a bug")
    assert (again.status_code, after["analysis_error"]) == (201, None)
    assert [
        (a["kinds"], a["status"], a["reason_code"], a["traceback"]) for a in after["analyses"]
    ] == [
        (["probe"], "failed", "error", "here"),
        (["probe"], "queued", None, None),
    ]


def test_no_training_is_queued_for_an_imported_run(database):
    submit(database)
    mark_imported(database, status="cancelled", spec={})
    with api(database.settings) as http:
        for path in ("runs/1/retry", "experiments/1/retry", "experiments/1/seeds"):
            refused = http.post(f"/v1/{path}", json={"seeds": [1]})
            assert (refused.status_code, "was imported" in refused.json()["detail"]) == (409, True)
        (run,) = http.get("/v1/runs").json()["items"]
    assert (run["status"], run["imported"]) == ("cancelled", True)


def test_an_imported_run_is_analysed_only_with_weights_and_a_spec_that_runs_here(database):
    bare, whole = submit(database, seeds=[0, 1])
    send(database, claim(database, bare), [started(), FINISHED])
    send(database, claim(database, whole), [started(), weights(1), FINISHED])
    spec = rows(database, tables.runs, id=whole)[0].spec
    with api(database.settings) as http:

        def analyse(run, spec):
            mark_imported(database, spec=spec)
            answer = http.post(f"/v1/runs/{run}/analyses", json={"analysis": ["probe"]})
            return f"{answer.status_code} {answer.json().get('detail')}"

        assert analyse(bare, {}).startswith("409 run 1 has no stored weights: it was imported")
        unknown = analyse(whole, spec | {"method": {"name": "theirs"}})
        assert unknown.startswith("409 run 2 was imported")
        assert "theirs" in unknown
        assert rows(database, tables.analyses) == []
        assert analyse(whole, spec) == "201 None"
    mark_imported(database, spec=spec | {"data": {"name": "image_folder", "path": "/elsewhere"}})
    with pytest.raises(ConflictError, match=r"was imported.*outside the data root"):
        Submissions(database, confined=True).check_analysable(whole)


def test_beyond_loopback_a_link_in_the_data_root_is_followed_and_logged(tmp_path, caplog):
    real, root, outside = tmp_path / "real", tmp_path / "root", tmp_path / "outside"
    (real / "own").mkdir(parents=True)
    outside.mkdir()
    root.symlink_to(real)
    (real / "birds").symlink_to(outside)
    database = open_database(Settings(home=tmp_path / "home", data_root=root))

    def plan(path):
        return Submissions(database, confined=True).plan({"data": {"path": str(path)}})

    with caplog.at_level(logging.WARNING, "stabgap.api"):
        assert all(plan(path) for path in ("own", root / "own", real / "own", "birds"))
    assert caplog.messages == [
        f"data.path: birds follows a link out of the data root, to {outside}"
    ]
    with pytest.raises(SpecError, match="or a link to it, under STABGAP_DATA_ROOT"):
        plan(outside)
    with pytest.raises(SpecError, match=r"holds `\.\.`"):
        plan("birds/../home")


def test_a_lasting_fault_is_shown_with_its_cause_and_only_an_outage_asks_for_a_retry(tmp_path):
    file = tmp_path / "stabgap.db"
    with (
        api(Settings(home=tmp_path, lock_seconds=0.01)) as http,
        closing(sqlite3.connect(file)) as other,
    ):
        other.execute("BEGIN IMMEDIATE")
        locked = http.post("/v1/runs/1/cancel")
        other.execute("DROP TABLE analyses")
        other.commit()
        damaged = http.post("/v1/runs/1/cancel")
    assert (locked.status_code, locked.headers["Retry-After"]) == (503, "2")
    assert (damaged.status_code, "Retry-After" in damaged.headers) == (503, False)
    assert "no such table: analyses" in damaged.json()["detail"]


def test_measured_rows_are_paged_and_filtered_by_any_label(database):
    (run,) = submit(database)
    label, key = "ridge & 'co' 100%", {"cadence": "epoch", "task": 1, "epoch": 1, "step": 1}
    metric = evaluation(1)[1]["metrics"][0]
    logged = [
        key | {"classifier": name, "name": "x", "value": 0.5} for name in (label, None, "head")
    ]
    classes = [{"classifier": label, "task": t, "class_name": "a", "acc": 1.0} for t in (1, 2)]
    data = {"metrics": [metric, metric | {"classifier": label}], "scalars": logged}
    send(
        database,
        claim(database, run),
        [started(), ("evaluation", data | {"class_metrics": classes})],
    )
    with api(database.settings) as http:

        def items(table, **asked):
            return http.get(f"/v1/runs/{run}/{table}", params=asked).json()["items"]

        assert [row["classifier"] for row in items("metrics", classifier=label)] == [label]
        assert items("metrics", classifier="unknown") == items("scalars", name="y") == []
        assert items("class_metrics", task=2) == [classes[1] | {"run_id": run}]
        with Client(str(http.base_url), database.settings.access_token()) as client:
            paged = client.pages(f"/v1/runs/{run}/scalars", limit=1)
            assert [row["classifier"] for row in paged] == [None, "head", label]
            assert list(client.scalars(run).value) == [0.5] * 3
            assert list(client.class_metrics(run).task) == [1, 2]
        assert http.get("/v1/runs/9/scalars").status_code == 404
