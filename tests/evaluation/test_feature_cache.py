"""Frozen features are computed once, and a run's rows do not depend on where they came from."""

import errno
import multiprocessing
import os
import signal
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

import stabgap
from stabgap.data.cache import BUDGET_SETTING as SETTING
from stabgap.data.cache import FeatureCache
from stabgap.evaluation.features import embed
from stabgap.nets.net import Chain
from support.minute import TRANSFORMER, minute_vit
from support.tiny_runs import Run, tables

IMAGES = 24 + 10


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STABGAP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "features"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    torch.manual_seed(0)
    torch.save(minute_vit().state_dict(), file := tmp_path_factory.mktemp("vit") / "w.pt")
    return str(file)


@pytest.fixture
def start(weights, cache):
    def run(method="simplecil", settings=None):
        loaded = {"model.pretrained": weights, "data.size": 8}
        return Run(method, TRANSFORMER[method] | loaded | (settings or {}))

    return run


@contextmanager
def counting(then=lambda counts: None):
    """How often each image goes through an unprompted backbone. Batches of one are probes."""
    counts = Counter()

    def note(module, inputs):
        if type(module) is Chain and len(inputs[0]) > 1 and inputs[0].any():
            counts.update(image.numpy().tobytes() for image in inputs[0])
            then(counts)

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield counts


def features_of(run):
    return embed(run.net, run.data.train, np.arange(10 * 24), [None])[None]


def pieces(cache):
    return [file for file in cache.glob("*/*") if file.name != "lock"]


def test_tasks_seeds_orders_and_classifiers_share_one_pass(start):
    stored = {"name": "knn", "fit_on": "stored"}
    by_layer = {"evaluation.classifiers": [stored, {"name": "nmc_oracle", "layer": 1}]}
    with counting() as counts:
        for seed, settings in enumerate([{}, by_layer, {"scenario.sizes": [5, 5]}]):
            run = start("simplecil", settings | {"seed": seed, "scenario.class_order": "shuffled"})
            run.through(run.tasks)
    assert (len(counts), set(counts.values())) == (10 * IMAGES, {1})


def test_only_the_classes_that_a_run_reaches_are_embedded(start):
    with counting() as counts:
        start().through(1)
    assert counts.total() == 4 * IMAGES


@pytest.mark.parametrize("method", ["l2p", "aper"])
def test_the_plain_half_of_a_method_comes_from_simplecils_features(start, method):
    start().through(3)
    run = start(method, {"training.epochs": 1}).begin(2)
    passes = []
    with run.net.extractor.vit.patch_embed.register_forward_hook(lambda *a: passes.append(a[2])):
        found = embed(run.net, run.data.test, run.data.test.of_classes(range(7)), [None])[None]
    assert sum(len(batch) for batch in passes if len(batch) > 1) == 70
    expected = run.net.features(run.data.test.in_order(run.data.test.of_classes(range(7))))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("method", ["simplecil", "l2p", "aper"])
def test_rows_and_weights_are_the_same_off_cold_and_filled_by_another_order(
    start, method, monkeypatch, tmp_path
):
    def outcome():
        run = start(method, {"training.epochs": 1}).through(3)
        return tables(run.events), [t.tolist() for t in run.state_dict()[0].values()]

    cold = outcome()
    monkeypatch.setenv("STABGAP_CACHE", str(tmp_path / "other"))
    start("simplecil", {"seed": 5, "scenario.class_order": "shuffled"}).through(3)
    assert outcome() == cold
    monkeypatch.setenv("STABGAP_CACHE", str(tmp_path / "off"))
    monkeypatch.setenv(SETTING, "0")
    assert outcome() == cold
    assert not (tmp_path / "off" / "features").exists()


def test_a_feature_is_the_same_whatever_is_asked_with_it(start, monkeypatch):
    monkeypatch.setenv(SETTING, "0")
    run, some = start().begin(1), np.array([200, 3, 77, 3])
    # This network's features depend on their batch far more than rounding makes them.
    run.net.extractor.register_forward_pre_hook(lambda _, x: x[0] - x[0].mean())
    assert embed(run.net, run.data.train, some, [None])[None].equal(features_of(run)[some])


def nudge(run):
    run.net.extractor.stages[0].norm.bias.data += 1


def hook(run):
    run.net.extractor.register_forward_pre_hook(lambda _, x: x[0].flip(3))


@pytest.mark.parametrize(
    ("settings", "change"),
    [
        ({"data.mean": [0.1]}, None),
        ({"data.size": 8, "data.resize": 10}, None),
        ({"training.precision": "bf16"}, None),
        ({}, nudge),
        ({}, hook),
    ],
)
def test_whatever_changes_the_numbers_changes_the_key(start, settings, change, monkeypatch):
    before, run = features_of(start().begin(1)), start("simplecil", settings).begin(1)
    if change:
        change(run)
    found = features_of(run)
    monkeypatch.setenv(SETTING, "0")
    assert found.equal(features_of(run))
    assert not found.equal(before)


def test_weights_that_change_though_declared_frozen_leave_nothing_stale(start):
    run = start().begin(1)
    before = features_of(run)
    nudge(run)
    torch.testing.assert_close(features_of(run), before + 1)


def test_a_damaged_piece_alone_is_computed_again(start, cache):
    run = start().begin(1)
    before, (cut, flipped, *_) = features_of(run), pieces(cache)
    cut.write_bytes(cut.read_bytes()[:100])
    content = bytearray(flipped.read_bytes())
    content[1000] ^= 1
    flipped.write_bytes(content)
    with counting() as counts:
        assert features_of(run).equal(before)
    assert counts.total() == 2 * 24


def test_a_cache_that_cannot_be_made_or_is_full_costs_only_time(start, cache, monkeypatch, caplog):
    def full(file, _):
        file.write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run = start().begin(1)
    cache.parent.mkdir(exist_ok=True)
    cache.touch()
    blocked = features_of(run)
    cache.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", full)
        assert features_of(run).equal(blocked)
    assert {file.name for file in cache.glob("*/*")} <= {"lock"}
    assert caplog.text.count("No space left on device") == 1
    assert features_of(run).equal(blocked)


def test_past_the_limit_the_pieces_used_longest_ago_go(cache, monkeypatch):
    monkeypatch.setenv(SETTING, "0.0001")
    store, keys = FeatureCache(), [f"{n:02x}" * 16 for n in range(30)]
    for age, key in enumerate(keys):
        before = set(pieces(cache))
        store.write(key, {"h": np.zeros(10_000, np.uint8)})
        os.utime(*(set(pieces(cache)) - before), (age, age))
        assert store.read(keys[0], ["h"])
        assert sum(file.stat().st_size for file in pieces(cache)) <= 100_000
    assert {key for key in keys if store.read(key, ["h"])} == {keys[0], *keys[-8:]}


@pytest.mark.parametrize("stated", ["10GB", "-1", "nan"])
def test_a_limit_that_is_no_size_is_refused(monkeypatch, stated):
    monkeypatch.setenv(SETTING, stated)
    with pytest.raises(stabgap.StabgapError, match=f"{SETTING}={stated} is not a size"):
        FeatureCache()


@pytest.fixture
def fork():
    """Forked, a process has torch already. It may use no pool of threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield multiprocessing.get_context("fork")
    torch.set_num_threads(threads)


def test_processes_that_start_together_share_the_work(start, fork):
    run, done, all_busy = start().begin(1), fork.SimpleQueue(), fork.Barrier(3, timeout=60)

    def fill():
        # Each waits inside its first piece, so all three hold one at the same time.
        with counting(lambda counts: counts.total() == 24 and all_busy.wait()) as counts:
            total = features_of(run).double().sum().item()
        done.put((counts.total(), total))

    for process in (processes := [fork.Process(target=fill) for _ in range(3)]):
        process.start()
    for process in processes:
        process.join()
        assert process.exitcode == 0
    embedded, totals = zip(*(done.get() for _ in processes), strict=True)
    assert sum(embedded) == 10 * 24
    assert set(totals) == {features_of(run).double().sum().item()}


def test_a_killed_process_loses_only_its_last_piece(start, fork):
    run = start().begin(1)

    def die_in_the_fourth():
        with counting(lambda counts: counts.total() > 72 and os.kill(os.getpid(), signal.SIGKILL)):
            features_of(run)

    (process := fork.Process(target=die_in_the_fourth)).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    with counting() as counts:
        features_of(run)
    assert counts.total() == 7 * 24
