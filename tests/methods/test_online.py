"""One pass: what the stream and the memory see, and a resume in mid-stream."""

from collections import Counter

import numpy as np
import pytest
import torch

from stabgap.methods.memory import Memory
from stabgap.spec.schema import MemoryConfig
from support.tiny_runs import ONLINE, SCENARIOS, Run, artifacts, attempt, messages, tables, tiny

BALANCED = {"memory.total": 30, "memory.selection": "balanced"}
FEW = {"data.train_per_class": 9, "data.test_per_class": 4}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_each_image_streams_once_and_is_offered_after_its_last_update(scenario):
    steps = []

    def watch(run, phase, optimiser, batch):
        steps.append((batch, run.memory.offered, optimiser.inner.param_groups[0]["lr"]))

    settings = SCENARIOS[scenario] | ONLINE | BALANCED | FEW | {"training.updates_per_batch": 2}
    run = Run("er", settings, watch).through(3)
    batches, offered, rates = zip(*steps, strict=True)
    first = [batch.offer.images.tolist() for batch in batches[1::2]]
    for one, other in zip(batches[::2], batches[1::2], strict=True):
        assert one.offer is None
        assert one.split(one.x)["stream"].equal(other.split(other.x)["stream"])
    assert run.place.step == len(steps)
    assert sorted(image for batch in first for image in batch) == [*run.data.train_through(3)]
    assert (*offered[2::2], run.memory.offered) == tuple(np.cumsum([len(batch) for batch in first]))
    assert offered[1::2] == offered[::2]
    assert set(batches[-1].note["replay"]) != set(batches[-2].note["replay"])
    assert set(rates) == {0.05}
    assert np.bincount(run.data.train.labels[run.memory.indices]).tolist() == [3] * 10


@pytest.mark.parametrize("online", [False, True])
def test_momentum_crosses_a_boundary_only_online(online):
    steps = []

    def watch(run, phase, optimiser, batch):
        weight = run.net.head.weights[0]
        steps.append((run.task.number, optimiser.inner.state[weight]["momentum_buffer"].clone()))

    settings = FEW | {"training.weight_decay": 0} | (ONLINE if online else {})
    run = Run(settings=settings, watch=watch).through(1)
    run.net.head.weights[0].register_hook(torch.zeros_like)
    run.through(2)
    before = [buffer for task, buffer in steps if task == 1][-1]
    after = next(buffer for task, buffer in steps if task == 2)
    assert before.any()
    torch.testing.assert_close(after, 0.9 * before * online)


def test_a_balanced_memory_is_even_and_keeps_early_and_late_images_equally_often():
    labels, kept = np.repeat([0, 1, 2], [40, 40, 2]), Counter()
    for seed in range(200):
        rng = np.random.default_rng(seed)
        config = MemoryConfig(total=12, selection="balanced")
        memory = Memory(config, np.zeros(0, np.int64), labels=labels, ranks=rng.permutation(82))
        for batch in np.array_split(np.arange(82), 9):
            memory.offer(batch, rng)
        assert np.bincount(labels[memory.indices]).tolist() == [5, 5, 2]
        kept.update(memory.indices // 20)
    assert [kept[part] for part in range(4)] == pytest.approx([500] * 4, rel=0.1)


STIRRED = FEW | {
    "training.checkpoint_seconds": 0,
    "training.updates_per_batch": 2,
    "data.augment": "crop_flip",
    "data.pad": 1,
    "evaluation.first_steps": 3,
    "scenario.stop_after_task": 2,
}


@pytest.mark.parametrize(
    ("scenario", "method", "settings"),
    [
        ("class", "er", BALANCED),
        ("task", "derpp", {"memory.total": 30}),
        ("domain", "mir", BALANCED | {"data.train_per_class": 3}),
        ("homogeneous", "agem", {"training.optimizer": "adam", "training.lr": 0.001}),
        ("blurry", "er_ace", BALANCED),
    ],
)
def test_a_resume_in_mid_stream_is_exact(tmp_path, scenario, method, settings):
    spec = tiny(method, SCENARIOS[scenario] | ONLINE | STIRRED | settings)
    whole = attempt(spec, artifacts=str(tmp_path))
    saved = artifacts(whole, "checkpoint")
    end = next(n for n, item in enumerate(saved) if item["task_end"])
    # Between two updates of a batch, at the boundary, and just before and after it.
    for checkpoint in (saved[2], *saved[end - 1 : end + 2]):
        rest = whole[[event.data for event in whole].index(checkpoint) + 1 :]
        resumed = attempt(spec, artifacts=str(tmp_path), checkpoints=[checkpoint["path"]])
        assert ("inside epoch 1" in messages(resumed)[0]) != checkpoint["task_end"]
        assert tables(resumed) == tables(rest)
        assert artifacts(resumed, "weights") == artifacts(rest, "weights")


@pytest.mark.parametrize("method", ["gdumb", "er", "ssil"])
def test_notice_pauses_an_offline_epoch_too(tmp_path, monkeypatch, method):
    settings = {"training.batch_size": 12, "training.checkpoint_seconds": 1e6, "memory.total": 40}
    spec = tiny(method, FEW | settings | {"scenario.stop_after_task": 2})
    whole = attempt(spec, artifacts=str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr("stabgap.training.job._notice", True)
        warned = attempt(spec, artifacts=str(tmp_path))
    checkpoint = [item for item in artifacts(warned, "checkpoint") if "step" in item][-2]
    before = warned[: [event.data for event in warned].index(checkpoint)]
    resumed = attempt(spec, artifacts=str(tmp_path), checkpoints=[checkpoint["path"]])
    assert tables(before + resumed) == tables(whole)
    assert artifacts(resumed, "weights") == artifacts(whole, "weights")[1:]
