"""The real slots and dispatcher in this process, where a test can reach into each commit."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

from stabgap.runs.events import ENDED
from stabgap_service import tables
from stabgap_service.dispatch.dispatcher import Dispatcher
from stabgap_workers.actor import Placement, Slot
from stabgap_workers.actor_pool import SlotLostError
from support.events import LEADER, rows
from support.processes import until


class Actor:
    """Hands over a whole attempt's events in seeded batches, and dies after so many of them."""

    def __init__(self, rng, life):
        self.slot, self.rng, self.life = Slot(gpus=0), rng, life
        self.ready = SimpleNamespace(remote=lambda: lambda: Placement("node"))
        self.pull = SimpleNamespace(remote=lambda *words: lambda: self._pull(*words))

    def _pull(self, fence, stored, job):
        if stored >= self.life:
            raise SlotLostError("it was killed")
        self.slot.pull(fence, stored, job)
        until(lambda: not self.slot._busy, "the attempt's end")
        reply = self.slot.pull(fence, stored, job)
        return reply and replace(reply, events=reply.events[: self.rng.randint(6, 14)])


class LocalPool:
    def __init__(self, rng, lives=()):
        self.rng, self.actors, self.numbers = rng, {}, itertools.count()
        self.lives = itertools.chain(lives, itertools.repeat(float("inf")))

    def create(self, *_):
        name = f"slot-{next(self.numbers)}"
        self.actors[name] = Actor(self.rng, next(self.lives))
        return name, self.actors[name]

    def find(self, name):
        return self.actors.get(name)

    def names(self):
        return list(self.actors)

    def end(self, handle):
        self.actors = {name: other for name, other in self.actors.items() if other is not handle}

    def answered(self, calls, _):
        return set(calls)

    def answer(self, call):
        return call()

    def workers(self):
        return {}

    def nodes(self):
        return [{"id": "node", "host": "here", "cpus": 1, "gpus": 0}]


def dispatch(database, pool, run_id, most_ticks=500):
    """The run, once it has ended."""
    dispatcher = Dispatcher(database, LEADER, pool)
    for _ in range(most_ticks):
        dispatcher.tick()
        if (run := rows(database, tables.runs, id=run_id)[0]).status in ENDED:
            return run
    raise AssertionError(f"the run is stuck: {run.status}, {run.reason}")
