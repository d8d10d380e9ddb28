"""A run keeps its first attempt's precision, and the seeds of a variant share one."""

import pytest

from stabgap_service import tables
from stabgap_service.store import jobs
from support.events import LEADER, claim, evaluation, rows, send, started, submit


def started_in(precision):
    kind, facts = started()
    return kind, facts | {"precision": precision}


def told(database, held):
    with database.read() as conn:
        return jobs.describe(conn, database, held).precision


@pytest.mark.parametrize(
    ("recorded", "kept"),
    [("bf16", "bf16"), ("fp32", "fp32"), (None, "fp32")],
    ids=["bf16", "fp32", "as the first release stored a CPU's"],
)
def test_a_retry_and_a_later_seed_are_told_it_and_another_variant_is_not(database, recorded, kept):
    ids = submit(database, seeds=[0, 1], sweep={"training.lr": [0.1, 0.2]})
    first, other_variant, other_seed, _ = ids
    held = claim(database, first)
    assert told(database, held) is None
    send(database, held, [started_in(recorded)])
    with database.write() as conn:
        jobs.interrupt(conn, LEADER, held)
    later = [told(database, claim(database, run)) for run in (first, other_seed, other_variant)]
    assert later == [kept, kept, None]


def test_of_two_seeds_that_start_at_once_the_second_starts_again_and_spends_no_retry(database):
    first, second = (claim(database, run) for run in submit(database, seeds=[0, 1]))
    send(database, first, [started_in("bf16")])
    assert send(database, second, [started_in("fp16"), evaluation(1)]) == (1, True)
    (run,) = rows(database, tables.runs, id=second.id)
    assert (run.status, run.failures) == ("queued", 0) and not rows(database, tables.metrics)

    again = claim(database, second.id)
    assert told(database, again) == "bf16"
    assert send(database, again, [started_in("bf16"), evaluation(1)]) == (2, False)


def test_a_seed_on_a_device_without_tf32_goes_on(database):
    ids = submit(database, seeds=[0, 1], training={"precision": "tf32"})
    for run, precision in zip(ids, ("tf32", "fp32"), strict=True):
        assert send(database, claim(database, run), [started_in(precision)]) == (1, False)
