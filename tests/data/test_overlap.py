"""No image of a user's own is both trained on and scored."""

import io
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import stabgap
from data.miniatures import cifar, save, split_folders, tinted, write_lines
from stabgap.data.task_stream import prepare
from stabgap.resolve.runs import resolve_stored
from support.inputs import CPU, QUICK, RAW, resolved, trained

pytestmark = pytest.mark.usefixtures("cache")


def image(number):
    """Of the class `number % 2`, and unlike any other."""
    return tinted(number % 2, (8, 8), noise=20, seed=number)


def folders(root, splits):
    for role, numbers in splits.items():
        for row, number in enumerate(numbers):
            save(root / role / str(number % 2) / f"{row:02}.png", image(number))


def lists(root, splits):
    """A number that is in two splits is one file."""
    for role, numbers in splits.items():
        for number in numbers:
            save(root / f"{number}.png", image(number))
        write_lines(root / f"{role}.csv", ["file,label", *(f"{n}.png,{n % 2}" for n in numbers)])


def parquet(root, splits):
    root.mkdir()
    for role, numbers in splits.items():
        cells = []
        for number in numbers:
            Image.fromarray(image(number)).save(file := io.BytesIO(), "PNG")
            cells.append(file.getvalue())
        table = pa.table({"image": cells, "label": [n % 2 for n in numbers]})
        pq.write_table(table, root / f"{role}.parquet")


def arrays(root, splits):
    root.mkdir()
    for role, numbers in splits.items():
        np.save(root / f"x_{role}.npy", np.stack([image(n) for n in numbers]))
        np.save(root / f"y_{role}.npy", np.array(numbers) % 2)


def stream(root, split="test", scenario=None, **data):
    data = RAW | {"path": str(root / "set"), "size": 8} | data
    spec = {"data": data, "model": "small", "evaluation.split": split, "scenario": scenario or {}}
    return prepare(resolved(spec), root, CPU)


def numbers_in(inputs):
    known = {image(number).tobytes(): number for number in range(40)}
    batch = torch.cat(list(inputs.in_order(np.arange(len(inputs.labels)))))
    return sorted(known[x.numpy().tobytes()] for x in batch.permute(0, 2, 3, 1).round().byte())


@pytest.mark.parametrize("write", [folders, lists, parquet, arrays])
def test_an_image_in_two_stated_splits_stays_in_the_one_that_is_held_out(tmp_path, write):
    write(tmp_path / "set", {"train": range(10), "val": [6, 7, 8, 12], "test": [8, 9, 10, 11]})
    tested, validated = stream(tmp_path), stream(tmp_path, "validation")
    assert numbers_in(tested.train) == numbers_in(validated.train) == [0, 1, 2, 3, 4, 5]
    assert numbers_in(tested.test) == [8, 9, 10, 11]
    assert numbers_in(validated.test) == [6, 7, 12]
    assert [note.partition(":")[0].rstrip(".") for note in validated.notes] == [
        "Left out 4 training images that are also test or validation images",
        "Left out 1 validation images that are also test images",
    ]


@pytest.mark.parametrize("write", [folders, parquet, arrays])
def test_copies_do_not_straddle_the_splits_that_are_drawn(tmp_path, write):
    write(tmp_path / "set", {"train": [*range(30)] * 2})
    tested, validated = (stream(tmp_path, role, validation=0.2) for role in ("test", "validation"))
    train, test, validation = map(numbers_in, (tested.train, tested.test, validated.test))
    assert len(set(train)) + len(set(test)) + len(set(validation)) == 30
    assert {*train, *test, *validation} == set(range(30))


@pytest.mark.parametrize("loading", ["hold", "stream", "prescaled"])
def test_a_copy_is_found_in_another_format_and_under_another_label(tmp_path, loading):
    root = split_folders(tmp_path / "set", suffix="jpg", size=(32, 32), noise=20)
    with Image.open(root / "test/a/0.jpg") as original:
        original.save(root / "train/b/copy.png")
    data = stream(tmp_path, loading=loading)
    assert (len(data.train.labels), len(data.test.labels)) == (6, 4)
    assert "train/b/copy.png" in data.notes[0]


@pytest.mark.parametrize(
    "scenario",
    [{"name": "domain", "corruptions": ["none", "blur"]}, {"name": "homogeneous"}],
    ids=["domain", "homogeneous"],
)
def test_no_scenario_trains_on_a_test_image(tmp_path, scenario):
    arrays(tmp_path / "set", {"train": range(22), "test": range(20, 24)})
    data = stream(tmp_path, scenario=scenario)
    assert len(data.train.labels) == 20 * len(scenario.get("corruptions", "1"))
    assert data.notes == ["Left out 2 training images that are also test or validation images."]


def test_the_rows_are_those_of_the_data_without_the_copies(tmp_path):
    root = split_folders(tmp_path / "set", "abcd", train=5, noise=40)
    spec = QUICK | {"data": {"path": "set", "size": 16}}
    clean = trained(spec, tmp_path)
    shutil.copy(root / "test/b/1.png", root / "train/b/00.png")
    assert trained(spec, tmp_path) == clean


def test_training_images_that_are_all_test_images_are_refused_with_that_cause(tmp_path):
    folders(tmp_path / "set", {"train": range(4), "test": range(4)})
    with pytest.raises(stabgap.DataError, match=r"no training images are left.* also test"):
        stream(tmp_path)


def test_a_run_that_an_older_release_stored_keeps_its_copies(tmp_path):
    folders(tmp_path / "set", {"train": range(6), "test": range(4, 8)})
    stored = resolved({"data": RAW | {"path": "set", "size": 8}}).model_dump(mode="json")
    del stored["data"]["keep_overlap"], stored["data"]["legacy_reading"]
    data = prepare(resolve_stored(stored), tmp_path, CPU)
    assert numbers_in(data.train) == list(range(6))
    assert data.notes == ["2 of 4 test images are also training images."]


def test_a_named_set_stays_as_published(tmp_path):
    cifar(tmp_path / "cifar10", 10)
    data = prepare(resolved({"data": "cifar10"}), tmp_path, CPU)
    count = len(data.test.labels)
    assert data.notes == [f"{count} of {count} test images are also training images."]
