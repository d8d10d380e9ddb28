"""The one disk cache: damage is found and mended, and all kinds of entry share one budget."""

import gc
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from data.miniatures import split_folders
from data.test_overlap import parquet, stream
from stabgap.data import cache as caching
from stabgap_service.settings import Settings
from support.inputs import pixels
from support.local_api import api

pytestmark = pytest.mark.usefixtures("cache")
HERE = {"size": 16}
PHOTOGRAPH = HERE | {"augment": "resized_crop", "resize": 18, "pad": 0}


@pytest.fixture
def root(tmp_path):
    split_folders(tmp_path / "set", train=4, size=(30, 44), noise=40)
    return tmp_path


def flip_a_block(content):
    middle = len(content) * 2 // 3
    return content[:middle] + bytes(b ^ 64 for b in content[middle:][:16]) + content[middle + 16 :]


def cut_short(content):
    return content[: len(content) // 2]


@pytest.mark.parametrize("damage", [flip_a_block, cut_short])
@pytest.mark.parametrize("kind", ["decoded", "prescaled", "parquet"])
def test_damage_to_any_cached_file_is_found_and_the_entry_made_again(root, cache, kind, damage):
    def seen():
        data = stream(root, **settings)
        return pixels(data.train).tobytes(), pixels(data.test).tobytes(), data.content, data.notes

    settings = HERE | {
        "loading": {"decoded": "auto", "prescaled": "prescaled", "parquet": "stream"}[kind]
    }
    if kind == "parquet":
        parquet(root / "table", {"train": range(4), "test": range(4, 6)})
        settings["path"] = str(root / "table")
    expected = seen()
    files = [file for file in cache.rglob("*") if file.is_file() and file.stat().st_size]
    files = [file for file in files if kind == "decoded" or kind in file.relative_to(cache).parts]
    assert files
    for file in sorted(files, key=lambda file: -file.stat().st_size):
        sound = file.read_bytes()
        file.write_bytes(damage(sound))
        assert seen() == expected, file
        assert file.read_bytes() == sound, file


@pytest.mark.parametrize("loading", ["hold", "prescaled"])
def test_unpacked_files_are_checked_when_they_are_read_and_only_then(
    root, cache, monkeypatch, loading
):
    def seen():
        data = stream(root, path=str(root / "table"), loading=loading)
        return pixels(data.train).tobytes(), pixels(data.test).tobytes(), data.source_content

    def recorded(file):
        read.append(file)
        return blocks_of(file)

    parquet(root / "table", {"train": range(4), "test": range(4, 6)})
    expected, read, blocks_of = seen(), [], caching.blocks_of
    monkeypatch.setattr(caching, "blocks_of", recorded)
    assert seen() == expected
    assert read and not [file for file in read if "-row-" in file]
    first, second, *_ = sorted(cache.glob("parquet/**/train-row-*"))
    first.write_bytes(second.read_bytes())
    assert seen() == expected


class User:
    pass


def fill(kind, key, user, age=None):
    folder = caching.entry(kind, key, lambda new: (new / "x").write_bytes(bytes(3000)), user=user)
    if age is not None:
        os.utime(folder, (age, age))
    return folder


def test_all_kinds_share_one_budget_and_what_was_used_longest_ago_goes(cache, monkeypatch):
    monkeypatch.setenv("STABGAP_CACHE_GB", "0.00001")
    kinds = ["parquet", "prescaled", "decoded"]
    first, second, third = (fill(kind, 0, User(), age) for age, kind in enumerate(kinds))
    (cache / "decoded/notes.txt").write_bytes(bytes(20_000))
    assert fill("parquet", 0, User()) == first
    caching.FeatureCache().write("piece", {"h": np.zeros(3000, np.uint8)})
    assert [folder.exists() for folder in (first, second, third)] == [True, False, True]
    assert (cache / "decoded/notes.txt").exists()
    used = caching.usage()
    assert (used["parquet"], used["prescaled"], used["features"] // 1000) == (3000, 0, 3)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_an_entry_stays_while_any_process_uses_it_and_goes_once_that_is_killed(monkeypatch):
    monkeypatch.setenv("STABGAP_CACHE_GB", "0")
    forking = multiprocessing.get_context("fork")
    made, user = forking.SimpleQueue(), User()

    def use():
        made.put(fill("parquet", "used_elsewhere", None))
        signal.pause()

    (process := forking.Process(target=use, daemon=True)).start()
    used_elsewhere, used_here = made.get(), fill("prescaled", "used_here", user)
    fill("decoded", 1, User())
    assert used_elsewhere.exists() and used_here.exists()
    process.kill()
    process.join()
    del user
    fill("decoded", 2, User())
    assert not used_elsewhere.exists() and not used_here.exists()


def test_a_process_that_outlives_a_deleted_cache_still_protects_its_entries(cache, monkeypatch):
    monkeypatch.setenv("STABGAP_CACHE_GB", "0")
    fill("decoded", 0, User())
    shutil.rmtree(cache)
    folder = fill("prescaled", 0, user := User())
    trim = "import os, stabgap.data.cache as cache; cache.entry('decoded', os.getpid(), print)"
    subprocess.run([sys.executable, "-c", trim], check=True)
    assert folder.exists()
    del user
    subprocess.run([sys.executable, "-c", trim], check=True)
    assert not folder.exists()


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_what_a_killed_process_half_made_is_deleted_even_within_the_budget():
    def die(folder):
        (folder / "x").write_bytes(bytes(100))
        os.kill(os.getpid(), signal.SIGKILL)

    forking = multiprocessing.get_context("fork")
    (process := forking.Process(target=caching.entry, args=("prescaled", 0, die))).start()
    process.join()
    assert caching.usage()["prescaled"] == 100
    fill("decoded", 0, User())
    assert caching.usage()["prescaled"] == 0


def test_kept_frames_count_while_their_run_lives(root):
    train = stream(root, **PHOTOGRAPH).train
    pixels(train)
    assert caching.usage()["frames"] == 8 * 18 * 18 * 3
    del train
    gc.collect()
    assert caching.usage()["frames"] == 0


def test_the_disk_report_shows_the_cache_and_its_budget(tmp_path, monkeypatch):
    monkeypatch.setenv("STABGAP_CACHE_GB", "2")
    fill("parquet", 0, User())
    with api(Settings(home=tmp_path / "home")) as http:
        shown = http.get("/v1/disk").json()["cache"]
    assert shown["budget_bytes"] == 2_000_000_000
    assert {kind: size for kind, size in shown["bytes"].items() if size} == {"parquet": 3000}
