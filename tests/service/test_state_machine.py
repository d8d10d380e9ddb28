"""Any order of claims, deliveries, losses, cancels and retries keeps a run's promises."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from stabgap.runs.events import ENDED
from stabgap_service import tables
from stabgap_service.store import jobs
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

RETRIES = 2


class Run(RuleBasedStateMachine):
    def __init__(self, database):
        super().__init__()
        self.database, (self.id,) = database, submit(database)
        self.status, self.failures, self.epoch = "queued", 0, 0
        self.claims, self.sent, self.saved = [], [], None

    def running(self):
        return self.status == "running"

    def emit(self, event):
        self.sent.append(event)
        send(self.database, self.claims[-1], [event], first=len(self.sent))

    def change(self, how):
        with self.database.write() as conn:
            return how(conn, tables.runs, tables.runs.c.id == self.id)

    @rule()
    def start(self):
        held = claim(self.database, self.id)
        assert bool(held) == (self.status == "queued")
        if held:
            self.claims.append(held)
            self.status, self.sent = "running", []
            self.epoch = self.saved["epoch"] if self.saved else 0
            self.emit(started(self.saved and self.saved["path"]))

    @precondition(running)
    @rule(save=st.booleans())
    def train(self, save):
        self.epoch += 1
        self.emit(evaluation(self.epoch))
        if save:
            self.emit(event := checkpoint(self.epoch, len(self.claims)))
            self.saved, self.failures = event[1], 0

    @precondition(running)
    @rule(skipped=st.integers(0, 5))
    def deliver_again(self, skipped):
        stored, _ = send(self.database, self.claims[-1], self.sent[skipped:], first=skipped + 1)
        assert stored == len(self.sent)

    @precondition(lambda self: len(self.claims) > self.running())
    @rule(data=st.data())
    def wake_an_old_attempt(self, data):
        old = data.draw(st.sampled_from(self.claims[: len(self.claims) - self.running()]))
        with pytest.raises(ClaimLostError):
            send(self.database, old, [evaluation(99), FINISHED], first=len(self.sent) + 1)

    @precondition(running)
    @rule()
    def lose(self):
        limited = self.database.settings.model_copy(update={"max_retries": RETRIES})
        with self.database.write() as conn:
            jobs.lose(conn, LEADER, self.claims[-1], "gone", limited)
        self.failures += 1
        self.status = "failed" if self.failures > RETRIES else "queued"

    @precondition(running)
    @rule()
    def stop_the_service(self):
        with self.database.write() as conn:
            jobs.interrupt(conn, LEADER, self.claims[-1])
        self.status = "queued"

    @precondition(lambda self: self.running() and self.epoch > 1)
    @rule(well=st.booleans())
    def end(self, well):
        self.emit(FINISHED if well else FAILED)
        self.status = "succeeded" if well else "failed"

    @rule()
    def cancel(self):
        if self.change(jobs.cancel):
            assert self.status in ("queued", "running")
            self.status = "cancelled"
        assert self.status in ENDED

    @rule()
    def retry(self):
        stopped = self.status in ("failed", "cancelled")
        assert self.change(lambda conn, _, which: jobs.retry(conn, which)) == stopped
        if stopped:
            self.status, self.failures = "queued", 0

    @invariant()
    def sql_agrees(self):
        def stored(table):
            return rows(self.database, table, run_id=self.id)

        (run,) = rows(self.database, tables.runs, id=self.id)
        assert (run.status, run.attempt) == (self.status, len(self.claims))
        assert (run.finished_at is not None) == (self.status in ENDED)
        assert [row.epoch for row in stored(tables.metrics)] == list(range(1, self.epoch + 1))
        assert sum(row.outcome is None for row in stored(tables.attempts)) == self.running()
        assert [row.id for row in stored(tables.events)] == list(range(1, run.stream_position + 1))
        assert len(stored(tables.artifacts)) <= 2


def test_the_run_state_machine(database):
    quick = settings(max_examples=25, stateful_step_count=30)
    run_state_machine_as_test(lambda: Run(database), settings=quick)
