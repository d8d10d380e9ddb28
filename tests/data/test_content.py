"""The fingerprint of a run's images follows their content, and nothing else."""

import os
import shutil

import numpy as np
import pytest

from data.miniatures import save, split_folders, tinted
from stabgap.data.images import cached as caching
from stabgap.data.source import Split
from support.inputs import loaded

pytestmark = pytest.mark.usefixtures("cache")
each_way = pytest.mark.parametrize("loading", ["hold", "stream"])


@pytest.fixture
def folder(tmp_path):
    return split_folders(tmp_path / "set", suffix="bmp", noise=9)


def content(path, loading="auto", **more):
    return loaded(path.parent, {"path": path.name, "size": 16, "loading": loading} | more).content


@each_way
def test_touching_copying_or_moving_files_keeps_it(folder, loading):
    before = content(folder, "hold")
    for file in folder.rglob("*.bmp"):
        os.utime(file, (1, 1))
    assert content(folder, loading) == before
    assert content(shutil.copytree(folder, folder.with_name("copy")), loading) == before
    assert content(folder.rename(folder.with_name("moved")), loading) == before


@each_way
@pytest.mark.parametrize("split", ["train", "test"])
def test_one_other_image_of_the_same_size_and_date_changes_it(folder, loading, split):
    before, file = content(folder, loading), folder / split / "b/0.bmp"
    stat = file.stat()
    os.utime(save(file, tinted(9, (16, 16))), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert file.stat().st_size == stat.st_size
    assert content(folder, loading) != before


def test_a_skipped_file_is_no_part_of_it(folder):
    before = content(folder)
    (folder / "train/a/00.bmp").write_text("not an image")
    assert content(folder, skip_unreadable=True) == before


def test_another_bounding_box_changes_it(folder):
    def boxed(right):
        split = Split([str(folder / "train/a/0.bmp")], [0], np.array([[0, 0, right, 8]]))
        return caching.decode_files(split, None, 1).facts["digest"].tobytes()

    assert boxed(8) == boxed(8) != boxed(9)


@each_way
def test_a_second_run_reads_no_file_for_it(folder, monkeypatch, loading):
    before = content(folder, loading)
    monkeypatch.setattr(caching, "_digest", lambda file, _: pytest.fail(f"{file} was read again"))
    assert content(folder, loading) == before


def test_arrays_keep_it_in_any_file_and_change_it_with_one_pixel_or_label(tmp_path):
    def stored(name, x, y, write=np.savez):
        write(tmp_path / name, x=x, y=y)
        return content(tmp_path / name)

    x = np.random.default_rng(0).integers(256, size=(2000, 4, 4), dtype=np.uint8)
    y = np.arange(2000) % 2
    before = stored("a.npz", x, y)
    assert stored("b.npz", x, y, np.savez_compressed) == before
    assert stored("c.npz", x, 1 - y) != before
    assert stored("d.npz", x.reshape(-1, 2, 8), y) != before
    x[-1, -1, -1] ^= 1
    assert stored("e.npz", x, y) != before


@pytest.mark.parametrize("change", ["train/a/1.bmp", "test/b/0.bmp"])
def test_the_hash_of_the_source_follows_the_files_and_not_the_seed_or_the_tasks(folder, change):
    def source(size=16, **sections):
        return loaded(folder.parent, {"path": "set", "size": size}, **sections).source_content

    before = source()
    assert source(8, seed=3, scenario={"name": "homogeneous", "class_order": "shuffled"}) == before
    save(folder / change, tinted(9, (16, 16)))
    assert source() != before
