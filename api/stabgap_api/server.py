"""The service in this process: the API, the dispatcher's supervisor and the janitor."""

import fcntl
import json
import os
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from sse_starlette.sse import AppStatus

from stabgap.atomic import replacing
from stabgap.errors import StabgapError
from stabgap_api.rest.app import create_app
from stabgap_api.rest.dependencies import Service
from stabgap_service import artifact_store
from stabgap_service.artifact_store import PAUSE_SECONDS, Janitor
from stabgap_service.background import Background
from stabgap_service.db.schema import open_database
from stabgap_service.dispatch.supervisor import supervise
from stabgap_service.errors import SetupError
from stabgap_service.logs import configure_logs, rotate
from stabgap_service.settings import Settings, load_settings
from stabgap_service.submission import Submissions


@dataclass(frozen=True)
class RunningService:
    url: str
    token: str


@contextmanager
def serving(
    settings: Settings,
    host: str = "127.0.0.1",
    port: int = 0,
    *,
    dispatch: bool = True,
    quiet: bool = False,
) -> Iterator[RunningService]:
    """Run the service in threads of this process, until the block ends.

    Args:
        settings: The service's settings.
        host: The address to listen on.
        port: The port to listen on, or 0 for any free one.
        dispatch: Whether to start Ray and train. Without it, other processes are not told of it.
        quiet: Whether to log to a file in the home folder, in place of standard error.
    """
    log_file = settings.make_home() / "service.log" if quiet else None
    configure_logs(settings.log_level, log_file)
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(host, port))
        address, port = listener.getsockname()[:2]
        bound = ip_address(address)
        database = open_database(settings)
        stack.callback(database.engine.dispose)
        artifact_store.settle(database)
        read_token = settings.read_token.get_secret_value() if settings.read_token else None
        submissions = Submissions(database, confined=not bound.is_loopback)
        janitor, threads, token = Janitor(database), Background(), settings.access_token()
        app = create_app(Service(database, submissions, janitor, threads, token, read_token))
        running = RunningService(f"http://{_reachable(bound, listener)}:{port}", token)
        record = stack.enter_context(ExitStack())
        if dispatch:
            # For as long as it answers, or a command would start a second service.
            record.enter_context(_recorded(settings.make_home(), running.url))
            stack.callback(_tidy_once_more, janitor)
        stack.callback(threads.stop)
        stack.enter_context(_web_server(app, listener))
        stack.callback(threads.stopping.set)  # so that the dispatcher and the API end together
        stack.callback(record.close)
        if dispatch:
            if settings.plugin_names:
                submissions.catalog()  # a broken plug-in should stop the start, not the first spec
            threads.repeat("dispatcher", lambda: supervise(database, threads.stopping, log_file))
            threads.repeat("janitor", janitor.tidy, every=PAUSE_SECONDS)
            if log_file:
                threads.repeat("log rotation", lambda: rotate(log_file), every=PAUSE_SECONDS)
            if not quiet:  # ahead of the first spec
                threading.Thread(target=_warm, args=(submissions,), daemon=True).start()
        yield running


@contextmanager
def _web_server(app: FastAPI, listener: socket.socket) -> Iterator[None]:
    options = {"log_config": None, "access_log": False, "timeout_graceful_shutdown": 2}
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", **options))  # type: ignore[arg-type]

    def serve() -> None:
        try:
            server.run([listener])
        finally:
            if server.started and not server.should_exit:  # a service without its API must end
                signal.raise_signal(signal.SIGTERM)

    AppStatus.should_exit = False
    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        while not server.started:
            if not thread.is_alive():
                raise SetupError("the web server did not start; see the log.")
            time.sleep(0.01)
        yield
    finally:
        server.should_exit = AppStatus.should_exit = True
        thread.join()


def _tidy_once_more(janitor: Janitor) -> None:
    with suppress(Exception):  # the work stays listed for the next start
        janitor.tidy()


def _warm(submissions: Submissions) -> None:
    with suppress(StabgapError):  # the first spec will report it
        submissions.catalog()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in (bare := host.strip("[]")) else socket.AF_INET
    try:
        # `::` means every address, and Python would leave IPv4's out.
        both = bare == "::" and socket.has_dualstack_ipv6()
        listener = socket.create_server((bare, port), family=family, dualstack_ipv6=both)
    except OSError as error:
        raise SetupError(
            f"cannot listen on {host}:{port} ({error.strerror}); choose another --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def _reachable(bound: IPv4Address | IPv6Address, listener: socket.socket) -> str:
    """Return the host at which a client on this machine finds the listener."""
    if bound.version == 4:
        return "127.0.0.1" if bound.is_unspecified else str(bound)
    if not bound.is_unspecified:
        return f"[{bound}]"
    return "[::1]" if listener.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY) else "127.0.0.1"


@contextmanager
def _recorded(home: Path, url: str) -> Iterator[None]:
    """Tell clients where we are. The lock dies with this process, so the record cannot go stale."""
    for old in home.glob("service-*.json"):
        with suppress(OSError), old.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            old.unlink()
    record = home / f"service-{secrets.token_hex(4)}.json"
    with ExitStack() as stack:
        with replacing(record, sync=False) as draft:  # locked before any client can see it
            file = stack.enter_context(draft.open("w"))
            fcntl.flock(file, fcntl.LOCK_EX)
            print(json.dumps({"url": url}), file=file, flush=True)
        stack.callback(record.unlink, missing_ok=True)
        yield


def _serve_parent() -> None:
    """Serve a `Client` while its process lives. The first line of output is the URL, or why not."""
    parent = os.getppid()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # a plug-in may print
    try:
        with serving(load_settings(), quiet=True) as running:
            with answer:
                print(running.url, file=answer)
            while os.getppid() == parent:
                time.sleep(0.5)
    except StabgapError as error:
        print(" ".join(str(error).split()), file=answer, flush=True)


if __name__ == "__main__":
    _serve_parent()
