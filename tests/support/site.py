"""The service without Ray, for the dashboard's tests. This file is also its process.

The API, the dispatcher and the slots are the real ones, but runs train in threads, one at a time.
A thread cannot be killed, so a test that cancels a run while it trains needs a `Service`.
"""

import signal
import sys
from pathlib import Path

from stabgap_api.server import serving
from stabgap_service.db.schema import open_database
from stabgap_service.dispatch.dispatcher import Dispatcher
from stabgap_service.settings import load_settings
from stabgap_service.store import leader
from support.events import LEADER
from support.local_pool import Actor, LocalPool
from support.service import Service


class Site(Service):
    """With `trains=False` there is no dispatcher, so written runs stay queued or running."""

    def __init__(self, folder, trains=True, **settings):
        super().__init__(folder, **settings)
        self.trains = trains

    def command(self):
        start = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r}); "
        start += f"from {__name__} import serve; serve({self.port}, {self.trains})"
        return [sys.executable, "-P", "-c", start]


class _LiveActor(Actor):
    """Hands over events as they come, so that a page can watch."""

    def _pull(self, fence, stored, job):
        return self.slot.pull(fence, stored, job)


class _LivePool(LocalPool):
    def create(self, *_):
        name = f"slot-{next(self.numbers)}"
        self.actors[name] = _LiveActor(rng=None, life=None)
        return name, self.actors[name]


def serve(port, trains):
    settings = load_settings()
    with serving(settings, port=port, dispatch=False):
        if not trains:
            signal.pause()
        database = open_database(settings)
        with database.write() as conn:
            leader.hold(conn, LEADER, 24 * 3600, take_over=True)
        dispatcher = Dispatcher(database, LEADER, _LivePool(rng=None))
        while True:
            dispatcher.tick()
