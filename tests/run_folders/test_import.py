"""`stabgap import` and `stabgap bundle`."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from pathlib import Path
from uuid import uuid4

import numpy as np
import pytest
from sqlalchemy import text

from run_folders.commands import (
    edit_header,
    events_of,
    write_events,
)
from stabgap import Monitor, ServiceError
from support.processes import clean_environment


def cut_after_first_task(folder):
    """The folder as it was earlier. Returns all the events."""
    events = events_of(folder)
    last = next(n for n, e in enumerate(events) if e["data"].get("kind") == "weights")
    write_events(folder, events[: last + 1])
    return events


def tar_of(folder, *more):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        archive.add(folder, ".")
        for entry in more:
            archive.addfile(entry)
    return content.getvalue()


def post(site, content, **options):
    return site.client.request("POST", "/v1/imports", content=content, **options)


def test_an_imported_run_has_a_report_and_figures_and_twice_adds_nothing(site, folder):
    assert "run 1, succeeded (added)" in site.cli("import", folder.parent)
    before = site.everything()
    assert "1 unchanged" in site.cli("import", folder.parent, folder)
    assert site.everything() == before
    assert "digits-finetune (experiment 1)" in site.cli("report", 1)
    figure = site.client.request("GET", "/v1/figures/gap", params={"experiment": 1}).json()
    assert figure["datasets"]["rows"]
    assert "Task 3 ended" in site.cli("logs", 1)
    assert "succeeded" in site.cli("show", "--run", 1)
    site.cli("delete", 1, "--yes")
    assert not site.files()


def test_an_unfinished_folder_says_so_is_never_queued_and_grows(site, folder, open_site):
    events = cut_after_first_task(folder)
    assert "run 1, incomplete (added)" in site.cli("import", folder)
    run = site.client.run(1)
    assert (run["status"], run["reason_code"]) == ("incomplete", "unfinished")
    assert "imported" in site.cli("retry", "--run", 1, status=1)
    assert "imported" in site.cli("retry", 1, status=1)
    assert site.client.run(1)["status"] == "incomplete" and len(site.files()) == 1

    write_events(folder, events)
    assert "run 1, succeeded (updated)" in site.cli("import", folder)
    at_once = open_site("other")
    at_once.cli("import", folder)
    assert (site.tables(1), site.files()) == (at_once.tables(1), at_once.files())
    cut_after_first_task(folder)
    assert "run 1, succeeded (unchanged)" in site.cli("import", folder)


def test_weights_can_be_left_out_and_added_later(open_site, folder, trained):
    site = open_site("home")
    next(folder.glob("weights-task2-*")).unlink()
    assert "--no-weights" in site.cli("import", folder, status=1)
    assert site.imported(folder, "--no-weights")["status"] == "succeeded" and not site.files()
    assert site.imported(trained)["outcome"] == "updated" and len(site.files()) == 3
    assert site.imported(folder)["outcome"] == "unchanged"


def test_a_later_copy_never_undoes_an_analysis_made_here(open_site, folder):
    site, events = open_site("home"), events_of(folder)
    site.cli("import", folder)
    site.client.request("POST", "/v1/runs/1/analyses", json={"analysis": ["probe"]})
    write_events(folder, [*events[:-1], events[-1] | {"time": "2999-01-01T00:00:00Z"}])
    assert site.imported(folder)["outcome"] == "unchanged"
    assert len(site.client.run(1)["analyses"]) == 1


def test_nor_one_of_another_run_that_was_compared_with_it(open_site, folder, tmp_path):
    site, events = open_site("home"), events_of(folder)
    header = (other := shutil.copytree(folder, tmp_path / "other")) / "stabgap-run.json"
    header.write_text(
        json.dumps(json.loads(header.read_text()) | {"seed": 9, "uuid": str(uuid4())})
    )
    for path in (folder, other):
        site.cli("import", path)
    asked = {"analysis": ["cka"], "reference_run_id": 1}
    site.client.request("POST", "/v1/runs/2/analyses", json=asked)
    write_events(folder, [*events[:-1], events[-1] | {"time": "2999-01-01T00:00:00Z"}])
    assert site.imported(folder)["outcome"] == "unchanged"
    assert len(site.client.run(2)["analyses"]) == 1


def test_imports_at_once_store_a_run_once(site, trained):
    content = tar_of(trained)
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: post(site, content).json()["outcome"], range(4)))
    assert sorted(answers) == ["added", "unchanged", "unchanged", "unchanged"]
    assert len(site.rows("SELECT id FROM runs")) == 1 and len(site.files()) == 3


def test_a_monitors_runs_form_an_experiment_with_a_report(site, tmp_path, open_site):
    for seed in range(2):
        random = np.random.default_rng(seed)
        options = {"name": "mine", "variant": "replay", "seed": seed, "classifiers": ["nmc"]}
        with Monitor(tmp_path / "runs" / str(seed), **options) as monitor:
            for task, classes in enumerate([[7, 3], [5, 1]], 1):
                monitor.begin_task(classes)
                labels = np.repeat([7, 3, 5, 1][: 2 * task], 5)
                pair = (random.normal(size=(len(labels), 8)) + 3 * np.eye(8)[labels], labels)
                rows = monitor.observe(step=task, task_end=True, test=pair, available=pair)
    site.cli("import", tmp_path / "runs")
    results = site.rows("SELECT * FROM results ORDER BY seed")
    assert [(r["experiment"], r["seed"]) for r in results] == [("mine", 0), ("mine", 1)]
    assert results[1]["acc"] == rows[0]["acc"]
    classes = site.rows("SELECT task, name FROM run_classes WHERE run_id = 1")
    assert {(c["task"], c["name"]) for c in classes} == {(1, "7"), (1, "3"), (2, "5"), (2, "1")}
    assert "NMC" in site.cli("report", 1)
    assert "unknown" in site.cli("show", "--run", 1, "--json")
    site.cli("seeds", 1, 5, status=1)

    site.cli("bundle", 1, "--out", tmp_path / "bundle")
    other = open_site("other")
    other.cli("import", tmp_path / "bundle")
    assert other.tables(2) == site.tables(2)


def change(kind, edit):
    def spoil(folder):
        events = events_of(folder)
        edit([event for event in events if event["kind"] == kind][-1]["data"])
        write_events(folder, events)

    return spoil


def rearranged(arrange):
    return lambda folder: write_events(folder, arrange(events_of(folder)))


def weights(folder):
    return next(folder.glob("weights-task3-*"))


def tear_the_middle(folder):
    lines = (folder / "events.jsonl").read_bytes().splitlines(keepends=True)
    (folder / "events.jsonl").write_bytes(b"".join([*lines[:2], lines[2][:40], *lines[3:]]))


def link_the_weights(folder):
    file = weights(folder)
    file.symlink_to(file.rename(folder.parent / "outside"))


def repeat_an_evaluation(events):
    last = max(n for n, event in enumerate(events) if event["kind"] == "evaluation")
    return [*events[: last + 1], *events[last:]]


SPOILT = {
    "line 3 of events.jsonl is not valid": tear_the_middle,
    "damaged or is not stabgap's": lambda f: (f / "stabgap-run.json").write_text(
        '{"format": 1, "u'
    ),
    "is not stabgap's (": lambda f: (f / "stabgap-run.json").write_text('{"epochs": 3}'),
    "it has no stabgap-run.json": lambda f: (f / "stabgap-run.json").unlink(),
    "cannot read events.jsonl": lambda f: (f / "events.jsonl").unlink(),
    "format 3, and this stabgap reads up to 2": lambda f: edit_header(f, format=3, more=1),
    "limit of 64 MiB": lambda f: os.truncate(f / "events.jsonl", 65 << 20),
    "passes the limit of 4,194,304": lambda f: os.truncate(f / "stabgap-run.json", 5 << 20),
    "method.name": lambda f: edit_header(f, spec={"method": {"name": 3}}),
    "may not hold NUL": lambda f: edit_header(f, variant="a\0"),
    "metrics.0.acc": change("evaluation", lambda data: data["metrics"][0].update(acc="high")),
    "finite": change("evaluation", lambda data: data["metrics"][0].update(sg=float("nan"))),
    "from 0 to 1": change("evaluation", lambda data: data["metrics"][0].update(acc=93.0)),
    "metrics.0.run_id": change("evaluation", lambda data: data["metrics"][0].update(run_id=1)),
    "data.runs": change("evaluation", lambda data: data.update(runs=[])),
    "losses.epoch is 4294967296": change("losses", lambda d: d["losses"][0].update(epoch=2**32)),
    "no NUL": change("losses", lambda data: data["losses"][0].update(term="a\0")),
    "path is '../": change("artifact", lambda data: data.update(path=f"../{data['path']}")),
    "path is '/": change("artifact", lambda data: data.update(path=f"/{data['path']}")),
    "last two checkpoints": change(
        "started", lambda data: data.update(checkpoint=f"a-{'0' * 16}.safetensors")
    ),
    "no event is called 'status'": rearranged(lambda e: [e[0] | {"kind": "status"}]),
    "must follow a `started`": rearranged(lambda events: events[1:]),
    "follows `finished`": rearranged(lambda events: events * 2),
    "holds a row twice": rearranged(repeat_an_evaluation),
    "is a link": link_the_weights,
    "has 100 bytes of its": lambda f: os.truncate(weights(f), 100),
    "does not match the hash": lambda f: weights(f).write_bytes(bytes(weights(f).stat().st_size)),
}


def test_a_bad_folder_gets_its_message_and_stores_nothing(site, trained, tmp_path):
    for number, spoil in enumerate(SPOILT.values()):
        spoil(shutil.copytree(trained, tmp_path / "runs" / f"{number:02}"))
    empty = site.everything()
    said = site.cli("import", tmp_path / "runs", status=1).splitlines()
    for number, message in enumerate(SPOILT):
        [line] = [line for line in said if f"runs/{number:02}: " in line]
        assert message in line
    assert site.everything() == empty
    assert not list(site.settings.home.glob("import-*"))


def test_a_bad_later_copy_leaves_the_stored_run_as_it_was(site, folder):
    events = cut_after_first_task(folder)
    site.cli("import", folder)
    before = site.everything()
    write_events(folder, repeat_an_evaluation(events))
    assert "holds a row twice" in site.cli("import", folder, status=1)
    assert site.everything() == before


def test_rows_are_read_only_of_a_folder_that_changes_something(open_site, folder):
    site, events = open_site("home"), events_of(folder)
    site.cli("import", folder)
    lines = (folder / "events.jsonl").read_bytes()
    (folder / "events.jsonl").write_bytes(lines.replace(b'"metrics":', b'"unread":'))
    assert site.imported(folder)["outcome"] == "unchanged"
    later = json.dumps(events[-1] | {"time": "2999-01-01T00:00:00Z"}).encode()
    damaged = (folder / "events.jsonl").read_bytes().splitlines()
    (folder / "events.jsonl").write_bytes(b"\n".join([*damaged[:-1], later, b""]))
    assert "is not valid" in site.cli("import", folder, status=1)


def test_clashes_are_refused_and_the_other_folders_go_on(open_site, folder, trained, tmp_path):
    site = open_site("home")
    site.cli("import", trained)
    edit_header(folder, variant="renamed")
    assert "it has the UUID of run 1" in site.cli("import", folder, status=1)
    edit_header(folder, uuid=str(uuid.uuid4()))
    edit_header(shutil.copytree(trained, folder.with_name("again")), uuid=str(uuid.uuid4()))
    said = site.cli("import", folder.parent, status=1)
    assert "already has another run of the variant default with seed 0" in said
    assert "1 added, 1 refused" in said
    (tmp_path / "empty").mkdir()
    assert "there is no run folder" in site.cli("import", tmp_path / "empty", status=1)
    assert "is not a folder" in site.cli("import", tmp_path / "absent", status=1)


def test_the_route_refuses_what_is_no_run_folder(open_site, trained):
    site, whole = open_site("home"), tar_of(trained)
    empty, link, huge = site.everything(), tarfile.TarInfo("events.jsonl"), tarfile.TarInfo("x")
    link.type, link.linkname, huge.size = tarfile.SYMTYPE, "stabgap-run.json", 1 << 60
    for content, status, message in [
        (b"", 422, "tar archive"),
        (b'{"name": "mine"}' * 100, 422, "tar archive"),
        (whole[: len(whole) // 2], 422, "tar archive"),
        (tar_of(trained, tarfile.TarInfo("../events.jsonl")), 422, "outside"),
        (tar_of(trained, link), 422, "not a plain file"),
        (huge.tobuf(), 413, "does not fit in the"),
    ]:
        with pytest.raises(ServiceError, match=message) as refusal:
            post(site, content)
        assert refusal.value.status == status
    assert site.everything() == empty
    assert post(site, whole).status_code == 201


def test_a_bundle_gives_the_same_rows_elsewhere_and_adds_nothing_at_home(site, open_site, tmp_path):
    site.cli("import", Path(__file__).with_name("format-1") / "default-seed0")
    # A run that an earlier release trained has no UUID, and its experiment no key.
    with site.database.write() as conn:
        conn.execute(text("UPDATE runs SET uuid = NULL, imported = false"))
        conn.execute(text("UPDATE experiments SET import_key = NULL"))
    site.cli("seeds", 1, 1)
    assert "1 queued" in site.cli("bundle", 1, "--out", tmp_path / "bundle")
    assert "exists" in site.cli("bundle", 1, "--out", tmp_path / "bundle", status=1)
    before = site.everything()
    assert "2 unchanged" in site.cli("import", tmp_path / "bundle")
    assert site.everything() == before

    other = open_site("other")
    assert "2 added" in other.cli("import", tmp_path / "bundle")
    assert site.tables(1)["cka"] and site.tables(1)["probes"]
    assert other.tables(1) == site.tables(1)
    assert other.files() == site.files()
    assert other.client.run(1)["latest"] == site.client.run(1)["latest"]
    assert [run["status"] for run in other.client.experiment(1)["runs"]] == [
        "succeeded",
        "incomplete",
    ]
    other.cli("bundle", 1, "--out", tmp_path / "again", "--no-weights")
    assert not list((tmp_path / "again").rglob("*.safetensors"))
    assert "2 unchanged" in other.cli("import", tmp_path / "again")
    assert "2 unchanged" in site.cli("import", tmp_path / "again")


def test_counts_notes_and_waits_survive_an_import_and_a_bundle(site, folder, open_site, tmp_path):
    events, notes = events_of(folder), ["48 of 48 are <b>copies</b>.", "x" * 3000, "a\0.png"]
    started = next(e["data"] for e in events if e["kind"] == "started")
    counts = [{"train_images": 5}, {"test_images": 2}, {}, {"train_images": 7, "test_images": 3}]
    named = [{"task": row["task"], "name": row["name"]} for row in started["classes"]]
    started |= {"data_notes": notes, "classes": [*map(dict.__or__, named, counts), *named[4:]]}
    for row in (e["data"]["stages"][0] for e in events if e["kind"] == "stage"):
        row["data_seconds"] = row["task"] / 4
    write_events(folder, events)
    site.cli("import", folder)
    site.cli("bundle", 1, "--out", tmp_path / "bundle")
    (other := open_site("other")).cli("import", tmp_path / "bundle")
    for place in (site, other):
        assert place.client.run(1)["attempts"][0]["data_notes"] == [*notes[:2], "a\\0.png"]
        found = place.rows("SELECT train_images, test_images FROM run_classes ORDER BY label")
        assert [tuple(row.values()) for row in found[:4]] == [
            *[(5, None), (None, 2), (None, None), (7, 3)]
        ]
        waits = place.rows("SELECT data_seconds FROM stages ORDER BY task")
        assert [row["data_seconds"] for row in waits] == [0.25, 0.5, 0.75]


def test_a_resume_from_inside_an_epoch_keeps_the_steps_before_it(site, folder, trained, open_site):
    events = events_of(folder)
    first = next(e for e in events if e["kind"] == "started")
    after, row = next(
        (n + 1, row)
        for n, e in enumerate(events)
        for row in e["data"].get("metrics", ())
        if (row["task"], row["cadence"]) == (2, "step")
    )
    path = f"checkpoint-{'0' * 16}.safetensors"
    place = {key: row[key] for key in ("task", "epoch", "step", "task_end")}
    saved = {"kind": "artifact", "data": place | {"kind": "checkpoint", "path": path, "bytes": 1}}
    again = {"kind": "started", "data": first["data"] | {"checkpoint": path}}
    lost = list(takewhile(lambda e: e["kind"] != "stage", events[after:]))
    resumed = [*events[:after], first | saved, *lost, first | again, *events[after:]]
    write_events(folder, resumed)
    site.cli("import", folder)
    (unbroken := open_site("other")).cli("import", trained)
    assert site.tables(1) == unbroken.tables(1)
    rollback = next(e for e in site.client.follow(1) if e.kind == "rollback")
    assert rollback.data == place


@pytest.mark.slow
def test_import_needs_no_service_and_loads_neither_torch_nor_ray(trained, tmp_path):
    script = (
        "import sys; from stabgap_api.cli.main import app;"
        "app(['import', sys.argv[1]], standalone_mode=False);"
        "assert not {'torch', 'ray'} & set(sys.modules)"
    )
    words = [sys.executable, "-c", script, trained]
    said = subprocess.check_output(words, cwd=tmp_path, env=clean_environment(), text=True)
    assert "1 added" in said and (tmp_path / ".stabgap/stabgap.db").exists()
