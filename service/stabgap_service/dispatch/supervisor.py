"""Keeps a dispatcher process alive for as long as the service is."""

import json
import logging
import os
import platform
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from stabgap_service.db.database import Database
from stabgap_service.store import leader

log = logging.getLogger("stabgap.supervisor")
_STOP_SECONDS = 20
_LONGEST_PAUSE = 5.0
_SOCKET_ROOM = 25
"""Ray's sockets lie deep in its folder, and their paths may have 107 bytes."""


def supervise(database: Database, stop: threading.Event, log_file: Path | None) -> None:
    """Ray ends a driver that loses its head, so the driver is a child that can be replaced."""
    pause = 0.25
    while not stop.is_set():
        started = time.monotonic()
        _run_once(database, stop, log_file)
        pause = 0.25 if time.monotonic() - started > 60 else min(pause * 2, _LONGEST_PAUSE)
        stop.wait(pause)


def _run_once(database: Database, stop: threading.Event, log_file: Path | None) -> None:
    holder = f"{platform.node()}-{secrets.token_hex(6)}"
    base = tempfile.gettempdir()
    scratch = Path(
        tempfile.mkdtemp(prefix="stabgap", dir=base if len(base) < _SOCKET_ROOM else "/tmp")
    )
    order = {"settings": database.settings.revealed(), "holder": holder, "scratch": str(scratch)}
    with log_file.open("ab") if log_file else os.fdopen(os.dup(2), "wb") as output:
        # In its own session, Ctrl-C reaches only the service, which then stops things in order.
        # -P keeps files in the user's folder from shadowing modules.
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "stabgap_service.dispatch"],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    assert child.stdin is not None
    with suppress(BrokenPipeError), child.stdin:
        child.stdin.write(json.dumps(order).encode() + b"\n")
        child.stdin.flush()
        while child.poll() is None and not stop.wait(0.1):
            pass
    with suppress(subprocess.TimeoutExpired):
        child.wait(_STOP_SECONDS)
    clear_up(child.pid, scratch, database, holder)
    if child.wait() and not stop.is_set():
        log.warning("the dispatcher ended with status %s; starting another", child.returncode)


def clear_up(session: int, scratch: Path, database: Database, holder: str) -> None:
    """End what a dispatcher started, all of which is in its session, and give up its lease."""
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
