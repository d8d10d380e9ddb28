"""Real HTTP, Ray and each database."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.processes import alive, until
from support.runs import Gate, stored, tiny, undisturbed


def files_of(service, run_id):
    folder = Path(service.database.artifact_root, f"run-{run_id}")
    return sorted(file.name for file in folder.rglob("*") if file.is_file())


def test_rows_arrive_while_the_run_trains(service, tmp_path):
    gate = Gate(tmp_path)
    run_id, _ = gate.hold(service)
    live = service.rows("SELECT * FROM head_vs_nmc WHERE run_id = :id AND task = 2", id=run_id)
    assert service.client.run(run_id)["status"] == "running"
    assert sorted(row["epoch"] for row in live) == [1, 2]
    assert all(0 <= row["nmc_oracle_acc"] <= 1 for row in live)
    assert not service.rows("SELECT * FROM results WHERE run_id = :id", id=run_id)

    gate.open()
    run = service.ended(run_id)
    assert [a["outcome"] for a in run["attempts"]] == ["succeeded"]
    assert stored(service, run_id) == undisturbed(gate.spec)
    until(lambda: [name[:13] for name in files_of(service, run_id)] == WEIGHTS, "the sweep")


WEIGHTS = ["weights-task1", "weights-task2", "weights-task3"]


def test_a_killed_actor_costs_no_row(service, tmp_path):
    gate = Gate(tmp_path)
    run_id, actor = gate.hold(service)
    actor.kill()
    gate.open()
    run = service.ended(run_id)
    assert [a["outcome"] for a in run["attempts"]] == ["lost", "succeeded"]
    assert "Resumed from epoch 2 of task 2." in service.logs(run_id)
    assert stored(service, run_id) == undisturbed(gate.spec)


def test_cancel_frees_the_slot_and_retry_falls_back_from_a_damaged_checkpoint(service, tmp_path):
    gate = Gate(tmp_path)
    run_id, actor = gate.hold(service)
    assert service.http.post(f"/v1/runs/{run_id}/retry").status_code == 409
    assert service.http.post(f"/v1/runs/{run_id}/cancel").json()["status"] == "cancelled"
    until(lambda: not alive(actor), "the actor's end")

    listed = service.http.get(f"/v1/runs/{run_id}/artifacts").json()
    checkpoints = [item for item in listed["items"] if item["kind"] == "checkpoint"]
    assert [(item["task"], item["epoch"]) for item in checkpoints] == [(2, 2), (2, 1)]
    newest = Path(listed["root"], checkpoints[0]["path"])
    newest.write_bytes(newest.read_bytes()[:-7])
    gate.open()
    assert service.http.post(f"/v1/runs/{run_id}/retry").is_success
    assert service.ended(run_id)["status"] == "succeeded"
    assert "Cannot use a checkpoint" in service.logs(run_id)
    assert "Resumed from epoch 1 of task 2." in service.logs(run_id)
    assert stored(service, run_id) == undisturbed(gate.spec)

    events = list(service.client.follow(run_id))
    (rollback,) = (event.data for event in events if event.kind == "rollback")
    assert rollback == {"task": 2, "epoch": 1, "task_end": False}


def test_an_error_in_the_method_is_kept_and_not_retried(sqlite_service, tmp_path):
    gate = Gate(tmp_path, then="raise")
    run = sqlite_service.ended(sqlite_service.submit(gate.spec))
    assert (run["status"], run["attempt"]) == ("failed", 1)
    assert run["reason"] == "ValueError: the gate is shut"
    assert "after_step" in run["traceback"]
    assert "after_step" in sqlite_service.cli("logs", "--run", run["id"]).stdout


def test_a_missing_folder_fails_before_the_first_step(sqlite_service):
    (run,) = sqlite_service.finish({"data": {"name": "image_folder", "path": "absent"}})["runs"]
    assert (run["status"], run["attempt"]) == ("failed", 1)
    assert "absent" in run["reason"]
    assert not sqlite_service.rows("SELECT * FROM losses WHERE run_id = :id", id=run["id"])


def test_divergence_names_task_and_step_and_keeps_earlier_rows(service):
    (run,) = service.finish(tiny("method={name: lwf, strength: 1e30}"))["runs"]
    assert run["status"] == "failed"
    assert run["reason"].startswith("diverged in task 2 at step ")
    kept = service.client.metrics(run["id"])
    assert set(kept[kept.task == 1].epoch) == {1, 2, 3, 4}


def test_views_agree_with_the_rows_and_seeds_can_be_added(service):
    experiment = service.finish(tiny(sweep={"training.lr": [0.02, 0.05]}, seeds=[0]))
    number = experiment["id"]
    more = service.http.post(f"/v1/experiments/{number}/seeds", json={"seeds": [0, 7]}).json()
    assert [(run["variant"], run["seed"]) for run in more["runs"]] == [
        (f"training.lr={lr}", seed) for seed in (0, 7) for lr in (0.02, 0.05)
    ]
    assert service.client.wait(number)["status"] == "succeeded"

    results = service.client.results(number)
    assert len(results) == 4 * 3
    for row in results.itertuples():
        scored = service.client.metrics(row.run_id)
        ends = scored[scored.task_end & (scored.classifier == row.classifier)].sort_values("task")
        assert row.acc == ends.acc.iloc[-1]
        assert row.avg_inc_acc == pytest.approx(ends.acc_pooled.mean())
    summary = service.rows("SELECT * FROM summary WHERE experiment_id = :id", id=number)
    assert len(summary) == 2 * 3
    for row in summary:
        seeds = results[
            (results.variant == row["variant"]) & (results.classifier == row["classifier"])
        ]
        assert row["n"] == 2
        assert row["acc_mean"] == pytest.approx(seeds.acc.mean())
        assert row["acc_std"] == pytest.approx(seeds.acc.std(), abs=1e-7)
    numbers = "SELECT number FROM run_params WHERE run_id = :id AND key = 'training.lr'"
    assert service.rows(numbers, id=more["runs"][0]["id"]) == [{"number": 0.02}]


def test_the_event_stream_resumes_from_its_last_id(service):
    (run,) = service.finish(tiny())["runs"]

    def read(after):
        path, header = f"/v1/runs/{run['id']}/events", {"Last-Event-ID": str(after)}
        blocks = service.http.get(path, headers=header).text.split("\r\n\r\n")
        return [dict(line.split(": ", 1) for line in b.split("\r\n")) for b in blocks if b]

    whole = read(0)
    assert [int(event["id"]) for event in whole[:-1]] == list(range(1, len(whole)))
    assert (whole[-1]["event"], json.loads(whole[-1]["data"])) == ("end", {"status": "succeeded"})
    assert read(10) == whole[10:]


def test_a_run_that_fits_no_node_says_so_and_holds_up_nothing(service):
    huge = service.submit(tiny("resources.cpus=64", priority=9))
    assert service.finish(tiny())["status"] == "succeeded"
    run = service.client.run(huge)
    assert run["status"] == "queued"
    assert run["reason"].startswith("fits no node: it needs 64 CPUs")
    assert huge in [row["id"] for row in service.http.get("/v1/cluster").json()["queue"]]
    service.client.cancel(run["experiment_id"])


def test_delete_ends_the_run_and_removes_rows_and_files(service, tmp_path):
    run_id, actor = Gate(tmp_path).hold(service)
    number = service.client.run(run_id)["experiment_id"]
    assert files_of(service, run_id)
    assert service.http.delete(f"/v1/experiments/{number}").status_code == 204
    until(lambda: not alive(actor) and not files_of(service, run_id), "the actor and its files")
    assert service.http.get(f"/v1/runs/{run_id}").status_code == 404
    for table in ("metrics", "events", "run_params", "attempts", "artifacts"):
        assert not service.rows(f"SELECT * FROM {table} WHERE run_id = :id", id=run_id)
    assert service.finish(tiny())["runs"][0]["id"] > run_id


def test_one_key_makes_one_experiment(service):
    def post(spec):
        return service.http.post("/v1/experiments", json=spec, headers={"Idempotency-Key": "once"})

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(post, [tiny()] * 4))
    assert [answer.status_code for answer in answers] == [201] * 4
    (number,) = {answer.json()["id"] for answer in answers}
    assert post(tiny(seeds=[5])).status_code == 409
    assert len(service.client.wait(number)["runs"]) == 1


def test_a_shared_first_task_outlives_the_variant_that_trained_it(sqlite_service, tmp_path):
    service, gate = sqlite_service, Gate(tmp_path)
    gate.hold(service)  # an idle service would drop the shared copy
    first = service.finish(tiny(seeds=[41]))
    service.http.delete(f"/v1/experiments/{first['id']}").raise_for_status()
    other = tiny("memory.per_class=9", seeds=[41])
    (run,) = service.finish(other)["runs"]
    gate.open()
    assert "Task 1 was copied" in service.logs(run["id"])
    assert stored(service, run["id"]) == undisturbed(other)


def test_a_finished_run_is_analysed_without_training_again(service):
    inline, plain = (
        service.finish(tiny(analysis=kinds))["runs"][0] for kinds in (["probe", "cka"], [])
    )
    done = service.cli("analyze", "--run", plain["id"], "-a", "probe,cka")
    assert done.returncode == 0, done.stderr
    assert service.client.run(plain["id"])["attempt"] == 1
    for query in (
        "SELECT task, eval_task, acc FROM probes WHERE run_id = :id ORDER BY 1, 2",
        "SELECT task, layer, cka FROM cka WHERE run_id = :id ORDER BY 1, 2",
        "SELECT probe_delta FROM results WHERE run_id = :id",
    ):
        assert service.rows(query, id=plain["id"]) == service.rows(query, id=inline["id"]) != []

    assert service.cli("analyze", "--run", plain["id"], "--against", inline["id"]).returncode == 0
    across = "SELECT cka FROM cka WHERE run_id = :id AND reference_run_id = :other AND task = 3"
    alike = [row["cka"] for row in service.rows(across, id=plain["id"], other=inline["id"])]
    assert alike and alike == pytest.approx([1] * len(alike), abs=1e-4)


def test_methods_of_every_kind_run_through_the_service(sqlite_service):
    catalog = sqlite_service.http.get("/v1/catalog").json()
    # One transformer method stands for the others, which differ in nothing that the service sees.
    left_out = {"aper", "ranpac", "dualprompt", "coda_prompt", "slca", "inflora", "fetril"}
    left_out |= {"ease", "sd_lora"}
    names = [method["name"] for method in catalog["methods"] if method["name"] not in left_out]
    variants = {name: {"method": name} for name in names}
    variants["l2p"]["model"] = {"backbone": "timm/test_vit", "pretrained": False}
    variants["l2p"]["data.size"] = 16
    spec = tiny("training.epochs=1", variants=variants)
    del spec["memory"]
    experiment = sqlite_service.finish(spec)
    assert [run["reason"] for run in experiment["runs"] if run["status"] != "succeeded"] == []
    results = sqlite_service.client.results(experiment)
    assert list(results[results.classifier == "nme"].variant) == ["icarl"]
    assert len(results[results.classifier != "nme"]) == 3 * len(names) >= 3 * 20
