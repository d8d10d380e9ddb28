"""`stabgap train`, and what its folders give once they are imported."""

import re
import signal
import subprocess
from collections import defaultdict
from contextlib import closing
from functools import cache

import pytest

import stabgap
from run_folders.commands import RESULTS, SPEC, command, comparable, events_of, write_spec
from stabgap.resolve.catalog import require_plugins
from stabgap.runs.folder import RunFolder, read
from stabgap.runs.schema import folder_name
from support.processes import BIN, clean_environment
from support.runs import Gate, stored, tiny, undisturbed
from support.service import PLUGIN


@cache
def rows_of_train():
    rows = defaultdict(list)
    for event in stabgap.train(SPEC):
        for name, more in event.data.items() if event.kind in ("evaluation", "losses") else ():
            rows[name] += more
    return {name: comparable(rows[name]) for name in RESULTS}


@pytest.fixture
def gate(tmp_path):
    require_plugins([str(PLUGIN)])
    return Gate(tmp_path, then="raise")


def test_train_then_import_gives_the_rows_and_weights_of_stabgap_train(site, trained):
    run_id = site.imported(trained)["run_id"]
    assert all(rows_of_train().values())
    assert site.tables(run_id, RESULTS) == rows_of_train()
    exported = site.client.request("GET", f"/v1/runs/{run_id}/export").content
    assert exported == next(trained.glob("weights-task3-*")).read_bytes()


def test_a_finished_folder_keeps_its_weights_and_no_checkpoint(trained):
    kinds = sorted(file.name.rpartition("-")[0] for file in trained.glob("*.safetensors"))
    assert kinds == ["weights-task1", "weights-task2", "weights-task3"]


def test_a_failure_shows_its_traceback_and_the_same_command_resumes_exactly(site, gate, tmp_path):
    words = ("train", write_spec(tmp_path, gate.spec), "--out", tmp_path / "runs")
    said = command(*words, status=1)
    assert "gated.py" in said and "it failed: ValueError: the gate is shut" in said
    failed = site.imported(tmp_path / "runs")
    assert "gated.py" in site.client.run(failed["run_id"])["traceback"]
    assert (failed["outcome"], failed["status"]) == ("added", "failed")

    gate.open()
    # With the newest checkpoint damaged, an epoch's rows are written twice and must roll back.
    (
        tmp_path / "runs/default-seed0" / read(tmp_path / "runs/default-seed0").state.checkpoints[0]
    ).unlink()
    assert "Resumed from epoch 1 of task 2" in command(*words)
    assert site.imported(tmp_path / "runs") == failed | {
        "outcome": "updated",
        "status": "succeeded",
    }
    assert stored(site, failed["run_id"]) == undisturbed(gate.spec)
    run = site.client.run(failed["run_id"])
    assert [attempt["outcome"] for attempt in run["attempts"]] == ["failed", "succeeded"]
    assert len(site.files()) == len(site.rows("SELECT * FROM artifacts")) == 3


def test_finished_runs_are_skipped_and_another_spec_is_refused(folder, tmp_path):
    words = ("train", write_spec(tmp_path, SPEC), "--out", folder.parent)
    before = events_of(folder)
    said = command(*words)
    assert "1 run had finished" in said and re.search(r"default +0 +nmc_oracle +\d", said)
    assert "1 run had finished" in command(*words, "--set", "priority=0")  # the default, stated
    said = command(*words, "--set", "training.epochs=3", "--set", "seeds=[1, 0]", status=1)
    assert "training.epochs is 2 there and 3 here" in said
    assert events_of(folder) == before and list(folder.parent.iterdir()) == [folder]


def test_a_run_that_never_started_gives_way_to_the_mended_spec(site, tmp_path):
    words = ("train", write_spec(tmp_path, tiny("scenario.tasks=1")), "--out", tmp_path / "runs")
    assert "absent" in command(*words, "--set", "data={path: absent.npz}", status=1)
    assert site.imported(tmp_path / "runs")["status"] == "failed"
    command(*words)
    assert read(tmp_path / "runs/default-seed0").finished


def test_a_job_array_forms_one_experiment_in_the_specs_order(open_site, tmp_path):
    variants = {"../z; rm": {}, "a": {"training.lr": 0.01}}
    spec = write_spec(tmp_path, tiny("scenario.tasks=2", "training.epochs=1", variants=variants))
    assert command("train", spec, "--count") == "2\n"
    assert "use 0 to 1" in command("train", spec, "--out", tmp_path, "--index", 2, status=1)
    assert "--out" in command("train", spec, status=2)
    assert "one of: cpu" in command("train", spec, "--out", tmp_path, "--device", "gpu", status=1)
    command("train", spec, "--out", tmp_path / "one", "--index", 1)
    command("train", spec, "--out", tmp_path / "two", "--index", 0)
    command("train", spec, "--out", tmp_path / "two", "--index", 0, "--set", "seeds=7")
    site = open_site("home")
    site.cli("import", tmp_path / "one", tmp_path / "two")
    runs = site.client.experiment(1)["runs"]
    assert [(r["variant"], r["seed"]) for r in runs] == [("../z; rm", 0), ("../z; rm", 7), ("a", 0)]


def test_variants_share_their_first_task(tmp_path):
    variants = {"a": {}, "b": {"method": "lwf", "training": {"epochs": 1, "batch_size": 64}}}
    spec = tiny("scenario.tasks=2", "training.epochs=1", variants=variants)
    said = command("train", write_spec(tmp_path, spec), "--out", tmp_path / "runs")
    assert "Task 1 was copied" in said
    assert sorted(path.name for path in (tmp_path / "runs").iterdir()) == ["a-seed0", "b-seed0"]


def test_a_failed_analysis_leaves_a_succeeded_run_and_is_tried_again(site, tmp_path, monkeypatch):
    def out_of_memory(*_):
        raise MemoryError("no room for the probe")

    spec = tiny("scenario.tasks=2", "training.epochs=1", analysis=["probe"], keep_weights="last")
    words = ("train", write_spec(tmp_path, spec), "--out", tmp_path / "runs")
    with monkeypatch.context() as patch:
        patch.setattr("stabgap.training.analyses.probe", out_of_memory)
        assert "it trained, but its analysis failed: MemoryError" in command(*words)
    run = site.client.run(site.imported(tmp_path / "runs")["run_id"])
    assert (run["status"], [row["status"] for row in run["analyses"]]) == ("succeeded", ["failed"])
    assert "run 1 succeeded, but its analysis failed: MemoryError" in site.cli("watch", 1)

    command(*words)
    assert site.imported(tmp_path / "runs")["outcome"] == "updated"
    assert site.rows("SELECT * FROM probes") and not site.client.run(1)["analyses"]
    assert [row["task"] for row in site.rows("SELECT task FROM artifacts")] == [2]


def test_a_folder_in_use_is_left_alone(tmp_path):
    with RunFolder(tmp_path / "runs/default-seed0"):
        said = command("train", write_spec(tmp_path, SPEC), "--out", tmp_path / "runs", status=1)
    assert "another process is writing" in said
    assert not (tmp_path / "runs/default-seed0/events.jsonl").exists()


def test_folder_names_are_safe_and_distinct():
    labels = ["er", "ER", "e r", "e/r", "..", ".", "-rf", "ü", "é", "a" * 500, "a" * 499, "x=0.1"]
    names = [folder_name(label, 0) for label in labels]
    assert len({name.lower() for name in names}) == len(labels)
    assert all(re.fullmatch(r"[a-z0-9][a-z0-9._=+-]{0,110}", name) for name in names)
    assert (names[0], names[-1]) == ("er-seed0", "x=0.1-seed0")


@pytest.mark.slow
def test_a_killed_process_resumes_exactly(open_site, tmp_path):
    gate, site = Gate(tmp_path), open_site("home")
    words = ["train", write_spec(tmp_path, gate.spec), "--out", tmp_path / "runs"]
    environment = clean_environment() | {"STABGAP_PLUGINS": str(PLUGIN)}
    with subprocess.Popen([BIN / "stabgap", *words], env=environment, cwd=tmp_path) as first:
        try:
            gate.reached()
            require_plugins([str(PLUGIN)])
            assert "another process is writing" in command(*words, status=1)
            run = site.client.run(site.imported(tmp_path / "runs")["run_id"])
        finally:
            first.send_signal(signal.SIGKILL)
    assert (run["status"], run["reason_code"]) == ("incomplete", "unfinished")
    with (tmp_path / "runs/default-seed0/events.jsonl").open("a") as events:
        events.write('{"time": "20')
    gate.open()
    command(*words)
    site.imported(tmp_path / "runs")
    assert stored(site, run["id"]) == undisturbed(gate.spec)


@pytest.mark.slow
def test_a_plugin_can_print_and_stop_at_a_breakpoint_with_no_ray_or_sql(tmp_path):
    plugin = tmp_path / "curious.py"
    plugin.write_text(
        "import sys, stabgap\n"
        "@stabgap.register('curious')\n"
        "class Curious(stabgap.Method):\n"
        "    def end_task(self, task):\n"
        "        print('loaded:', sorted({'ray', 'sqlalchemy', 'fastapi'} & set(sys.modules)))\n"
        "        breakpoint()\n"
        "        return None\n"
    )
    words = ["train", write_spec(tmp_path, tiny(method="curious")), "--out", "runs"]
    done = subprocess.run(
        [BIN / "stabgap", *words],
        input="p task.number * 1000\nquit\n",
        env=clean_environment() | {"STABGAP_PLUGINS": str(plugin)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert "loaded: []" in done.stdout and "1000" in done.stdout
    assert done.returncode == 130 and "resumes" in done.stderr
    assert read(tmp_path / "runs/default-seed0").failure is None
    assert not (tmp_path / ".stabgap").exists()


def test_a_plugin_that_fails_at_import_shows_where(tmp_path):
    (tmp_path / "broken.py").write_text("import stabgap\n1 / 0\n")
    words = ("train", write_spec(tmp_path, SPEC), "--out", tmp_path / "runs")
    said = command(*words, env={"STABGAP_PLUGINS": str(tmp_path / "broken.py")}, status=1)
    assert 'broken.py", line 2' in said


def test_the_function_writes_and_resumes_the_folder_that_the_command_does(trained, tmp_path):
    with closing(stabgap.train(SPEC, out=tmp_path)) as events:
        next(event for event in events if event.data.get("kind") == "checkpoint")
    assert "Resumed from" in command("train", write_spec(tmp_path, SPEC), "--out", tmp_path)
    from_python, from_command = read(tmp_path / "default-seed0"), read(trained)
    assert from_python.header.experiment == from_command.header.experiment
    assert from_python.state == from_command.state
    assert list(stabgap.train(SPEC, out=tmp_path)) == []
