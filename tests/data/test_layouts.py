"""Folders that are not classes, splits that leak, and pixels on another scale."""

import numpy as np
import pytest
from PIL import Image

from data.miniatures import class_folders, save, split_folders, tinted, tints_of
from support.inputs import failure, loaded, pixels

SET = {"name": "image_folder", "path": "set", "size": 16}


def fill(root, *folders, classes="abc"):
    for count, folder in zip((5, 2), folders, strict=False):
        class_folders(root / "set" / folder, classes, count, noise=9)


def counts(data):
    return data.class_names, len(data.train.labels), len(data.test.labels)


@pytest.mark.parametrize(
    "folders",
    [
        ("trainset", "testset"),
        ("train_images", "test_images"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train/train", "test/test"),
        ("Train2017", "Val2017"),
        ("set/train", "set/test"),
    ],
    ids=str,
)
def test_splits_under_other_names_are_splits(tmp_path, folders):
    fill(tmp_path, *folders)
    assert counts(loaded(tmp_path, SET)) == (list("abc"), 15, 6)


def test_splits_may_lie_below_the_classes(tmp_path):
    for number, name in enumerate("ab"):
        for split, n in (("train", 0), ("train", 1), ("test", 2)):
            save(tmp_path / f"set/{name}/{split}/{n}.png", tinted(number, noise=9, seed=n))
    assert counts(loaded(tmp_path, SET)) == (list("ab"), 4, 2)


@pytest.mark.parametrize(
    ("folders", "words"),
    [
        ((".", "set"), "set/set holds the classes a, b, c again"),
        (("color", "grayscale"), "versions or domains of one set"),
    ],
)
def test_another_level_is_refused_unless_it_is_said_to_be_classes(tmp_path, folders, words):
    fill(tmp_path, *folders)
    assert words in failure(tmp_path, SET)
    assert folders[1] in loaded(tmp_path, SET | {"top_folders": "classes"}).class_names


def test_folders_of_domains_become_tasks(tmp_path):
    fill(tmp_path, "art")
    fill(tmp_path, "photo")
    data = loaded(tmp_path, SET, scenario={"name": "domain", "domains": ["photo", "art"]})
    assert (data.class_names, data.layout.sizes) == (list("abc"), [3, 0])
    assert [len(data.train_of(task)) for task in (1, 2)] == [12, 12]


def test_an_unlabelled_test_folder_is_left_out_with_a_note(tmp_path):
    fill(tmp_path, "train")
    save(tmp_path / "set/test/0.png", tinted(0))
    data = loaded(tmp_path, SET)
    assert counts(data) == (list("abc"), 12, 3)
    assert data.notes == [f"Ignored {tmp_path / 'set/test'}, which has no labels."]


def test_numbered_folders_are_sorted_by_value_unless_text_is_asked_for(tmp_path):
    split_folders(tmp_path / "set", ["1", "2", "10"], noise=9)
    by_value = loaded(tmp_path, SET)
    assert (by_value.class_names, by_value.notes) == (["1", "2", "10"], [])
    assert tints_of(pixels(by_value.test)) == [0, 0, 1, 1, 2, 2]
    assert loaded(tmp_path, SET | {"class_sort": "text"}).class_names == ["1", "10", "2"]
    (tmp_path / "set/train/1").rename(tmp_path / "set/train/other")
    (tmp_path / "set/test/1").rename(tmp_path / "set/test/other")
    assert loaded(tmp_path, SET).class_names == ["10", "2", "other"]
    assert loaded(tmp_path, SET | {"class_sort": "numeric"}).class_names == ["2", "10", "other"]


def test_a_test_folder_among_the_classes_is_not_trained_on(tmp_path):
    fill(tmp_path, ".", classes=["a", "b", "test"])
    assert "looks like a split, but lies among the classes" in failure(tmp_path, SET)
    for setting in ({"top_folders": "classes"}, {"legacy_reading": True}):
        assert loaded(tmp_path, SET | setting).class_names == ["a", "b", "test"]


def test_dim_sixteen_bit_files_are_refused_until_their_scale_is_stated(tmp_path):
    for name, level in (("a", 20), ("b", 100)):
        for n in range(5):
            save(tmp_path / f"set/{name}/{n}.png", np.full((16, 16), level + n, np.uint16))
    message = failure(tmp_path, SET)
    assert "come out black" in message and "data.pixel_max" in message
    data = loaded(tmp_path, SET | {"pixel_max": 255})
    assert {*pixels(data.train).ravel(), *pixels(data.test).ravel()} == {
        *range(20, 25),
        *range(100, 105),
    }


def test_blank_images_are_counted(tmp_path):
    fill(tmp_path, "train", "test")
    save(tmp_path / "set/train/a/0.png", Image.new("RGB", (16, 16)))
    assert loaded(tmp_path, SET).notes == [
        "1 of 15 training images are blank: all black or all white."
    ]


X = np.random.default_rng(0).integers(0, 256, (14, 6, 5), np.uint8)
X[10, 0, 0] = 255
Y = np.arange(14) % 2
CLEAN = {"x_train": X[:10], "y_train": Y[:10], "x_test": X[10:], "y_test": Y[10:]}
STORED = {
    "one float just over 1": CLEAN | {"x_train": X[:10] / 255, "x_test": X[10:] / 255 * 1.0000001},
    "16 bits": CLEAN | {"x_train": X[:10] * np.uint16(257), "x_test": X[10:] * np.uint16(257)},
    "images along the last axis": CLEAN
    | {"x_train": np.moveaxis(X[:10], 0, 2), "x_test": np.moveaxis(X[10:], 0, 2)},
    "validation for test": {key.replace("test", "validation"): x for key, x in CLEAN.items()},
}


@pytest.mark.parametrize("how", STORED)
def test_arrays_give_the_same_pixels_however_they_are_stored(tmp_path, how):
    np.savez(tmp_path / "set.npz", **STORED[how])
    data = loaded(tmp_path, {"path": "set.npz"})
    assert np.array_equal(np.concatenate([pixels(data.train), pixels(data.test)])[..., 0], X)


def test_a_folder_of_npy_files_is_read_and_nothing_is_ignored_without_a_word(tmp_path):
    for name, array in {"X": X, "Y": Y, "weights": Y, "X_test": X}.items():
        np.save(tmp_path / f"{name}.npy", array)
    data = loaded(tmp_path, {"path": str(tmp_path)})
    assert len(data.train.labels) + len(data.test.labels) == 14
    assert data.notes == [
        "Ignored X_test, which has no labels.",
        "Ignored arrays that are no split's images or labels: weights.",
    ]


def test_several_labels_for_an_image_are_named_as_such(tmp_path):
    np.savez(tmp_path / "set.npz", x=X, y=np.ones((14, 3)))
    assert "the labels are multi-label" in failure(tmp_path, {"path": "set.npz"})


def test_a_named_set_ignores_an_exif_rotation_as_its_usual_loaders_do(tmp_path):
    image, exif = np.zeros((32, 32, 3), np.uint8), Image.Exif()
    image[:16], exif[0x0112] = 255, 3
    split_folders(tmp_path / "set", size=(32, 32))
    save(tmp_path / "set/test/a/0.png", image, exif=exif)
    named, users = (
        pixels(loaded(tmp_path, SET | {"name": name, "size": 32}).test)[0]
        for name in ("cifar10", "image_folder")
    )
    assert np.array_equal(named, image) and np.array_equal(users, image[::-1])
