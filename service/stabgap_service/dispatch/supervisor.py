"""One life of the dispatcher's process, and clearing up after it."""

import json
import os
import platform
import secrets
import shutil
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from stabgap_service.db.database import Database
from stabgap_service.dispatch import invitation
from stabgap_service.dispatch.scratch import scratch_folder
from stabgap_service.errors import SetupError
from stabgap_service.store import leader

_STOP_SECONDS = 20
LAST_WORDS_BYTES = 4096
"""They fit in a pipe that nobody reads yet."""


def supervise(database: Database, stop: threading.Event, log_file: Path | None) -> None:
    """Ray ends a driver that loses its head, so the driver is a child that can be replaced.

    Returns when the child ends, and raises if it said that it failed.
    """
    holder = f"{platform.node()}-{secrets.token_hex(6)}"
    reading, writing = os.pipe()
    os.set_blocking(reading, False)
    with (
        os.fdopen(reading, "rb") as last_words,
        os.fdopen(writing, "wb"),
        scratch_folder() as scratch,
    ):
        own = {"holder": holder, "scratch": str(scratch), "last_words": writing}
        order = json.dumps({"settings": database.settings.revealed(), **own})
        child = _start(log_file, writing)
        try:
            _accompany(child, order, stop)
        finally:
            clear_up(child.pid, scratch, database, holder)
            child.wait()
        cause = (last_words.read() or b"").decode(errors="replace")
    if (cause or child.returncode) and not stop.is_set():
        raise SetupError(cause or f"the dispatcher ended with status {child.returncode}")


def _start(log_file: Path | None, last_words: int) -> subprocess.Popen[bytes]:
    with log_file.open("ab") if log_file else os.fdopen(os.dup(2), "wb") as output:
        # In its own session, Ctrl-C reaches only the service, which then stops things in order.
        # -P keeps files in the user's folder from shadowing modules.
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "stabgap_service.dispatch"],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[last_words],
            start_new_session=True,
        )


def _accompany(child: subprocess.Popen[bytes], order: str, stop: threading.Event) -> None:
    assert child.stdin is not None
    with suppress(BrokenPipeError), child.stdin:
        child.stdin.write(order.encode() + b"\n")
        child.stdin.flush()
        while child.poll() is None and not stop.wait(0.1):
            pass
    with suppress(subprocess.TimeoutExpired):
        child.wait(_STOP_SECONDS)


def clear_up(session: int, scratch: Path, database: Database, holder: str) -> None:
    """End what a dispatcher started, all of which is in its session, and give up its lease."""
    invitation.withdraw(database.settings.home, holder)
    for _ in range(50):
        members = [
            p for p in psutil.process_iter() if p.pid != os.getpid() and _lives_in(p, session)
        ]
        if not members:
            break
        for process in members:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)
    shutil.rmtree(scratch, ignore_errors=True)
    with suppress(Exception), database.write() as conn:  # or else it runs out by itself
        leader.release(conn, holder)


def _lives_in(process: psutil.Process, session: int) -> bool:
    try:
        return os.getsid(process.pid) == session and process.status() != psutil.STATUS_ZOMBIE
    except (OSError, psutil.Error):
        return False
