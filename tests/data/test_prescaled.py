"""`data.loading: prescaled`: the small copy of the training images in the cache."""

import os
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from data.miniatures import save, split_folders, tinted, tints_of
from stabgap import DataError
from stabgap.data.images import cached
from support.inputs import failure, loaded, pixels

pytestmark = pytest.mark.usefixtures("cache")
ORIGINAL = {"path": "set", "size": 28, "resize": 32, "augment": "resized_crop", "pad": 0}
COPY = ORIGINAL | {"loading": "prescaled"}


@pytest.fixture(params=["raw", "compressed"])
def root(request, tmp_path, monkeypatch):
    if request.param == "compressed":
        monkeypatch.setattr(cached, "RAW_PIXELS", 0)
    rng = np.random.default_rng(0)
    for file in split_folders(tmp_path / "set", suffix="jpg").rglob("*.jpg"):
        coarse = Image.fromarray(rng.integers(256, size=(2, 3, 3), dtype=np.uint8))
        coarse.resize((210, 140), Image.Resampling.BILINEAR).save(file, quality=95)
    return tmp_path


def crops(train):
    return next(train.batches([np.arange(6)], np.random.default_rng(0)))


def copies(cache):
    return sorted(cache.glob("prescaled/*/*/images"))


@pytest.mark.parametrize("data", [{}, {"resize": [32, 40]}, {"interpolation": "bicubic"}], ids=str)
def test_training_images_are_near_the_originals_and_test_images_are_them(root, data):
    original, copy = loaded(root, ORIGINAL | data), loaded(root, COPY | data)
    assert 0 < (crops(copy.train) - crops(original.train)).abs().mean() < 5
    assert 0 < np.abs(pixels(copy.train) - pixels(original.train)).mean() < 5
    assert np.array_equal(pixels(copy.test), pixels(original.test))
    assert copy.train.content_of(np.arange(6)) != original.train.content_of(np.arange(6))


def test_the_copy_keeps_the_whole_photograph_and_enlarges_none(root):
    save(root / "set/train/a/0.jpg", tinted(1, (20, 20)))
    copy = loaded(root, COPY).train._copy
    assert [np.shape(copy.open(index)) for index in (0, 1)] == [(20, 20, 3), (32, 48, 3)]


def test_it_is_made_once_wherever_the_files_lie_and_training_needs_them_no_more(root, cache):
    expected = crops(loaded(root, COPY).train)
    (made,) = (file.stat().st_ino for file in copies(cache))
    shutil.move(root / "set", root / "moved")
    train = loaded(root, COPY | {"path": "moved"}).train
    shutil.rmtree(root / "moved")
    assert torch.equal(crops(train), expected)
    assert [file.stat().st_ino for file in copies(cache)] == [made]


def test_it_follows_a_changed_file_and_leaves_out_an_unreadable_one(root):
    loaded(root, COPY)
    (root / "set/train/a/0.jpg").write_text("not an image")
    save(root / "set/train/a/1.jpg", tinted(5))
    train = pixels(loaded(root, COPY | {"skip_unreadable": True}).train)
    assert (len(train), tints_of(train[:1])) == (5, [5])


@pytest.mark.parametrize("share", [0, 0.5, 0.999])
def test_a_copy_that_is_cut_short_is_made_again_the_same(root, cache, share):
    expected = crops(loaded(root, COPY).train)
    (file,) = copies(cache)
    os.truncate(file, int(share * file.stat().st_size))
    assert torch.equal(crops(loaded(root, COPY).train), expected)


def test_damage_during_a_run_names_the_copy(root, cache):
    train = loaded(root, COPY).train
    (file,) = copies(cache)
    file.write_bytes(bytes(100) + file.read_bytes()[100:])
    with pytest.raises(DataError, match=f"{file.parent} was damaged during this run"):
        crops(train)


def test_a_copy_that_cannot_be_written_fails_the_run(root, cache):
    cache.write_text("a file, where a folder should be")
    assert "set STABGAP_CACHE" in failure(root, COPY)


def test_arrays_have_no_copy(root):
    assert "prescaled is for photographs" in failure(
        root, {"name": "digits", "loading": "prescaled"}
    )
