"""Checkpoints and weights keep tied tensors tied, and belong to the data that made them."""

import os
import shutil

import numpy as np
import pytest
import torch
from pydantic import TypeAdapter
from torch import nn

import stabgap
from stabgap.runs.events import DATA
from stabgap.training.checkpoint import TensorFiles, pack, rebuild, unpack
from stabgap.training.trainer import Pause
from support.tiny_runs import CPU, Run, artifacts, attempt, changed, rows, tiny, weights

SHORT = {"scenario.stop_after_task": 2, "training.checkpoint_seconds": 0}
TIED = SHORT | {"model.backbone": "tied", "model.width": None}


@pytest.fixture
def tied(own_registry):
    @stabgap.register("tied")
    class Tied(stabgap.Backbone):
        def build(self, channels, size):
            twice, other = nn.Linear(64, 64), nn.Linear(64, 64)
            other.weight = twice.weight
            return [nn.Sequential(nn.Flatten(), twice, nn.ReLU(), twice, nn.ReLU(), other)]

    @stabgap.register("aliases")
    class Aliases(stabgap.Method):
        uses_teacher = True

        def __init__(self, config, net):
            super().__init__(config, net)
            self.backbone = net.extractor
            self.counts = nn.Buffer(torch.zeros(4))
            self.first_half = nn.Buffer(self.counts[:2])

        def after_step(self, batch, out):
            self.first_half += 1


def test_what_is_kept_under_two_names_resumes_still_shared(tied):
    whole = Run("aliases", TIED).through(1)
    (saved,) = [pack(*whole.state_dict()) for item in whole.train(2) if isinstance(item, Pause)]
    resumed = Run("aliases", TIED)
    resumed.load_state_dict(*unpack(saved, "the checkpoint"))
    list(resumed.train(2))
    assert not changed(weights(whole.method), weights(resumed.method))
    assert resumed.method.backbone is resumed.net.extractor
    assert resumed.method.counts.tolist() == [whole.place.step] * 2 + [0, 0]


def test_tied_weights_are_exported_and_loaded_still_tied(tied, tmp_path):
    path = artifacts(attempt(tiny("aliases", TIED), artifacts=str(tmp_path)), "weights")[-1]["path"]
    _, net = rebuild(*TensorFiles(str(tmp_path)).read(path), CPU)
    assert not changed(weights(net), weights(Run("aliases", TIED).through(2).net))
    assert len(list(net.extractor.parameters())) == 3
    assert stabgap.load(tmp_path / path).scores(np.zeros((2, 8, 8), np.uint8)).shape == (2, 7)


def write_images(file, seed):
    images = np.random.default_rng(seed).integers(0, 256, (40, 8, 8), np.uint8)
    np.savez(file, x=images, y=np.arange(40) % 4)


@pytest.fixture
def stored(tmp_path):
    """A finished run on a file of arrays, and the ways to go on with it."""
    write_images(tmp_path / "own.npz", seed=0)
    npz = {"data.name": "npz", "data.path": "own.npz", "scenario.sizes": [2, 2]}
    spec = tiny(settings=SHORT | npz | {"model.backbone": "small"})

    def run(data_root=tmp_path, **job):
        return attempt(spec, artifacts=str(tmp_path / "files"), data_root=str(data_root), **job)

    found = run()
    resume = {"checkpoints": [artifacts(found, "checkpoint")[2]["path"]]}
    paths = {file["task"]: file["path"] for file in artifacts(found, "weights")}
    return run, found, resume, {"weights": paths, "analysis": {"kinds": ["probe"]}}


def test_other_pixels_under_the_same_labels_are_refused(stored, tmp_path):
    run, found, resume, analyse = stored
    write_images(tmp_path / "own.npz", seed=1)
    for job in (resume, analyse):
        with pytest.raises(stabgap.DataError, match=r"images of the data npz at own\.npz changed"):
            run(**job)
    assert run()[0].data["data"] != found[0].data["data"]


def test_touched_and_copied_data_is_the_same_data(stored, tmp_path):
    run, found, resume, analyse = stored
    (elsewhere := tmp_path / "elsewhere").mkdir()
    os.utime(shutil.copy(tmp_path / "own.npz", elsewhere), (1, 1))
    resumed = run(elsewhere, **resume)
    assert resumed[0].data["data"] == found[0].data["data"]
    assert artifacts(resumed, "weights") == artifacts(found, "weights")[1:]
    assert rows(run(elsewhere, **analyse), "probes")


def test_a_checkpoint_without_the_contents_fingerprint_keeps_its_check_of_labels(
    stored, tmp_path, monkeypatch
):
    run, found, resume, _ = stored
    files = TensorFiles(str(tmp_path / "files"))
    tensors, header = files.read(resume["checkpoints"][0])
    del header["content"], header["logbook"]
    tensors["means"] = tensors.pop("evaluator/exported/means")
    with monkeypatch.context() as patch:
        patch.setattr("stabgap.training.checkpoint.FORMAT", 1)
        older = [files.write("older", pack(tensors, header))]
    assert artifacts(run(checkpoints=older), "weights") == artifacts(found, "weights")[1:]
    np.savez(
        tmp_path / "own.npz",
        x=np.random.default_rng(2).integers(0, 256, (44, 8, 8), np.uint8),
        y=np.arange(44) % 4,
    )
    with pytest.raises(stabgap.DataError, match="classes or image counts of the data npz"):
        run(checkpoints=older)


def test_every_event_has_the_shape_that_its_kind_declares(stored):
    run, _, resume, analyse = stored
    found = run(**resume) + run(**analyse | {"analysis": {"kinds": ["probe", "cka"]}})
    assert {event.kind for event in found} >= {"log", "evaluation", "stage", "analysis"}
    for event in found:
        # Validation drops a key that is not declared.
        assert TypeAdapter(DATA[event.kind]).validate_python(event.data, strict=True) == event.data
