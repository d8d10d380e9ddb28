from concurrent.futures import ThreadPoolExecutor
from unittest.mock import ANY

import pytest
from sqlalchemy import exc, update

from stabgap_service import tables
from stabgap_service.dispatch.dispatcher import Dispatcher
from stabgap_service.reasons import Code
from stabgap_service.store import jobs, leader, queue
from stabgap_service.store.jobs import ClaimLostError
from support.events import (
    FAILED,
    FINISHED,
    LEADER,
    checkpoint,
    claim,
    evaluation,
    rows,
    send,
    started,
    submit,
)
from support.local_pool import LocalPool


def lose(database, held, **settings):
    with database.write() as conn:
        jobs.lose(conn, LEADER, held, "gone", database.settings.model_copy(update=settings))


def waiting(database):
    with database.read() as conn:
        return [job.id for job in queue.waiting(conn, 100)]


def epochs(database):
    return [row.epoch for row in rows(database, tables.metrics)]


def test_a_batch_delivered_twice_is_stored_once(database):
    held = claim(database, *submit(database))
    batch = [started(), evaluation(1), evaluation(2)]
    assert send(database, held, batch) == (3, False)
    streamed = rows(database, tables.events)
    assert send(database, held, batch) == (3, False)
    assert rows(database, tables.events) == streamed
    assert send(database, held, [evaluation(2), evaluation(3)], first=3) == (4, False)
    assert send(database, held, [evaluation(9)], first=9) == (4, False)
    assert epochs(database) == [1, 2, 3]


def test_racing_deliveries_store_each_row_once(database):
    held = claim(database, *submit(database))
    batch = [started(), *map(evaluation, range(1, 50))]
    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(lambda _: send(database, held, batch), range(6))) == {(50, False)}
    assert epochs(database) == list(range(1, 50))


def test_one_of_many_claims_wins(database):
    (run_id,) = submit(database)
    with ThreadPoolExecutor(6) as pool:
        won = [held for held in pool.map(lambda _: claim(database, run_id), range(6)) if held]
    assert len(won) == len(rows(database, tables.attempts)) == 1


def test_cancel_and_finish_race_and_the_first_wins(database):
    def cancel(held):
        with database.write() as conn:
            return jobs.cancel(conn, tables.runs, tables.runs.c.id == held.id) == 1

    def finish(held):
        try:
            return send(database, held, [started(), evaluation(1), FINISHED])[1]
        except ClaimLostError:
            return False

    for run_id in submit(database, seeds=list(range(15))):
        held = claim(database, run_id)
        with ThreadPoolExecutor(2) as pool:
            racing = [pool.submit(act, held) for act in (cancel, finish)]
        cancelled, finished = (future.result() for future in racing)
        assert cancelled != finished
        (run,) = rows(database, tables.runs, id=run_id)
        assert run.status == ("succeeded" if finished else "cancelled")
        assert len(rows(database, tables.metrics, run_id=run_id)) == finished


def test_a_replaced_attempt_writes_nothing(database):
    (run_id,) = submit(database)
    old = claim(database, run_id)
    lose(database, old)
    new = claim(database, run_id)
    with pytest.raises(ClaimLostError):
        send(database, old, [started(), evaluation(1), FINISHED])
    assert epochs(database) == []
    assert send(database, new, [started(), FINISHED]) == (2, True)


def test_a_replaced_leader_writes_nothing(database):
    first, second = submit(database, seeds=[0, 1])
    held = claim(database, first)
    with database.write() as conn:
        assert not leader.hold(conn, "next", 60, take_over=True)
        conn.execute(update(tables.service).values(lease_ends=0))
        assert leader.hold(conn, "next", 60, take_over=True)
        assert not leader.hold(conn, LEADER, 60, take_over=False)
    with pytest.raises(ClaimLostError):
        send(database, held, [started()])
    assert claim(database, second) is None
    assert send(database, held, [started()], holder="next") == (1, False)


def test_a_leader_is_ready_only_while_it_has_ray(database):
    nodes, absent = [{"id": "node", "cpus": 2}], ([], (Code.NO_DISPATCHER, ANY))
    with database.write() as conn:
        # The second takes over from one that died, whose nodes may be gone too.
        for holder in (LEADER, "next"):
            conn.execute(update(tables.service).values(lease_ends=0))
            assert leader.hold(conn, holder, 60, take_over=True)
            assert leader.survey(conn) == absent
            leader.report(conn, holder, nodes, None)
            assert leader.hold(conn, holder, 60, take_over=False)
            assert leader.survey(conn) == (nodes, None)
        leader.report(conn, "next", [], None)  # an autoscaler adds nodes when they are asked for
        assert leader.survey(conn) == ([], None)
        leader.report(conn, "next", None, None)
        assert leader.survey(conn) == absent


def test_a_resume_deletes_rows_after_its_checkpoint_and_the_stream_never_rewinds(database):
    (run_id,) = submit(database)
    held = claim(database, run_id)
    trained = [event for n in (1, 2, 3) for event in (evaluation(n), checkpoint(n))]
    send(database, held, [started(), *trained, evaluation(4)])
    assert [row.path for row in rows(database, tables.artifacts)] == ["1/2", "1/3"]
    before = rows(database, tables.events)
    lose(database, held)
    send(database, claim(database, run_id), [started("1/2"), evaluation(3, acc=0.75)])
    assert [(r.epoch, r.acc) for r in rows(database, tables.metrics)] == [
        (1, 0.5),
        (2, 0.5),
        (3, 0.75),
    ]
    assert [row.path for row in rows(database, tables.artifacts)] == ["1/2"]
    after = rows(database, tables.events)
    assert after[: len(before)] == before
    assert "rollback" in [row.kind for row in after[len(before) :]]


def test_retries_back_off_up_to_a_limit_that_progress_resets(database):
    (run_id,) = submit(database)

    def lost_after(*events, **settings):
        held = claim(database, run_id)
        send(database, held, events)
        lose(database, held, max_retries=2, **settings)
        return rows(database, tables.runs)[0]

    assert lost_after(retry_seconds=100).reason == "gone; retry 1 of 2"
    assert waiting(database) == []
    assert lost_after(retry_seconds=0).reason == "gone; retry 2 of 2"
    assert waiting(database) == [run_id]
    assert lost_after(checkpoint(1)).reason == "gone; retry 1 of 2"
    lost_after()
    run = lost_after()
    assert run.status == "failed"
    assert "gave up after 3 attempts" in run.reason


def test_the_queue_is_by_priority_then_oldest_first(database):
    old = submit(database, seeds=[0, 1])
    low = submit(database, priority=-1)
    urgent = submit(database, priority=5, resources={"cpus": 2})
    new = submit(database)
    assert waiting(database) == [*urgent, *old, *new, *low]


def test_every_run_of_a_long_queue_is_told_why_it_waits(database):
    submit(database, seeds=list(range(300)), resources={"cpus": 1})
    submit(database, seeds=list(range(300)), resources={"cpus": 8})
    Dispatcher(database, LEADER, LocalPool(None)).tick()
    codes = [run.reason_code for run in rows(database, tables.runs)]
    assert codes == ["starting"] + ["no_free_slot"] * 299 + ["fits_no_node"] * 300


@pytest.mark.parametrize("how", ["raises", "crashes"])
def test_a_trained_run_succeeds_though_its_analysis_fails(database, how):
    held = claim(database, *submit(database, analysis=["probe"], keep_weights="none"))
    weights = ("artifact", checkpoint(2)[1] | {"kind": "weights"})
    send(database, held, [started(), checkpoint(1), weights, ("trained", {})])
    if how == "raises":
        send(database, held, [FAILED], first=5)
    else:
        lose(database, held, max_retries=0)
    ((run,), (analysis,)) = (rows(database, table) for table in (tables.runs, tables.analyses))
    assert (run.status, run.reason) == ("succeeded", None)
    assert (analysis.status, analysis.kinds) == ("failed", ["probe"])
    assert analysis.reason.startswith("a bug" if how == "raises" else "gone; gave up")
    assert [row.kind for row in rows(database, tables.artifacts)] == ["weights"]


def test_a_batch_with_a_bad_row_leaves_nothing_behind(database):
    held = claim(database, *submit(database))
    with pytest.raises(exc.IntegrityError):
        send(database, held, [started(), evaluation(1), evaluation(1)])
    assert epochs(database) == []
    assert rows(database, tables.runs)[0].last_event == 0
