"""The memory that a method has when the spec gives only its name."""

import pytest

from stabgap import SpecError
from stabgap.resolve.runs import resolve_one
from support.tiny_runs import METHODS, ONLINE, events, rows, tables, tiny

REGULARISERS = ["lwf", "ewc", "si", "mas"]
PUBLISHED_WITHOUT = [
    *REGULARISERS,
    *("exploit", "fetril", "pass", "simplecil", "aper", "ranpac"),
    *("l2p", "dualprompt", "coda_prompt", "slca", "inflora", "ease", "sd_lora"),
]
KEEP_EVERYTHING = ["joint", "retrain"]
SHORT = {"training.epochs": 1, "evaluation.classifiers": ["head"]}


def exemplars(method, settings):
    return [row["memory_images"] for row in rows(events(method, settings), "stages")]


@pytest.mark.parametrize("method", METHODS)
def test_a_method_has_no_memory_or_the_one_default(method):
    memory = resolve_one(tiny(method)).memory
    if method in PUBLISHED_WITHOUT:
        assert memory.empty
    else:
        assert memory.per_class == ("all" if method in KEEP_EVERYTHING else 20)


@pytest.mark.parametrize("method", REGULARISERS)
def test_a_regulariser_replays_only_when_asked(method):
    assert exemplars(method, SHORT) == [0, 0, 0]
    assert exemplars(method, SHORT | {"memory.per_class": 2}) == [8, 14, 20]


@pytest.mark.parametrize("method", ["finetune", "er", "derpp", "er_ace", "mir"])
def test_replay_methods_end_with_equally_many_exemplars(method):
    assert exemplars(method, SHORT)[-1] == 20 * 10


@pytest.mark.parametrize("method", ["er", "agem"])
def test_an_online_reservoir_has_that_size_too(method):
    assert exemplars(method, SHORT | ONLINE)[-1] == 20 * 10


def test_a_reservoir_sized_per_class_is_one_of_that_total():
    per_class, total = (
        tables(events("derpp", SHORT | size))
        for size in ({"memory.per_class": 3}, {"memory.total": 30})
    )
    assert per_class == total


def test_a_task_that_would_have_no_loss_is_refused():
    sizes = {"scenario.sizes": [5, 4, 1], "memory.total": 0}
    with pytest.raises(SpecError, match=r"training\.softmax: task 3 has one class"):
        events("lwf", sizes)
    resolve_one(tiny("lwf", sizes | {"scenario.stop_after_task": 2}))
    resolve_one(tiny("lwf", sizes | {"training.softmax": "seen"}))
