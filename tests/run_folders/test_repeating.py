"""What repeating `train`, `import` and `bundle` must not mix up, lose or undo."""

import json
import shutil
import socket
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import numpy as np
import pytest
from sqlalchemy import text

from run_folders.commands import command, edit_header, events_of, write_events, write_spec
from stabgap import Monitor
from support.runs import tiny

FORMAT_1 = Path(__file__).with_name("format-1")
QUICK = ("scenario.tasks=2", "training.epochs=1")
PLUGIN = """
import stabgap
from stabgap.methods.finetune import Finetune

@stabgap.register("{name}")
class Edited(Finetune):
    def end_task(self, task):
        assert task.number != {fails_in}
"""


def header_of(folder):
    return json.loads((folder / "stabgap-run.json").read_text())


@pytest.fixture
def train_with_plugin(tmp_path):
    name, file = f"edited{uuid.uuid4().hex}", tmp_path / "edited.py"

    def train(*more, fails_in, out="runs", status=0):
        file.write_text(PLUGIN.format(name=name, fails_in=fails_in))
        spec = write_spec(tmp_path, tiny(*QUICK, method=name))
        words = ("train", spec, "--out", tmp_path / out, *more)
        return command(*words, env={"STABGAP_PLUGINS": str(file)}, status=status)

    return train


def test_an_edited_plugin_is_refused_naming_its_file(train_with_plugin, tmp_path, open_site):
    train_with_plugin(fails_in=8)
    assert "1 run had finished" in train_with_plugin(fails_in=8)
    for more in ((), ("--set", "seeds=[1]")):
        said = train_with_plugin(*more, fails_in=9, status=1)
        assert f"{tmp_path / 'edited.py'}, or a file" in said and "another --out" in said
    assert [path.name for path in (tmp_path / "runs").iterdir()] == ["default-seed0"]

    train_with_plugin(fails_in=9, out="again")
    site = open_site("home")
    assert "2 added" in site.cli("import", tmp_path / "runs", tmp_path / "again")
    assert len(site.rows("SELECT id FROM experiments")) == 2


def test_a_mended_plugin_goes_on_only_if_nothing_of_the_old_code_would_stay(train_with_plugin):
    train_with_plugin(fails_in=1, status=1, out="early")
    assert "Task 2 ended" in train_with_plugin(fails_in=9, out="early")
    train_with_plugin(fails_in=2, status=1, out="late")
    assert "has changed" in train_with_plugin(fails_in=9, out="late", status=1)


def test_regenerated_data_is_refused(tmp_path):
    def generate(seed):
        images = np.random.default_rng(seed).integers(0, 256, (80, 8, 8), np.uint8)
        np.savez(tmp_path / "mine.npz", x=images, y=np.arange(80) % 4)

    spec = tiny(*QUICK) | {"data": {"path": str(tmp_path / "mine.npz")}}
    words = ("train", write_spec(tmp_path, spec), "--out", tmp_path / "runs")
    generate(0)
    command(*words)
    assert "1 run had finished" in command(*words)
    generate(1)
    assert "mine.npz has changed" in command(*words, status=1)
    (tmp_path / "mine.npz").unlink()
    assert "1 run had finished" in command(*words)


def test_a_variant_and_seeds_added_to_one_out_stay_one_experiment(open_site, tmp_path):
    def train(variants, seeds, status=0):
        spec = write_spec(tmp_path, tiny(*QUICK, variants=variants, seeds=seeds))
        return command("train", spec, "--out", tmp_path / "runs", status=status)

    train({"a": {}}, [0])
    train({"a": {}, "b": {"training.lr": 0.01}}, [0, 1])
    site = open_site("home")
    site.cli("import", tmp_path / "runs")
    found = site.rows("SELECT experiment_id, variant, seed FROM runs ORDER BY variant, seed")
    assert [tuple(row.values()) for row in found] == [(1, v, s) for v in "ab" for s in (0, 1)]
    assert list(site.client.experiment(1)["spec"]["variants"]) == ["a", "b"]
    train({"a": {}, "c": {"training.lr": 0.03}}, [0])
    site.cli("import", tmp_path / "runs")
    assert list(site.client.experiment(1)["spec"]["variants"]) == ["a", "b"]
    said = train({"a": {}, "b": {"training.lr": 0.02}}, [2], status=1)
    assert "training.lr is 0.01 there and 0.02 here" in said


def test_a_variant_keeps_the_settings_that_an_earlier_release_gave_it(open_site, tmp_path):
    """In that release lwf had a memory, and a variant's `training` replaced the whole section."""
    runs = shutil.copytree(Path(__file__).with_name("older-defaults"), tmp_path / "runs")
    old = header_of(runs / "short-seed0")
    spec = write_spec(tmp_path, old["posted"])
    said = command("train", spec, "--out", runs, "--set", "seeds=[0, 5]")
    assert "Resumed from epoch 1 of task 2" in said
    assert "memory.per_class is 20 there" in said and "batch_size is 32 there and 64" in said
    assert header_of(runs / "short-seed5")["spec"] == old["spec"] | {"seeds": [5]}

    command("train", spec, "--out", tmp_path / "elsewhere", "--set", "seeds=[6]")
    site, other = open_site("home"), open_site("other")
    site.cli("import", runs, tmp_path / "elsewhere")
    memories = site.rows(
        "SELECT experiment_id, seed, memory_images FROM runs JOIN stages ON run_id = id "
        "WHERE task = 2 ORDER BY seed"
    )
    assert [tuple(row.values()) for row in memories] == [(1, 0, 200), (1, 5, 200), (2, 6, 0)]
    site.cli("bundle", 1, "--out", tmp_path / "bundle")
    other.cli("import", tmp_path / "bundle")
    query = "SELECT spec_format FROM experiments ORDER BY id"
    assert site.rows(query) == [{"spec_format": 1}, {"spec_format": 2}]
    assert other.rows(query) == [{"spec_format": 1}]


def monitor(folder, crash=False, name="mine", tasks=2):
    with suppress(MemoryError), Monitor(folder, name=name, classifiers=["head"]) as watching:
        for task in range(1, tasks + 1):
            watching.begin_task([2 * task - 2, 2 * task - 1])
            if crash and task == tasks:
                raise MemoryError
            scores, labels = np.eye(2 * task), np.arange(2 * task)
            watching.observe(step=task, task_end=True, test=(scores, labels), logits=scores)


@pytest.mark.parametrize("imported_between", [False, True])
def test_a_restarted_monitors_good_run_takes_the_crashed_ones_place(
    site, tmp_path, imported_between
):
    monitor(tmp_path / "runs/first", crash=True)
    if imported_between:
        assert site.imported(tmp_path / "runs")["status"] == "failed"
    monitor(tmp_path / "runs/second")
    monitor(tmp_path / "runs/third", crash=True)
    assert "succeeded (replaced)" in site.cli("import", tmp_path / "runs")
    good = {"uuid": header_of(tmp_path / "runs/second")["uuid"], "status": "succeeded"}
    assert site.rows("SELECT uuid, status FROM runs") == [good]
    before = site.everything()
    assert "2 superseded, 1 unchanged" in site.cli("import", tmp_path / "runs")
    assert site.everything() == before


def test_a_stored_run_never_gives_way_to_one_that_ended_fewer_tasks(site, tmp_path):
    monitor(tmp_path / "far", crash=True, tasks=4)
    site.cli("import", tmp_path / "far")
    before = site.everything()
    monitor(tmp_path / "crashed", crash=True)
    assert site.imported(tmp_path / "crashed")["outcome"] == "superseded"
    monitor(tmp_path / "short")
    assert "already has another run" in site.cli("import", tmp_path / "short", status=1)
    assert site.everything() == before
    monitor(tmp_path / "as_far", crash=True, tasks=4)
    assert site.imported(tmp_path / "as_far")["outcome"] == "replaced"
    assert site.imported(tmp_path / "far")["outcome"] == "superseded"


def test_an_earlier_monitor_that_was_closed_inside_a_task_did_not_finish(open_site, tmp_path):
    folder = shutil.copytree(FORMAT_1 / "monitor", tmp_path / "closed")
    events = events_of(folder)
    assert [event["kind"] for event in events[-3:]] == ["evaluation", "stage", "finished"]
    write_events(folder, [*events[:-3], events[-1]])
    edit_header(folder, uuid=str(uuid.uuid4()))
    site = open_site("home")
    assert site.imported(folder)["status"] == "incomplete"
    assert site.imported(FORMAT_1 / "monitor")["status"] == "succeeded"


def test_events_of_any_length_are_imported(open_site, tmp_path):
    monitor(folder := tmp_path / "long")
    lines = (folder / "events.jsonl").read_bytes().splitlines()
    # Spaces stand for the rows of `every_steps: 1`, which pass 256 MiB near step 62,000.
    with (folder / "events.jsonl").open("wb") as events:
        for line in lines:
            events.write(line + b" " * ((257 << 20) // len(lines)) + b"\n")
    try:
        assert open_site("home").imported(folder)["status"] == "succeeded"
    finally:
        shutil.rmtree(folder)


def test_a_bundle_divides_a_tasks_many_rows_among_lines(open_site, folder, tmp_path):
    events = events_of(folder)
    place = {"classifier": None, "cadence": "step", "task": 1, "epoch": 1, "name": "norm"}
    logged = [place | {"step": step, "value": 1e200} for step in range(10_001)]
    next(event for event in events if event["kind"] == "losses")["data"]["scalars"] = logged
    write_events(folder, events)
    site, other = open_site("home"), open_site("other")
    site.cli("import", folder)
    site.cli("bundle", 1, "--out", tmp_path / "bundle")
    bundled = events_of(tmp_path / "bundle/default-seed0")
    assert max(len(event["data"].get("scalars", ())) for event in bundled) == 10_000
    other.cli("import", tmp_path / "bundle")
    assert other.tables(1) == site.tables(1)


def test_stalled_uploads_block_no_import_or_bundle(open_site, trained, tmp_path):
    site = open_site("home")
    url = httpx.URL(site.env["STABGAP_URL"])
    request = (
        f"POST /v1/imports HTTP/1.1\r\nHost: {url.host}:{url.port}\r\nContent-Length: 10240\r\n"
        f"Authorization: Bearer {site.env['STABGAP_TOKEN']}\r\nExpect: 100-continue\r\n\r\n"
    )
    with ExitStack() as stalled:
        for _ in range(2):
            upload = stalled.enter_context(socket.create_connection((url.host, url.port)))
            upload.sendall(request.encode())
            assert b"100 Continue" in upload.recv(100)  # the route is waiting for the body
        assert site.imported(trained)["outcome"] == "added"
        assert "Wrote 1 run" in site.cli("bundle", 1, "--out", tmp_path / "bundle")


def test_a_folder_of_another_owners_experiment_does_not_end_the_import(open_site, tmp_path):
    site = open_site("home")
    monitor(tmp_path / "admins", crash=True, name="taken")
    site.cli("import", tmp_path / "admins")
    for name in ("taken", "unused"):
        monitor(tmp_path / "runs" / name, name=name)
    edit_header(tmp_path / "runs/taken", seed=1)
    made = site.client.request("POST", "/v1/tokens", json={"name": "guest", "role": "user"})
    env = site.env | {"STABGAP_TOKEN": made.json()["token"]}
    said = command("import", tmp_path / "runs", env=env, status=1)
    assert "may change experiment 1" in said and "1 added, 1 refused" in said


def test_a_bundle_keeps_edited_tags_and_notes(open_site, trained, tmp_path):
    site, other = open_site("home"), open_site("other")
    site.cli("import", trained)
    edits = {"name": "renamed", "tags": ["paper", "final"], "notes": "For table 2."}
    site.client.request("PATCH", "/v1/experiments/1", json=edits)
    site.cli("bundle", 1, "--out", tmp_path / "bundle")
    other.cli("import", tmp_path / "bundle")
    assert {key: other.client.experiment(1)[key] for key in edits} == edits


def test_a_bundle_keeps_halving(open_site, folder, tmp_path):
    site, other = open_site("home"), open_site("other")
    events = events_of(folder)
    first_end = next(n for n, event in enumerate(events) if event["kind"] == "stage")
    write_events(folder, events[: first_end + 1])
    site.cli("import", folder)
    with site.database.write() as conn:
        conn.execute(text("UPDATE runs SET reason_code = 'halved', reason = 'it ranked 2 of 2'"))
        conn.execute(text("UPDATE runs SET status = 'halved' WHERE status = 'incomplete'"))
    site.cli("bundle", 1, "--out", tmp_path / "bundle")
    other.cli("import", tmp_path / "bundle")
    run = other.client.run(1)
    assert (run["reason_code"], run["reason"]) == ("halved", "it ranked 2 of 2")
    assert (run["status"], other.client.experiment(1)["status"]) == ("halved", "succeeded")


@pytest.mark.parametrize(("keep", "tasks"), [("last", [3]), ("none", [])])
def test_importing_again_does_not_undo_prune(site, folder, keep, tasks):
    site.cli("import", folder)
    site.cli("prune", 1, "--keep", keep, "--yes")
    assert site.imported(folder)["outcome"] == "unchanged"
    events = events_of(folder)
    write_events(folder, [*events[:-1], events[-1] | {"time": "2999-01-01T00:00:00Z"}])
    assert site.imported(folder)["outcome"] == "updated"
    assert site.imported(folder)["outcome"] == "unchanged"
    assert site.client.run(1)["weights"] == tasks
