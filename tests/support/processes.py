"""Waiting for things, and ending only what we started."""

import os
import secrets
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent


def until(look, what="the condition", seconds=240):
    """The first true value of `look`. The limit only ends a test that has already failed."""
    deadline = time.monotonic() + seconds
    while not (found := look()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.1)
    return found


def free_port():
    """Below the range that the kernel hands out, where Ray might take it before we do."""
    while True:
        port = 20_000 + secrets.randbelow(12_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def clean_environment():
    """Without the developer's own service, cluster or cloud credentials."""
    prefixes = ("STABGAP_", "RAY_", "AWS_", "FSSPEC_")
    kept = {
        k: v for k, v in os.environ.items() if not k.startswith(prefixes) or k == "STABGAP_CACHE"
    }
    return kept | {"AWS_EC2_METADATA_DISABLED": "true"}


def alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def marked(mark):
    """Every process that inherited this value of STABGAP_TEST_MARK, however it was orphaned."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("STABGAP_TEST_MARK") == mark and alive(process):
                found.append(process)
    return found


def in_session(session):
    found = []
    for process in psutil.process_iter():
        with suppress(OSError):
            if os.getsid(process.pid) == session and alive(process):
                found.append(process)
    return found


def kill_all(find):
    while members := find():
        for process in members:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.05)
