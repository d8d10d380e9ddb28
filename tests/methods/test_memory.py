"""Which images are kept."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stabgap.methods.memory import Memory, herd
from stabgap.spec.schema import MemoryConfig
from support.tiny_runs import Run, rows


def memory(**config):
    return Memory(MemoryConfig(**config), np.zeros(0, np.int64))


@given(st.integers(3, 20), st.integers(0, 1000))
def test_herding_follows_its_definition_and_shrinks_by_truncating(images, seed):
    h = np.random.default_rng(seed).normal(size=(images, 4))
    unit, picks = h / np.linalg.norm(h, axis=1, keepdims=True), []
    for k in range(1, images + 1):
        errors = np.linalg.norm(unit.mean(0) - (unit + unit[picks].sum(0)) / k, axis=1)
        errors[picks] = np.inf
        picks.append(int(errors.argmin()))
    assert picks[0] == np.linalg.norm(unit - unit.mean(0), axis=1).argmin()
    for count in (1, images // 2, images, images + 3):
        assert herd(torch.tensor(h), count).tolist() == picks[:count]


@pytest.mark.parametrize("selection", ["random", "herding", "first"])
@pytest.mark.parametrize(
    ("size", "quotas"),
    [
        ({"memory.per_class": 3}, [3, 3, 3]),
        ({"memory.total": 45}, [11, 6, 4]),
        ({"memory.total": 45, "memory.rounding": "ceil"}, [12, 7, 5]),
    ],
    ids=str,
)
def test_every_class_keeps_its_quota_of_the_images_it_had(selection, size, quotas):
    run, earlier = Run("finetune", size | {"memory.selection": selection, "training.epochs": 1}), {}
    for number, quota in enumerate(quotas, 1):
        held, task = run.through(number).memory.indices, run.task
        assert len(set(held)) == len(held) == quota * len(task.seen)
        for label in task.seen:
            kept = held[task.images.labels[held] == label].tolist()
            assert len(kept) == quota
            assert kept == earlier.get(label, kept)[:quota]
            earlier[label] = kept


def test_herding_uses_the_weights_at_the_tasks_end():
    run = Run("icarl", {"memory.per_class": 3}).through(2)
    images = run.task.images.of_classes(range(6, 7))
    assert run.memory.indices[-3:].tolist() == images[herd(run.task.features(images), 3)].tolist()


def test_variants_of_one_seed_draw_the_same_random_exemplars():
    one, other = (Run(method).through(2).memory.indices for method in ("finetune", "sgm"))
    assert one.tolist() == other.tolist()
    assert one.tolist() != Run("sgm", {"seeds": [1]}).through(2).memory.indices.tolist()


@given(st.integers(1, 12), st.lists(st.integers(1, 9), min_size=1, max_size=6))
def test_a_reservoir_holds_what_it_was_offered_up_to_its_size(total, batches):
    reservoir, rng, offered = (
        memory(total=total, selection="reservoir"),
        np.random.default_rng(0),
        0,
    )
    for size in batches:
        reservoir.offer(np.arange(size) + offered + 100, rng)
        offered += size
        assert len(set(reservoir.indices)) == len(reservoir.indices) == min(offered, total)
        assert set(reservoir.indices) <= set(range(100, 100 + offered))


def test_a_reservoir_keeps_early_and_late_images_equally_often():
    kept, rng, trials = np.zeros(20), np.random.default_rng(0), 2000
    for _ in range(trials):
        reservoir = memory(total=5, selection="reservoir")
        for batch in np.split(np.arange(20), [3, 12]):
            reservoir.offer(batch, rng)
        kept[reservoir.indices] += 1
    # Four standard errors.
    assert kept / trials == pytest.approx(0.25, abs=4 * (0.25 * 0.75 / trials) ** 0.5)


def test_a_reservoir_under_finetuning_is_offered_each_task_once():
    run = Run("finetune", {"memory.selection": "reservoir", "memory.total": 120}).through(3)
    assert [row["memory_images"] for row in rows(run.events, "stages")] == [96, 120, 120]
    assert run.memory.offered == 240
