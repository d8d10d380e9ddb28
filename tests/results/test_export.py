import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file
from sklearn.datasets import load_digits

import stabgap
from support.runs import tiny

RESNET = {"model": {"backbone": "resnet18"}, "data.size": 32, "training.epochs": 1}
VARIANTS = {
    "plain": {},
    "growing": {"method": {"name": "der", "balance_epochs": 2}},
    "cosine": {"method": "lucir"},
    "corrected": {"method": "bic", "memory.per_class": 10},
    "resnet": RESNET | {"data.train_per_class": 8, "scenario.tasks": 2},
}
PREDICT = """
import json, sys
import numpy as np
import stabgap

images = np.load(sys.argv[1])["x_test"]
models = {path: stabgap.load(path) for path in sys.argv[2:]}
found = {p: {c: m.predict(images, c) for c in ("head", "nmc")} for p, m in models.items()}
assert not {"ray", "sqlalchemy", "fastapi"} & set(sys.modules)
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def digits(sqlite_service):
    """As a user's own arrays, so that the test images are known without any of our code."""
    whole, file = load_digits(), sqlite_service.folder / "own-digits.npz"
    images = (whole.images * 15).astype(np.uint8)
    names = np.array([f"digit {n}" for n in whole.target])
    arrays = {"x_train": images[:400], "y_train": names[:400]}
    arrays |= {"x_test": images[400:700], "y_test": names[400:700]}
    np.savez(file, **arrays)
    return arrays | {"file": file}


@pytest.fixture(scope="module")
def exported(sqlite_service, digits, tmp_path_factory):
    """Each variant's run and file."""
    spec = tiny("scenario.class_order=shuffled", "training.checkpoint_seconds=60")
    spec |= {"data": {"path": digits["file"].name}, "variants": VARIANTS}
    experiment, folder = sqlite_service.finish(spec), tmp_path_factory.mktemp("models")
    for run in experiment["runs"]:
        assert run["status"] == "succeeded", run["reason"]
        done = sqlite_service.cli("export", run["id"], "-o", folder)
        assert done.returncode == 0, done.stderr
    return {r["variant"]: (r, folder / f"run-{r['id']}.safetensors") for r in experiment["runs"]}


def test_a_new_process_reproduces_the_final_accuracies(sqlite_service, digits, exported):
    command = [sys.executable, "-c", PREDICT, digits["file"], *(f for _, f in exported.values())]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    predicted = json.loads(done.stdout)

    for variant, (run, file) in exported.items():
        final = sqlite_service.client.results(run["experiment_id"]).set_index(
            ["run_id", "classifier"]
        )
        for classifier, names in predicted[str(file)].items():
            accuracy = (np.array(names) == digits["y_test"]).mean()
            assert accuracy == pytest.approx(final.acc_pooled[run["id"], classifier]), variant
        assert len(set(predicted[str(file)]["nmc"])) > 5  # a constant answer would prove little


def test_resnet_weights_load_strictly_into_torchvision(digits, exported):
    file = exported["resnet"][1]
    weights, ours = load_file(file), stabgap.load(file)
    prototypes = weights.pop("nmc.prototypes")
    resnet = torchvision.models.resnet18(num_classes=10).eval()

    resnet.load_state_dict(weights, strict=True)

    steps = ours.preprocessing
    small = torch.from_numpy(digits["x_test"][:8, None] / 255).float()
    large = torch.nn.functional.interpolate(small, steps["size"], mode="bilinear", antialias=True)
    inputs = (large.expand(-1, 3, -1, -1) - steps["mean"][0]) / steps["std"][0]
    with torch.no_grad():
        np.testing.assert_allclose(resnet(inputs), ours.scores(digits["x_test"][:8]), 1e-3, 1e-3)
    assert prototypes.shape == (10, 512)


def test_an_earlier_stage_knows_only_its_classes(sqlite_service, exported, tmp_path):
    run = exported["plain"][0]["id"]
    sqlite_service.cli("export", run, "--task", 1, "-o", tmp_path / "first.safetensors")
    model = stabgap.load(tmp_path / "first.safetensors")

    query = "SELECT name FROM run_classes WHERE run_id = :id AND task = 1 ORDER BY label"
    assert model.classes == [row["name"] for row in sqlite_service.rows(query, id=run)]
    assert model.spec == sqlite_service.client.run(run)["spec"]
    refused = sqlite_service.cli("export", run, "--task", 9)
    assert (refused.returncode, "tasks [1, 2, 3], not for 9" in refused.stderr) == (1, True)


def test_images_may_come_in_any_usual_form(digits, exported, tmp_path):
    model, images = stabgap.load(exported["plain"][1]), digits["x_test"][:3]
    expected = model.scores(images)
    pictures = [Image.fromarray(image) for image in images]
    files = [tmp_path / f"{n}.png" for n in range(3)]
    for picture, file in zip(pictures, files, strict=True):
        picture.convert("RGB").save(file)
    tensors = torch.from_numpy(images[:, None] / 255)
    colour = images[..., None].repeat(3, axis=3)

    for form in (images / 255, tensors, list(tensors), list(images), colour, pictures, iter(files)):
        np.testing.assert_allclose(model.scores(form), expected, atol=1e-5)
    for single in (images[0], tensors[0], colour[0], pictures[0], str(files[0])):
        np.testing.assert_allclose(model.scores(single), expected[:1], atol=1e-5)
    assert model.predict([]) == model.predict(images[:0]) == []
    assert len(model.predict(pictures[0].resize((40, 30)))) == 1


def test_what_cannot_be_used_is_refused_with_the_cause(exported, tmp_path):
    model = stabgap.load(exported["plain"][1])
    (tmp_path / "notes.txt").write_text("neither a model nor an image")
    for attempt, words in [
        (lambda: stabgap.load(tmp_path / "missing"), "cannot read"),
        (lambda: stabgap.load(tmp_path / "notes.txt"), "not written by stabgap"),
        (lambda: model.predict(tmp_path / "notes.txt"), "not an image"),
        (lambda: model.predict(np.full((2, 8, 8), -1.5)), "unnormalised"),
        (lambda: model.predict(np.zeros(64)), "not a stack of images"),
        (lambda: model.predict([[0, 1], [1, 0]]), "list is not an image"),
        (lambda: model.predict([np.zeros((2, 8, 8))]), "not one image"),
    ]:
        with pytest.raises(stabgap.DataError, match=words):
            attempt()
    with pytest.raises(ValueError, match="use 'head' or 'nmc'"):
        model.predict(np.zeros((8, 8)), classifier="nmc_oracle")


def test_the_manuals_examples_run(sqlite_service, exported, tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs" / "results.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    shutil.copy(exported["plain"][1], tmp_path / "run-1.safetensors")
    shutil.copy(exported["resnet"][1], tmp_path / "run-7.safetensors")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STABGAP_URL", sqlite_service.url)
    monkeypatch.setenv("STABGAP_TOKEN", sqlite_service.token)

    for example in examples:
        exec(example, {})

    printed = capsys.readouterr().out
    assert len(examples) == 3
    assert "('nmc_oracle', " in printed
    assert printed.count("'digit ") == 5


@pytest.mark.parametrize(
    ("data", "brightest"), [({"interpolation": "bicubic"}, 255), ({"pixel_max": 4095}, 4095)]
)
def test_files_are_read_and_scaled_as_the_run_did(tmp_path, data, brightest):
    rng, files = np.random.default_rng(0), {"a": [], "b": []}
    for name, of_class in files.items():
        for split in ("train", "test"):
            (tmp_path / "set" / split / name).mkdir(parents=True)
        for n in range(6):
            file = tmp_path / "set" / ("train" if n else "test") / name / f"{n}.png"
            pixels = rng.integers(brightest + 1, size=(40, 50), dtype=np.min_scalar_type(brightest))
            Image.fromarray(pixels).save(file)
            of_class += [file] if n else []
    spec = {"data": {"path": str(tmp_path / "set"), "size": 16} | data, "model": "small"}
    list(stabgap.train(spec | {"training.epochs": 1}, artifacts=tmp_path))
    (weights,) = tmp_path.glob("weights-*")
    model = stabgap.load(weights)

    for of_class, stored in zip(files.values(), load_file(weights)["nmc.prototypes"], strict=True):
        unit = torch.nn.functional.normalize(torch.from_numpy(model.features(of_class)))
        torch.testing.assert_close(unit.mean(0) / unit.mean(0).norm(), stored)
    if brightest > 255:
        with pytest.raises(stabgap.DataError, match="pixel_max=4095"):
            model.predict(rng.random((2, 40, 50)))
