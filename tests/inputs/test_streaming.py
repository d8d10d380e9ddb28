"""The decode cache, and streaming files instead of holding them."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from inputs.miniatures import save, split_folders, tinted, tints_of
from inputs.tools import QUICK, loaded, pixels, resolved, tables, trained
from stabgap import DataError
from stabgap.data import cache as caching
from stabgap.data import images, loading
from stabgap.data.images import HeldImages, StreamedImages
from stabgap.data.source import Split
from stabgap.training.job import Job
from stabgap.training.run import execute

pytestmark = pytest.mark.usefixtures("cache")
HERE = {"path": "set", "size": 16}
PHOTOGRAPH = {"augment": "resized_crop", "resize": 18, "pad": 0}


@pytest.fixture
def root(tmp_path):
    split_folders(tmp_path / "set", "abcd", train=10, suffix="jpg", size=(30, 44), noise=40)
    return tmp_path


def watch(monkeypatch, module):
    """The files that a module opens from now on."""
    opened, real = [], module.open_image

    def noting(file, *more, **options):
        opened.append(file)
        return real(file, *more, **options)

    monkeypatch.setattr(module, "open_image", noting)
    return opened


@pytest.mark.parametrize("loading", ["hold", "stream"])
def test_files_are_decoded_or_checked_once(root, monkeypatch, loading):
    opened = watch(monkeypatch, caching)
    first = loaded(root, HERE | {"loading": loading})
    assert len(opened) == 48
    again = loaded(root, HERE | {"loading": loading}, seed=1, scenario={"class_order": "shuffled"})
    assert len(opened) == 48
    assert np.array_equal(pixels(first.train), pixels(again.train))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_processes_that_start_together_share_one_decoding(root, monkeypatch):
    forking, files = multiprocessing.get_context("fork"), sorted(map(str, root.rglob("*.jpg")))
    together, decodings, decode = forking.Barrier(3), forking.Value("i"), caching._decode

    def counted(*arguments):
        with decodings.get_lock():
            decodings.value += 1
        return decode(*arguments)

    def actor():
        together.wait()
        held = caching.decode_files(Split(files, np.zeros(48, int)), 16, 1).pixels
        assert tints_of(held[:8]) == [0, 0, 1, 1, 2, 2, 3, 3]

    monkeypatch.setattr(caching, "_decode", counted)
    actors = [forking.Process(target=actor, daemon=True) for _ in range(3)]
    for process in actors:
        process.start()
    for process in actors:
        process.join()
    assert ([process.exitcode for process in actors], decodings.value) == ([0, 0, 0], 1)


def test_the_cache_follows_added_removed_and_rewritten_files(tmp_path):
    folder = split_folders(tmp_path / "set", suffix="bmp") / "train/a"

    def seen():
        return tints_of(pixels(loaded(tmp_path, HERE).train))[:-3]

    assert seen() == [0, 0, 0]
    save(folder / "3.bmp", tinted(5))
    assert seen() == [0, 0, 0, 5]
    (folder / "0.bmp").unlink()
    assert seen() == [0, 0, 5]
    # As `cp -p` or `rsync` would: the same size and the same modification time.
    before = (folder / "1.bmp").stat()
    os.utime(
        save(folder / "1.bmp", tinted(9, (16, 16))), ns=(before.st_atime_ns, before.st_mtime_ns)
    )
    assert seen() == [9, 0, 5]


@pytest.mark.parametrize("suffix", ["npy", "json"])
def test_a_damaged_cache_entry_is_rebuilt(root, cache, suffix):
    expected = pixels(loaded(root, HERE).train)
    entries = list(cache.glob(f"*.{suffix}"))
    assert len(entries) == 2
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[: entry.stat().st_size // 2])
    assert np.array_equal(pixels(loaded(root, HERE).train), expected)


def test_a_cache_that_cannot_be_written_costs_only_time(root, cache):
    cache.write_text("a file, where a folder should be")
    assert len(pixels(loaded(root, HERE).train)) == 40


def test_a_passing_read_error_is_not_remembered(root, monkeypatch):
    def unplugged(file, *_, **__):
        raise DataError(f"{file}: Input/output error")

    with monkeypatch.context() as patch, pytest.raises(DataError, match="48 unreadable"):
        patch.setattr(caching, "open_image", unplugged)
        loaded(root, HERE)
    assert len(loaded(root, HERE).train.labels) == 40


def test_a_full_cache_drops_what_was_used_longest_ago_and_nothing_foreign(root, cache, monkeypatch):
    loaded(root, HERE)
    old = set(cache.glob("*.npy"))
    np.save(cache / "my-notes.npy", np.zeros(9999))
    (cache / "my-notes.json").write_text("{}")
    for file in cache.iterdir():
        os.utime(file, (1, 1))
    monkeypatch.setattr(caching, "CACHE_BYTES", 48 * 15 * 15 * 3 + 500)
    loaded(root, HERE | {"size": 15})
    left = set(cache.glob("*.npy"))
    assert (len(left), left & old) == (3, set())
    assert cache / "my-notes.npy" in left


def test_a_split_too_large_to_hold_is_streamed(root, monkeypatch):
    assert isinstance(loaded(root, HERE).train, HeldImages)
    monkeypatch.setattr(loading, "HOLD_BYTES", 20 * 16 * 16 * 3)
    data = loaded(root, HERE)
    assert (type(data.train), type(data.test)) == (StreamedImages, HeldImages)


def spec(**data):
    training = {"epochs": 3, "batch_size": 8, "checkpoint_seconds": 0}
    return QUICK | {"data": HERE | data, "training": training, "evaluation.first_steps": 1}


@pytest.mark.parametrize(
    "data",
    [
        {"augment": "none"},
        {"augment": "crop_flip"},
        {"augment": "resized_crop", "resize": [20, 24]},
        {"corruptions": ["gaussian_noise"]},
        PHOTOGRAPH,
    ],
    ids=str,
)
def test_streamed_and_held_images_give_the_same_rows(root, data):
    held, streamed = (trained(spec(loading=way, **data), root) for way in ("hold", "stream"))
    assert len(held["losses"]) == 6
    assert held == streamed


@pytest.mark.parametrize("data", [{}, PHOTOGRAPH], ids=["frames", "originals"])
def test_streamed_batches_do_not_depend_on_the_decoding_threads(root, monkeypatch, data):
    train = loaded(root, HERE | data | {"loading": "stream"}).train

    def epoch(threads, seed):
        monkeypatch.setattr(images, "ThreadPoolExecutor", lambda _: ThreadPoolExecutor(threads))
        plan = np.arange(40)[::-1].reshape(5, 8)
        return torch.cat(list(train.batches(plan, np.random.default_rng(seed))))

    assert torch.equal(epoch(1, 0), epoch(5, 0))
    assert not torch.equal(epoch(1, 0), epoch(1, 1))


@pytest.mark.parametrize("data", [{}, PHOTOGRAPH], ids=["frames", "originals"])
def test_a_streamed_run_resumes_exactly(root, data):
    stated = resolved(spec(loading="stream", **data)).model_dump(mode="json")
    place = {"data_root": str(root), "artifacts": str(root / "artifacts"), "threads": 1}
    whole = list(execute(Job(stated, **place)))
    cut = next(
        n
        for n, event in enumerate(whole)
        if event.kind == "artifact" and (event.data["task"], event.data["epoch"]) == (2, 1)
    )
    resumed = execute(Job(stated, checkpoints=[whole[cut].data["path"]], folder="again", **place))
    expected = tables(whole[cut:])
    assert [row["epoch"] for row in expected["losses"]] == [2, 3]
    assert tables(resumed) == expected


def test_streaming_reads_ahead_but_only_by_two_batches(root):
    train, asked = loaded(root, HERE | {"loading": "stream"}).train, []

    def plan():
        for indices in np.arange(40).reshape(10, 4):
            asked.append(indices)
            yield indices

    batches = train.batches(plan())
    next(batches)
    assert len(asked) == 3
    assert len(list(batches)) == 9


def test_a_file_that_vanishes_during_a_run_is_named(root):
    train = loaded(root, HERE | {"loading": "stream"}).train
    (root / "set/train/c/4.jpg").unlink()
    with pytest.raises(DataError, match=r"c/4\.jpg: No such file"):
        pixels(train)
