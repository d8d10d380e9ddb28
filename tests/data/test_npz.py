"""Arrays in an .npz file."""

import numpy as np
import pytest

from support.inputs import QUICK, failure, last, loaded, names, pixels, trained

FILE = {"path": "set.npz"}
X = np.random.default_rng(0).integers(0, 256, (12, 6, 5, 3), dtype=np.uint8)
Y = np.array([2, 0, 1] * 4)


def write(folder, x=X, y=Y, **changes):
    arrays = {"x_train": x[:9], "y_train": y[:9], "x_test": x[9:], "y_test": y[9:]} | changes
    np.savez(folder / "set.npz", **{k: v for k, v in arrays.items() if v is not None})


GREY = X[..., :1]
IMAGES = {
    "channels last": (X, X),
    "channels first": (X.transpose(0, 3, 1, 2), X),
    "no channels": (GREY[..., 0], GREY),
    "one channel last": (GREY, GREY),
    "one channel first": (GREY.transpose(0, 3, 1, 2), GREY),
    "float to 1": (X / 255, X),
    "half precision": ((X / 255).astype(np.float16), X),
    "float to 255": (X.astype(np.float32), X),
    "wide integers": (X.astype(np.int64), X),
    "fortran order": (np.asfortranarray(X), X),
    "masks": (X > 99, 255 * (X > 99)),
}


@pytest.mark.parametrize("form", IMAGES)
def test_any_usual_layout_and_type_gives_the_same_pixels(tmp_path, form):
    stored, meant = IMAGES[form]
    write(tmp_path, stored)
    data = loaded(tmp_path, FILE)
    assert np.array_equal(np.concatenate([pixels(data.train), pixels(data.test)]), meant)


LABELS = {
    "numbers": (Y, ["0", "1", "2"]),
    "gaps": (np.array([-2, 9, 10])[Y], ["-2", "9", "10"]),
    "a column": (Y[:, None].astype(np.uint8), ["0", "1", "2"]),
    "whole floats": (Y + 1.0, ["1", "2", "3"]),
    "text": (np.array(["ant", "bee", "émeu"])[Y], ["ant", "bee", "émeu"]),
    "bytes": (np.array([b"ant", b"bee", b"cat"])[Y], ["ant", "bee", "cat"]),
}


@pytest.mark.parametrize("form", LABELS)
def test_labels_become_class_names(tmp_path, form):
    labels, classes = LABELS[form]
    write(tmp_path, y=labels)
    data = loaded(tmp_path, FILE)
    assert data.class_names == classes
    assert names(data, data.train) + names(data, data.test) == [classes[y] for y in Y]


@pytest.mark.parametrize(
    ("arrays", "counts"),
    [
        ({"x": X, "y": Y}, (9, 3)),
        ({"X": X, "Y": Y}, (9, 3)),
        ({"images": X, "labels": Y}, (9, 3)),
        ({"train_images": X, "train_labels": Y, "val_images": X[:6], "val_labels": Y[:6]}, (12, 6)),
    ],
)
def test_arrays_are_found_by_their_usual_names(tmp_path, arrays, counts):
    np.savez_compressed(tmp_path / "set.npz", **arrays)
    data = loaded(tmp_path, FILE)
    assert (len(data.train.labels), len(data.test.labels)) == counts


def test_val_beside_test_is_the_validation_split(tmp_path):
    write(tmp_path, x_val=X[:6], y_val=Y[:6])
    assert len(loaded(tmp_path, FILE, evaluation={"split": "validation"}).test.labels) == 6


def test_a_shape_that_reads_either_way_needs_a_layout(tmp_path):
    write(tmp_path, both := X[:, :3])
    assert "could be read either way; set data.layout" in failure(tmp_path, FILE)
    first = loaded(tmp_path, FILE | {"layout": "channels_first"})
    assert np.array_equal(pixels(first.test), both[9:].transpose(0, 2, 3, 1))
    assert np.array_equal(
        pixels(loaded(tmp_path, FILE | {"layout": "channels_last"}).test), both[9:]
    )


BAD = {
    "store them unnormalised": {"x": X / 127.5 - 1},
    "pixels range from nan": {"x": np.where(X > 9, X, np.nan)},
    "is not a stack of images": {"x": X.reshape(12, -1)},
    "no axis of 1 or 3 channels": {"x": X[..., [0, 1, 2, 2]]},
    "not one-hot rows": {"y": np.eye(3)[Y]},
    "labels of shape (2,) do not fit": {"y_test": Y[:2]},
    "whole numbers or text": {"y": Y / 2},
    "the classes 7 are in test but not in train": {"y_test": np.array([0, 1, 7])},
    "no test images are left for the classes 1": {"y_test": np.array([0, 2, 2])},
    "give both x and y for test": {"x_test": None},
    "name them x_train and y_train": {"x_train": None, "y_train": None},
    "differ in shape": {"x_test": X[9:, :4]},
}


@pytest.mark.parametrize("words", BAD)
def test_ambiguous_arrays_are_refused_with_the_cause(tmp_path, words):
    write(tmp_path, **BAD[words])
    assert words in failure(tmp_path, FILE)


def test_objects_are_never_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    write(tmp_path, y_test=np.array([Marker()] * 3))
    assert "y_test holds Python objects, which are never unpickled" in failure(tmp_path, FILE)
    assert not (tmp_path / "unpickled").exists()


def test_a_missing_or_cut_file_is_named(tmp_path):
    assert "set.npz is not a file" in failure(tmp_path, FILE)
    write(tmp_path)
    (file := tmp_path / "set.npz").write_bytes(file.read_bytes()[:500])
    assert "set.npz: not an .npz archive" in failure(tmp_path, FILE)


def test_a_warm_process_sees_a_rewritten_file(tmp_path):
    write(tmp_path)
    assert loaded(tmp_path, FILE).class_names == ["0", "1", "2"]
    write(tmp_path, y=np.array(["a", "b", "c"])[Y])
    assert loaded(tmp_path, FILE).class_names == ["a", "b", "c"]


def test_images_that_are_not_square_train_with_augmentation(tmp_path):
    write(tmp_path)
    final = last(trained(QUICK | {"data": FILE | {"augment": "crop_flip", "pad": 1}}, tmp_path))
    assert (final["task"], final["task_end"]) == (2, True)
