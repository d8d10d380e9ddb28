"""The dispatcher's process, and the supervisor in the service that starts it and clears up.

Ray ends a program that loses its head, so the dispatcher is a child process that can be replaced.
It takes the lease, connects to Ray and dispatches. To reconnect, it ends and is started again.
"""

import json
import logging
import os
import platform
import secrets
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from sqlalchemy.exc import SQLAlchemyError

from stabgap_service.db.database import Database, describe_fault, is_outage
from stabgap_service.errors import SetupError
from stabgap_service.logs import configure_logs
from stabgap_service.settings import Settings
from stabgap_service.store import leader
from stabgap_service.store.jobs import ClaimLostError
from stabgap_workers import connect, node
from stabgap_workers.text import storable

log = logging.getLogger("stabgap.dispatcher")
_STOP_SECONDS = 12
"""The dispatcher has this long to requeue its runs, and then ends itself."""
_KILL_SECONDS = 20
_HUNG_SECONDS = 180
_HEAD_MISSES = 3
_ERROR_BYTES = 4096
"""So much fits in a pipe that nobody is reading yet."""


def supervise(database: Database, stop: threading.Event, log_file: Path | None) -> None:
    """Run one dispatcher's process until it ends or `stop` is set. Raises if it failed."""
    holder = f"{platform.node()}-{secrets.token_hex(6)}"
    reading, error_pipe = os.pipe()
    os.set_blocking(reading, False)
    with (
        os.fdopen(reading, "rb") as errors,
        os.fdopen(error_pipe, "wb"),
        node.scratch_folder() as scratch,
    ):
        # These go on standard input, since they hold passwords.
        arguments = json.dumps([database.settings.revealed(), holder, str(scratch), error_pipe])
        child = _start(log_file, error_pipe)
        try:
            _wait(child, arguments, stop)
        finally:
            _clear_up(child.pid, scratch, database, holder)
            child.wait()
        cause = (errors.read() or b"").decode(errors="replace")
    if (cause or child.returncode) and not stop.is_set():
        raise SetupError(cause or f"the dispatcher ended with status {child.returncode}")


def _start(log_file: Path | None, error_pipe: int) -> subprocess.Popen[bytes]:
    with log_file.open("ab") if log_file else os.fdopen(os.dup(2), "wb") as output:
        # In its own session, Ctrl-C reaches only the service, which then stops things in order.
        # -P keeps files in the user's folder from shadowing modules.
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[error_pipe],
            start_new_session=True,
        )


def _wait(child: subprocess.Popen[bytes], arguments: str, stop: threading.Event) -> None:
    """Wait for the child's end. Closing its standard input asks it to stop."""
    assert child.stdin is not None
    with suppress(BrokenPipeError), child.stdin:
        child.stdin.write(arguments.encode() + b"\n")
        child.stdin.flush()
        while child.poll() is None and not stop.wait(0.5):
            pass
    with suppress(subprocess.TimeoutExpired):
        child.wait(_KILL_SECONDS)


def _clear_up(session: int, scratch: Path, database: Database, holder: str) -> None:
    """End what a dispatcher started, all of which is in its session, and give up its lease."""
    connect.withdraw_invitation(database.settings.home, holder)
    for _ in range(50):
        members = [process for process in psutil.process_iter() if _is_other_in(process, session)]
        if not members:
            break
        for process in members:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)
    shutil.rmtree(scratch, ignore_errors=True)
    with suppress(Exception), database.write() as conn:  # or else it runs out by itself
        leader.release(conn, holder)


def _is_other_in(process: psutil.Process, session: int) -> bool:
    with suppress(OSError):
        if process.pid != os.getpid() and os.getsid(process.pid) == session:
            return node.is_alive(process)
    return False


class _DispatcherProcess:
    """The child. It ends with any of its threads, and the service then starts a new one."""

    def __init__(self, settings: Settings, holder: str, scratch: Path, error_pipe: int) -> None:
        self.settings, self.holder, self.scratch = settings, holder, scratch
        self.error_pipe = error_pipe
        self.database = Database(settings)
        self.stopping = threading.Event()
        self.alive_at = time.monotonic()
        self.head_address: str | None = None  # known once Ray is connected
        self.raylets: list[psutil.Process] = []

    def run_then_exit(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            log.exception("the dispatcher failed, and will be started again")
            known = isinstance(error, SQLAlchemyError)
            cause = describe_fault(error) if known else f"the dispatcher failed: {error!r}"
            with suppress(OSError):  # the service is gone
                os.write(self.error_pipe, storable(cause).encode()[:_ERROR_BYTES])
        finally:
            try:
                _clear_up(os.getpid(), self.scratch, self.database, self.holder)
            finally:
                os._exit(0)

    def lead(self) -> None:
        self._in_thread(self._follow_service)
        while not self._hold_lease(take_over=True):
            if self.stopping.wait(0.5):
                return
        log.info("leading")
        self.alive_at = time.monotonic()
        self._in_thread(self._watch)
        self._in_thread(self._drop_logs)
        try:
            self._dispatch()
        except node.RayUnavailableError as error:
            self._report(str(error))
        except ClaimLostError:
            log.warning("another dispatcher leads now")

    def _in_thread(self, work: Callable[[], None]) -> None:
        threading.Thread(target=self.run_then_exit, args=(work,), daemon=True).start()

    def _dispatch(self) -> None:
        settings = self.settings
        with ExitStack() as stack:
            address = self._connect(stack)
            # Ray reads its environment on import, so these come after it is set.
            from stabgap_service.dispatch.dispatcher import Dispatcher
            from stabgap_workers.actor_pool import ActorPool

            signal.signal(signal.SIGTERM, lambda *_: self.stopping.set())  # Ray put in its own
            pool = ActorPool(
                fake_gpus=settings.fake_gpus, heartbeat_seconds=settings.heartbeat_seconds
            )
            dispatcher = Dispatcher(self.database, self.holder, pool)
            self.raylets = node.descendants(os.getpid(), "raylet")
            self.alive_at, self.head_address = time.monotonic(), address
            while not self.stopping.is_set():
                dispatcher.tick()
                self.alive_at = time.monotonic()
            dispatcher.stop(ray_ends=settings.ray_address is None)
            with self.database.write() as conn:
                leader.report(conn, self.holder, None, None)

    def _connect(self, stack: ExitStack) -> str:
        """Join the cluster or start a private Ray, and return its head's address."""
        settings, namespace = self.settings, self.database.ray_namespace
        if settings.ray_address:
            stack.enter_context(connect.joined_ray(self.scratch, namespace, settings.ray_address))
            return settings.ray_address
        self._report("Ray is starting", logging.INFO)
        head = connect.start_private_ray(
            self.scratch, namespace, settings.cpus, settings.gpus, settings.ray_host
        )
        if settings.ray_host:
            connect.publish_invitation(settings.make_home(), self.holder, head)
            log.info("`stabgap worker` can join at %s", head.address)
        return head.address

    def _hold_lease(self, *, take_over: bool) -> bool | None:
        """Tell whether we lead, or return None while the database is unreachable."""
        try:
            with self.database.write() as conn:
                seconds = self.settings.lease_seconds
                return leader.hold(conn, self.holder, seconds, take_over=take_over)
        except Exception as error:
            if not is_outage(error):
                raise
            return None

    def _watch(self) -> None:
        """Renew the lease, and return when it or Ray is lost.

        This has its own thread, since a call into a dead Ray blocks for a minute.
        """
        misses, pause = 0, min(self.settings.lease_seconds / 4, 2)
        while True:
            before = time.monotonic()
            time.sleep(pause)
            self.alive_at += max(0, time.monotonic() - before - pause)  # we were suspended
            if self._hold_lease(take_over=False) is False:
                log.warning("another dispatcher leads now")
                return None
            if not all(map(node.is_alive, self.raylets)):
                return self._report(node.NODE_DIED)
            patience = _HUNG_SECONDS if self.head_address else node.START_SECONDS
            if time.monotonic() - self.alive_at > patience:
                return self._report("Ray has stopped answering")
            problem = self.head_address and connect.unreachable(self.head_address)
            misses = misses + 1 if problem else 0
            if problem and misses >= _HEAD_MISSES:
                return self._report(problem)

    def _drop_logs(self) -> None:
        while True:
            time.sleep(node.LOG_CLEANUP_SECONDS)
            node.drop_old_logs(self.scratch)

    def _report(self, problem: str, level: int = logging.WARNING) -> None:
        """Log why no run can start, and store it for /readyz."""
        log.log(level, problem)
        with suppress(Exception), self.database.write() as conn:
            leader.report(conn, self.holder, None, storable(problem))

    def _follow_service(self) -> None:
        while os.read(0, 1):  # the service holds this open; however it ends, that closes
            pass
        self.stopping.set()
        if self.head_address:
            time.sleep(_STOP_SECONDS)


def _main() -> None:
    stated, holder, scratch, error_pipe = json.loads(sys.stdin.readline())
    settings = Settings(**stated)
    configure_logs(settings.log_level)
    process = _DispatcherProcess(settings, holder, Path(scratch), error_pipe)
    process.run_then_exit(process.lead)


if __name__ == "__main__":
    _main()
