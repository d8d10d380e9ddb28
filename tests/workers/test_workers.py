"""An actor's death costs a retry, unless its `stabgap worker` has left; and `--key`."""

import itertools
import json
import random

import pytest

from run_folders.commands import Site, write_spec
from stabgap_service import tables
from stabgap_service.db.schema import open_database
from stabgap_service.dispatch import dispatcher
from stabgap_service.settings import Settings
from stabgap_workers.actor_pool import SlotLostError
from support.events import rows, submit
from support.local_pool import LocalPool, dispatch
from support.runs import tiny

SPEC = tiny("training.epochs=2", "scenario.stop_after_task=2")


class Lent(LocalPool):
    """Its first actor dies. If the worker `leaves`, that shows only some calls later."""

    def __init__(self, *, leaves):
        super().__init__(random.Random(0), lives=[6])
        self.leaves, self.deaths, self.there = leaves, itertools.count(1), True

    def answer(self, call):
        try:
            return call()
        except SlotLostError:
            self.there = not self.leaves or next(self.deaths) < 3
            raise

    def workers(self):
        return {"node": self.there}


@pytest.mark.parametrize(
    ("leaves", "outcomes"), [(True, ["interrupted", "succeeded"]), (False, ["lost"])]
)
def test_only_a_worker_that_leaves_spares_the_retry(tmp_path, monkeypatch, leaves, outcomes):
    monkeypatch.setattr(dispatcher, "_SURVEY_SECONDS", 0)
    patience = 600 if leaves else 0.1
    database = open_database(Settings(home=tmp_path, max_retries=0, heartbeat_seconds=patience))
    (run_id,) = submit(database, **SPEC)
    dispatch(database, Lent(leaves=leaves), run_id)
    assert [attempt.outcome for attempt in rows(database, tables.attempts)] == outcomes
    database.engine.dispose()


def test_the_same_key_continues_its_experiment(tmp_path):
    spec = write_spec(tmp_path, SPEC)
    with Site(tmp_path / "home") as site:
        for _ in range(2):
            assert json.loads(site.cli("submit", spec, "--key", "job 7", "--json"))["id"] == 1
        site.cli("cancel", 1)  # so that `run` has nothing to wait for
        assert "Experiment 1" in site.cli("run", spec, "--key", "job 7", status=1)
        said = site.cli("run", spec, "--key", "job 7", "--set", "seeds=5", status=1)
        assert "another spec" in said
        for wrong in ("", " 7", "é", "a\nb", "k" * 256):
            assert "cannot be a key" in site.cli("run", spec, "--key", wrong, status=2)
        assert len(site.rows("SELECT * FROM experiments")) == 1
