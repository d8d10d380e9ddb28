"""JPEGs give the same run streamed as held, and ResNet-18 trains at 224 pixels."""

import math

import numpy as np
import pytest
from PIL import Image

import stabgap
from stabgap.spec.keys import nest
from support.tiny_runs import rows, tables

COLOURS = [(200, 40, 40), (40, 200, 40), (40, 40, 200), (200, 200, 40)]


@pytest.fixture
def train(device, tmp_path):
    """Trains on folders of noisy photographs, each class of one colour."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 4), ("test", 1)):
        for label, colour in enumerate(COLOURS):
            (folder := tmp_path / split / str(label)).mkdir(parents=True)
            for number in range(count):
                pixels = rng.normal(colour, 20, (260, 300, 3)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(folder / f"{number}.jpg")
    usual = {
        "data.name": "image_folder",
        "data.path": str(tmp_path),
        "scenario.sizes": [2, 2],
        "training.batch_size": 4,
        "training.deterministic": True,
        "evaluation.classifiers": ["head", "nmc"],
        "evaluation.first_steps": 0,
        "resources.cpus": 2,
    }
    return lambda settings: list(stabgap.train(nest(usual | settings), device=device))


def test_streaming_changes_no_row(train):
    settings = {"model.backbone": "small", "data.size": 32, "training.epochs": 2}
    settings |= {"data.augment": "crop_flip", "training.precision": "fp32"}
    streamed, held = (train(settings | {"data.loading": way}) for way in ("stream", "hold"))
    assert rows(streamed, "metrics", classifier="nmc")[-1]["acc"] == 1
    for table, column in (("metrics", "acc"), ("losses", "value")):
        expected = [row[column] for row in tables(held)[table]]
        assert [row[column] for row in tables(streamed)[table]] == pytest.approx(expected, rel=1e-3)


def test_resnet18_learns_streamed_crops_of_224_pixels(train):
    settings = {"model.backbone": "resnet18", "data.size": 224, "data.augment": "resized_crop"}
    settings |= {"data.loading": "stream", "scenario.stop_after_task": 1, "training.epochs": 1}
    found = train(settings | {"training.lr": 0.001})
    assert math.isfinite(rows(found, "losses")[0]["value"])
    assert rows(found, "metrics", classifier="nmc")[-1]["acc"] == 1
