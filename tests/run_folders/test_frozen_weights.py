"""Weights that never change are stored once, and all that reads a run's files still finds them."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import stabgap
from run_folders.commands import command, events_of, write_events, write_spec
from stabgap import registry
from stabgap.nets.backbones.checkpoints import read_tensors
from stabgap.training.checkpoint import PROTOTYPES, FrozenFile, TensorFiles
from support.tiny_runs import Run, artifacts, attempt, messages, rows, tables, tiny

MLP = {"model.backbone": "mlp", "model.width": None, "training.checkpoint_seconds": 0}
IMAGES = torch.arange(4 * 64, dtype=torch.uint8).view(4, 8, 8).numpy()


class HeadOnly(stabgap.Method):
    """Trains the head, and the backbone up to task `until`. `lies` changes one of its tensors."""

    class Config(stabgap.Method.Config):
        until: int = 0
        lies: bool = False

    def grow(self, task):
        super().grow(task)
        self.net.frozen = task.number > self.config.until

    def trainable(self, task):
        parameters = [*self.net.extractor.parameters()]
        return self.all_but(parameters[self.config.lies :] if self.net.frozen else [])


@pytest.fixture(autouse=True)
def head_only(monkeypatch):
    copied = {kind: dict(known) for kind, known in registry._entries.items()}
    monkeypatch.setattr(registry, "_entries", copied)
    stabgap.register("head_only")(HeadOnly)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def spec_of(settings=None):
    return tiny("head_only", MLP | (settings or {}))


def trained(top, settings=None):
    command("train", write_spec(top, spec_of(settings)), "--out", top / "runs")
    return top / "runs" / "default-seed0"


def kinds(names):
    return sorted(str(name).rpartition("/")[2].partition("-")[0] for name in names)


def final_state(settings=None):
    return Run("head_only", MLP | (settings or {})).through(3).net.published_state()


def same_weights(tensors, expected):
    found = {name: tensor for name, tensor in tensors.items() if name != PROTOTYPES}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("settings", [{}, {"method.until": 1}, {"method.lies": True}])
def test_files_read_whole_and_a_resume_from_each_checkpoint_is_exact(tmp_path, settings):
    spec, files = spec_of(settings), TensorFiles(str(tmp_path))
    whole = attempt(spec, artifacts=str(tmp_path), folder="run/attempt-1")
    (frozen,), last = artifacts(whole, "frozen"), artifacts(whole, "weights")[-1]
    same_weights(files.read(last["path"])[0], expected := final_state(settings))
    assert "method.lies" in settings or last["bytes"] < 0.2 * frozen["bytes"]

    for number, saved in enumerate(artifacts(whole, "checkpoint")[:-1], 2):
        job = {"folder": f"run/attempt-{number}", "checkpoints": [saved["path"]]}
        again = attempt(spec, artifacts=str(tmp_path), **job)
        assert rows(again, "metrics") == rows(whole, "metrics")[-len(rows(again, "metrics")) :]
        assert len(artifacts(again, "frozen")) == (saved["task"] < frozen["task"])
        same_weights(files.read(artifacts(again, "weights")[-1]["path"])[0], expected)


def test_a_run_that_has_lost_its_frozen_file_says_so_and_starts_again(tmp_path):
    whole = attempt(spec_of(), artifacts=str(tmp_path))
    (tmp_path / artifacts(whole, "frozen")[0]["path"]).unlink()
    checkpoints = [artifacts(whole, "checkpoint")[-2]["path"]]
    again = attempt(spec_of(), artifacts=str(tmp_path), checkpoints=checkpoints)
    assert any("needs its run's frozen weights" in said for said in messages(again))
    assert tables(again) == tables(whole)


def test_analyses_give_the_rows_that_whole_files_give(tmp_path, monkeypatch):
    spec = spec_of({"analysis": ["cka"], "method.until": 1})
    found = rows(attempt(spec, artifacts=str(tmp_path / "once")), "cka")
    monkeypatch.setattr(FrozenFile, "due", lambda *_: None)
    assert found and found == rows(attempt(spec, artifacts=str(tmp_path / "whole")), "cka")


@pytest.mark.parametrize(
    ("keep", "left"), [("all", 3 * ["weights"]), ("last", ["weights"]), ("none", [])]
)
def test_a_finished_folder_keeps_the_frozen_file_only_with_weights(tmp_path, keep, left):
    folder = trained(tmp_path, {"keep_weights": keep})
    assert kinds(folder.glob("*.safetensors")) == ["frozen"] * bool(left) + left


def test_a_file_loads_beside_its_frozen_file_and_is_named_without_it(tmp_path):
    (file,) = trained(tmp_path).glob("weights-task3-*")
    assert len(stabgap.load(file.rename(file.with_name("mine.safetensors"))).predict(IMAGES)) == 4
    alone = shutil.copy(file.with_name("mine.safetensors"), tmp_path)
    with pytest.raises(stabgap.DataError, match=r"frozen-task1.* is missing.*Keep the two"):
        stabgap.load(alone)
    with pytest.raises(stabgap.DataError, match=r"lacks its run's frozen weights.*stabgap export"):
        read_tensors(alone)


def travels_whole(site, other, tmp_path):
    """A resumed folder, imported before and after, then bundled, imported again and exported."""
    folder = trained(tmp_path)
    events = events_of(folder)
    first = next(n for n, e in enumerate(events) if e["data"].get("kind") == "weights")
    write_events(folder, events[: first + 1])
    site.cli("import", folder)
    write_events(folder, events)
    next(folder.glob("frozen-*")).unlink()  # the service has it, so it is not sent again
    assert site.imported(folder)["outcome"] == "updated"
    site.cli("bundle", 1, "--out", tmp_path / "bundle")
    other.cli("import", tmp_path / "bundle")
    assert kinds(other.files()) == ["frozen", "weights", "weights", "weights"]

    for number, place in enumerate((site, other)):
        place.cli("export", 1, "--output", file := tmp_path / f"{number}.safetensors")
        same_weights(load_file(file), final_state())
        assert read_tensors(str(file)) and len(stabgap.load(file).predict(IMAGES)) == 4
        place.cli("delete", 1, "--yes")
    assert not other.files()


def test_imports_bundles_and_exports_take_the_frozen_file_along(site, open_site, tmp_path):
    travels_whole(site, open_site("other"), tmp_path)


@pytest.mark.slow
def test_so_they_do_with_artifacts_in_s3(s3, open_site, tmp_path):
    travels_whole(open_site("home", artifacts="s3://folders/lab"), open_site("other"), tmp_path)
    assert not s3.find("folders")


def test_a_folder_without_its_frozen_file_is_refused_unless_weights_are_left_out(
    open_site, tmp_path
):
    folder, site = trained(tmp_path), open_site("home")
    next(folder.glob("frozen-*")).unlink()
    assert "frozen-task1" in site.cli("import", folder, status=1)
    assert site.imported(folder, "--no-weights")["status"] == "succeeded" and not site.files()
