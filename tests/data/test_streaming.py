"""The decode cache, and streaming files instead of holding them."""

import multiprocessing
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

from data.miniatures import save, split_folders, tinted, tints_of
from stabgap import DataError
from stabgap.data import source
from stabgap.data.images import cached as caching
from stabgap.data.images import loading
from stabgap.data.images.batches import HeldImages, StreamedImages
from stabgap.data.images.decoding import Framing
from stabgap.data.source import Split
from stabgap.training.job import Job
from stabgap.training.run import execute
from support.inputs import QUICK, loaded, pixels, resolved, tables, trained

pytestmark = pytest.mark.usefixtures("cache")
HERE = {"path": "set", "size": 16}
PHOTOGRAPH = {"augment": "resized_crop", "resize": 18, "pad": 0}


@pytest.fixture
def root(tmp_path):
    split_folders(tmp_path / "set", "abcd", train=10, suffix="jpg", size=(30, 44), noise=40)
    return tmp_path


def watch(monkeypatch):
    """The image files that are opened from now on."""
    opened, real = [], source.open_image

    def noting(file, *more, **options):
        opened.append(file)
        return real(file, *more, **options)

    monkeypatch.setattr(source, "open_image", noting)
    return opened


@pytest.mark.parametrize("loading", ["hold", "stream"])
def test_files_are_decoded_or_checked_once(root, monkeypatch, loading):
    opened = watch(monkeypatch)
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
        held = caching.decode_files(Split(files, np.zeros(48, int)), Framing(16), 1).pixels
        assert tints_of(held[:8]) == [0, 0, 1, 1, 2, 2, 3, 3]

    monkeypatch.setattr(caching, "_decode", counted)
    actors = [forking.Process(target=actor, daemon=True) for _ in range(3)]
    for process in actors:
        process.start()
    for process in actors:
        process.join()
    assert ([process.exitcode for process in actors], decodings.value) == ([0, 0, 0], 1)


def test_the_cache_follows_added_removed_and_rewritten_files(tmp_path):
    folder = split_folders(tmp_path / "set", suffix="bmp", noise=9) / "train/a"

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


def test_a_cache_that_cannot_be_written_costs_only_time(root, cache):
    cache.write_text("a file, where a folder should be")
    assert len(pixels(loaded(root, HERE).train)) == 40


def test_a_passing_read_error_is_not_remembered(root, monkeypatch):
    def unplugged(file, *_, **__):
        raise DataError(f"{file}: Input/output error")

    with monkeypatch.context() as patch, pytest.raises(DataError, match="48 unreadable"):
        patch.setattr(source, "open_image", unplugged)
        loaded(root, HERE)
    assert len(loaded(root, HERE).train.labels) == 40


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
        {"interpolation": "bicubic", "resize": 19},
        {"randaugment": True},
    ],
    ids=str,
)
def test_streamed_and_held_images_give_the_same_rows(root, data):
    held, streamed = (trained(spec(loading=way, **data), root) for way in ("hold", "stream"))
    assert len(held["losses"]) == 6
    assert held == streamed


each_route = pytest.mark.parametrize(
    "data",
    [
        {"loading": "stream"},
        {"loading": "stream"} | PHOTOGRAPH,
        {"loading": "prescaled"} | PHOTOGRAPH,
        {"loading": "hold", "randaugment": True},
    ],
    ids=["frames", "originals", "prescaled", "randaugment"],
)


@each_route
def test_streamed_batches_do_not_depend_on_the_decoding_threads(root, monkeypatch, data):
    train = loaded(root, HERE | data).train

    def epoch(threads, seed):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        plan = np.arange(40)[::-1].reshape(5, 8)
        return torch.cat(list(train.batches(plan, np.random.default_rng(seed))))

    assert torch.equal(epoch(1, 0), epoch(5, 0))
    assert not torch.equal(epoch(1, 0), epoch(1, 1))


@pytest.mark.parametrize("data", [{}, {"interpolation": "bicubic"}, {"randaugment": True}], ids=str)
def test_decoding_takes_one_thread_for_each_core(root, data):
    # torch shares an operation among threads only if its image is large.
    train = loaded(root, PHOTOGRAPH | {"path": "set", "size": 128, "resize": 146} | data).train
    cores, process, usual = 4, psutil.Process(), torch.get_num_threads()
    torch.set_num_threads(cores)
    try:
        torch.ones(1 << 20).sum()  # this starts the team that training would have
        before = process.num_threads()
        epoch = train.batches(np.arange(40).reshape(5, 8), np.random.default_rng(0))
        most = max(process.num_threads() for _ in epoch)
        with ThreadPoolExecutor(1) as later:
            assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == cores
    finally:
        torch.set_num_threads(usual)
    assert before < most <= before + cores


@each_route
def test_a_streamed_run_resumes_exactly(root, data):
    stated = resolved(spec(**data)).model_dump(mode="json")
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


@each_route
def test_a_pass_can_start_at_any_batch_without_reading_the_earlier(root, monkeypatch, data):
    train, plan = loaded(root, HERE | data).train, np.arange(40).reshape(5, 8)
    whole = list(train.batches(plan, np.random.default_rng(0)))
    opened = watch(monkeypatch)
    rest = list(train.batches(plan, np.random.default_rng(0), 3))
    assert torch.equal(torch.cat(rest), torch.cat(whole[3:]))
    assert len(opened) == (16 if data["loading"] == "stream" else 0)


@pytest.mark.parametrize(("room", "again"), [(40, 0), (25, 15), (0, 40)])
def test_evaluation_decodes_again_only_what_it_had_no_room_for(root, monkeypatch, room, again):
    monkeypatch.setenv("STABGAP_CACHE_GB", str(4 * room * 18 * 18 * 3 / 1e9))
    expected = pixels(loaded(root, HERE | PHOTOGRAPH | {"loading": "stream"}).train)
    train, opened = loaded(root, HERE | PHOTOGRAPH).train, watch(monkeypatch)
    for _ in range(3):
        assert np.array_equal(pixels(train), expected)
    assert len(opened) == 40 + 2 * again


def test_no_frames_are_kept_on_a_disk_that_others_are_filling(root, monkeypatch):
    train, opened = loaded(root, HERE | PHOTOGRAPH).train, watch(monkeypatch)
    usage = shutil.disk_usage(root)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=usage.free // 3))
    assert np.array_equal(pixels(train), pixels(train))
    assert len(opened) == 80


def test_frames_that_cannot_be_kept_cost_only_time(root, monkeypatch):
    expected = pixels(loaded(root, HERE | PHOTOGRAPH).train)
    monkeypatch.setenv("STABGAP_CACHE", str(root / "set/train/a/0.jpg"))
    train = loaded(root, HERE | PHOTOGRAPH).train
    assert np.array_equal(pixels(train), expected)
    assert np.array_equal(pixels(train), expected)


@pytest.mark.parametrize("way", ["hold", "stream", "prescaled"])
def test_the_content_of_images_follows_their_input_and_not_their_place(root, way):
    def content(**data):
        return loaded(root, HERE | {"loading": way} | data).train.content_of(np.arange(20, 30))

    before = content()
    shutil.copytree(root / "set", root / "copy")
    save(root / "copy/train/a/0.jpg", tinted(7))
    assert content(path="copy", augment="none") == before
    save(root / "copy/train/c/0.jpg", tinted(7))
    changes = [{"path": "copy"}, {"interpolation": "bicubic"}, {"resize": 17}, {"std": [2]}]
    changes += [{"corruptions": ["blur"]}, {"corruptions": ["blur"], "severity": 5}]
    assert len({before, *(content(**change) for change in changes)}) == 7


def test_images_too_large_for_the_device_give_the_same_batches(root, monkeypatch):
    def epoch():
        train = loaded(root, HERE).train
        batches = list(train.batches(np.arange(40).reshape(5, 8), np.random.default_rng(0)))
        return torch.cat(batches), train.waited_seconds

    resident, waited = epoch()
    monkeypatch.setattr("stabgap.data.images.batches.usable_memory", lambda _: 1000)
    fetched, waited_then = epoch()
    assert torch.equal(resident, fetched)
    assert waited == 0 < waited_then
