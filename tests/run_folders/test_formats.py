"""What a release stored still imports, resumes and leaves as a bundle."""

import json
import re
import shutil
from pathlib import Path

import pytest

import stabgap
from run_folders.commands import command, comparable, events_of, write_spec
from stabgap.runs.folder import read
from stabgap.runs.schema import FORMAT, LINE_DATA, RunHeader

TESTS = Path(__file__).parents[1]
FORMATS = sorted(Path(__file__).parent.glob("format-*"))
KEY = ("classifier", "cadence", "task", "epoch", "step")


@pytest.fixture(params=FORMATS, ids=lambda folder: folder.name)
def stored(request):
    return request.param


def test_the_present_format_is_stored_with_every_kind_of_line():
    assert FORMATS[-1].name == f"format-{FORMAT}"
    kinds = {event["kind"] for run in FORMATS[-1].iterdir() for event in events_of(run)}
    assert kinds == set(LINE_DATA)


def test_the_manual_names_every_key_and_kind():
    page = (TESTS.parent / "docs/run-folders.md").read_text()
    assert {*RunHeader.model_fields, *LINE_DATA} <= set(re.findall(r"`(\w+)`", page))


def test_stored_folders_import(stored, site):
    answers = json.loads(site.cli("import", stored, "--json"))
    statuses = {Path(answer["folder"]).name: answer["status"] for answer in answers}
    assert statuses.pop("halved", "halved") == "halved"  # format 1 cannot say so
    assert statuses == {
        "default-seed0": "succeeded",
        "default-seed1": "incomplete",
        "monitor": "succeeded",
    }
    for answer in answers:
        events = events_of(Path(answer["folder"]))
        written = [row for event in events for row in event["data"].get("metrics", ())]
        latest = {tuple(row[key] for key in KEY): row for row in written}
        assert written
        assert site.tables(answer["run_id"], ["metrics"])["metrics"] == comparable(latest.values())
    empty = [name for name, rows in site.tables(answers[0]["run_id"]).items() if not rows]
    assert empty == (["drop_parts"] if stored.name == "format-1" else [])


@pytest.mark.slow
def test_a_stored_folder_resumes_and_its_weights_load(stored, tmp_path):
    runs = shutil.copytree(stored, tmp_path / "runs")
    posted = read(runs / "default-seed1").header.posted
    said = command("train", write_spec(tmp_path, posted), "--out", runs)
    assert "1 run had finished" in said and "Resumed from epoch 1 of task 2" in said
    model = stabgap.load(next(stored.glob("default-seed0/weights-task2-*")))
    assert len(model.classes) == 10


def test_the_first_database_format_bundles(open_site, tmp_path):
    first = TESTS / "formats/0001"
    database = shutil.copy(first / "sqlite.db", tmp_path)
    artifacts = shutil.copytree(first / "artifacts", tmp_path / "artifacts")
    old = open_site("old", database_url=f"sqlite:///{database}", artifacts=str(artifacts))
    new = open_site("new")
    for number in (1, 2):
        old.cli("bundle", number, "--out", tmp_path / "bundles" / str(number))
    assert "2 added" in new.cli("import", tmp_path / "bundles")
    assert "2 unchanged" in old.cli("import", tmp_path / "bundles")
    for run_id in (1, 2):
        assert new.tables(run_id) == old.tables(run_id)
        path = f"/v1/runs/{run_id}/export"
        assert new.client.request("GET", path).content == old.client.request("GET", path).content
    # Bundles that are out in the world carry this, so it must never change.
    header = read(tmp_path / "bundles/1/default-seed0").header
    assert str(header.uuid) == "d73ee371-05e2-57a4-800e-77a79c68d066"
