"""The dispatcher's process: lead, connect to Ray, dispatch. To reconnect, it is started again."""

import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from sqlalchemy.exc import SQLAlchemyError

from stabgap_service.db.database import Database
from stabgap_service.db.faults import describe_fault, is_outage
from stabgap_service.dispatch import invitation
from stabgap_service.dispatch.supervisor import LAST_WORDS_BYTES, clear_up
from stabgap_service.logs import configure_logs
from stabgap_service.settings import Settings
from stabgap_service.store import leader
from stabgap_service.store.jobs import ClaimLostError
from stabgap_workers.connect import joined_ray, private_ray, unreachable
from stabgap_workers.node import (
    NODE_DIED,
    START_SECONDS,
    RayUnavailableError,
    is_alive,
    raylets_below,
)
from stabgap_workers.ray_logs import drop_old_logs
from stabgap_workers.text import storable

log = logging.getLogger("stabgap.dispatcher")
_HUNG_SECONDS = 180
_STOP_SECONDS = 12
_HEAD_MISSES = 3
_LOG_SECONDS = 60


class Process:
    def __init__(self, settings: Settings, holder: str, scratch: Path, last_words: int) -> None:
        self.last_words = last_words
        self.settings, self.holder, self.scratch = settings, holder, scratch
        self.database = Database(settings)
        self.stopping = threading.Event()
        self.connected = False
        self.address = settings.ray_address
        self.raylets: list[psutil.Process] = []
        self.alive_at = time.monotonic()

    def guarded(self, work: Callable[[], None]) -> None:
        """The process ends with any of its threads, and the service then starts a whole one."""
        try:
            work()
        except Exception as error:
            log.exception("the dispatcher failed, and will be started again")
            known = isinstance(error, SQLAlchemyError)
            cause = describe_fault(error) if known else f"the dispatcher failed: {error!r}"
            with suppress(OSError):  # the service is gone
                os.write(self.last_words, storable(cause).encode()[:LAST_WORDS_BYTES])
        finally:
            self.leave()

    def main(self) -> None:
        self._in_thread(self._follow_service)
        while not self._renew(take_over=True):
            if self.stopping.wait(0.5):
                return
        log.info("leading")
        self.alive_at = time.monotonic()
        self._in_thread(self._watch)
        self._in_thread(self._drop_logs)
        try:
            self._dispatch()
        except RayUnavailableError as error:
            self._report(str(error))
        except ClaimLostError:
            log.warning("another dispatcher leads now")

    def _in_thread(self, work: Callable[[], None]) -> None:
        threading.Thread(target=self.guarded, args=(work,), daemon=True).start()

    def _dispatch(self) -> None:
        settings = self.settings
        with ExitStack() as stack:
            self._connect(stack)
            self.raylets = raylets_below(os.getpid())
            # Ray reads its environment on import, so these come after it is set.
            from stabgap_service.dispatch.dispatcher import Dispatcher
            from stabgap_workers.pool import Pool

            signal.signal(signal.SIGTERM, lambda *_: self.stopping.set())  # Ray put in its own
            dispatcher = Dispatcher(self.database, self.holder, Pool(fake_gpus=settings.fake_gpus))
            self.alive_at, self.connected = time.monotonic(), True
            while not self.stopping.is_set():
                dispatcher.tick()
                self.alive_at = time.monotonic()
            dispatcher.stop(ray_ends=settings.ray_address is None)
            with self.database.write() as conn:
                leader.report(conn, self.holder, None, None)

    def _connect(self, stack: ExitStack) -> None:
        settings, namespace = self.settings, self.database.ray_namespace
        if settings.ray_address:
            stack.enter_context(joined_ray(self.scratch, namespace, settings.ray_address))
            return
        self._report("Ray is starting", logging.INFO)
        head = stack.enter_context(
            private_ray(self.scratch, namespace, settings.cpus, settings.gpus, settings.ray_host)
        )
        self.address = head.address
        if settings.ray_host:
            invitation.publish(settings.make_home(), self.holder, head)
            log.info("`stabgap worker` can join at %s", head.address)

    def _renew(self, *, take_over: bool) -> bool | None:
        """None while the database is away."""
        try:
            with self.database.write() as conn:
                return leader.hold(
                    conn, self.holder, self.settings.lease_seconds, take_over=take_over
                )
        except Exception as error:
            if not is_outage(error):
                raise
            return None

    def _watch(self) -> None:
        """Keep the lease, apart from the loop, since a call into a dead Ray blocks for a minute."""
        misses = 0
        while True:
            pause = min(self.settings.lease_seconds / 4, 2)
            before = time.monotonic()
            time.sleep(pause)
            self.alive_at += max(0, time.monotonic() - before - pause)  # we were suspended
            if self._renew(take_over=False) is False:
                log.warning("another dispatcher leads now")
                return
            problem = unreachable(self.address) if self.address and self.connected else None
            misses = misses + 1 if problem else 0
            if not all(map(is_alive, self.raylets)):
                problem, misses = NODE_DIED, _HEAD_MISSES
            if time.monotonic() - self.alive_at > (
                _HUNG_SECONDS if self.connected else START_SECONDS
            ):
                problem, misses = "Ray has stopped answering", _HEAD_MISSES
            if problem and misses >= _HEAD_MISSES:
                self._report(problem)
                return

    def _drop_logs(self) -> None:
        while True:
            time.sleep(_LOG_SECONDS)
            drop_old_logs(self.scratch)

    def _report(self, problem: str, level: int = logging.WARNING) -> None:
        log.log(level, problem)
        with suppress(Exception), self.database.write() as conn:
            leader.report(conn, self.holder, None, storable(problem))

    def _follow_service(self) -> None:
        """The service holds our standard input open; however it ends, that closes."""
        while os.read(0, 1):
            pass
        self.stopping.set()
        time.sleep(_STOP_SECONDS if self.connected else 0)

    def leave(self) -> None:
        """End at once, with everything that we started."""
        try:
            clear_up(os.getpid(), self.scratch, self.database, self.holder)
        finally:
            os._exit(0)


if __name__ == "__main__":
    order = json.loads(sys.stdin.readline())
    settings = Settings(**order["settings"])
    configure_logs(settings.log_level)
    process = Process(settings, order["holder"], Path(order["scratch"]), order["last_words"])
    process.guarded(process.main)
