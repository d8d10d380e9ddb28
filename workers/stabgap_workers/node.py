"""A Ray node as a child process, which ends when its parent does."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from stabgap.errors import StabgapError

OBJECT_STORE_BYTES = 100 << 20  # only small messages pass through it
START_SECONDS = 600
"""Python starts slowly from a network file system, and Ray starts it several times."""
WORKER_LABEL = "stabgap-worker"
"""Marks a node of `stabgap worker`, whose end is no fault of the runs on it."""
NODE_DIED = "the service's Ray node has died, and is being started again"
_STOP_SECONDS = 10


class RayUnavailableError(StabgapError):
    pass


def raylets_below(pid: int) -> list[psutil.Process]:
    """Find the raylets that a process has started. A raylet is the main process of a Ray node."""
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            if child.name() == "raylet":
                found.append(child)
    return found


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


class Node:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process = process

    def is_up(self) -> bool:
        """`ray start` outlives a raylet that was told to end."""
        return any("raylet" in Path(title).name for title in self._titles())

    def has_slots(self) -> bool:
        return any(title.startswith("ray::Slot") for title in self._titles())

    def stop(self) -> None:
        """In order if it can, so that the head hears of it at once."""
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=_STOP_SECONDS)
        self._process.kill()
        self._process.wait()

    def _titles(self) -> Iterator[str]:
        if self._process.poll() is None:
            for child in psutil.Process(self._process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    yield from child.cmdline()[:1]


@contextmanager
def joined_node(
    scratch: Path, address: str, options: list[str], environment: Mapping[str, str]
) -> Iterator[Node]:
    """`options` are those of `ray start`."""
    log = scratch / "node.log"
    command = [sys.executable, "-P", "-u", "-m", __name__, "start", "--block", *options]
    command += [f"--address={address}", f"--object-store-memory={OBJECT_STORE_BYTES}"]
    command += ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
    # In the head's folder, nodes that start together on one machine take the same socket name.
    command.append(f"--temp-dir={scratch}")
    with log.open("w") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment
        )
    try:
        deadline = time.monotonic() + START_SECONDS
        while "Ray runtime started" not in log.read_text():
            if process.poll() is not None or time.monotonic() > deadline:
                cause = log.read_text().rpartition("Error: ")[2].strip()[-600:]
                raise RayUnavailableError(f"cannot join Ray at {address}: {cause}")
            time.sleep(0.2)
        yield Node(process)
    finally:
        assert process.stdin is not None
        process.stdin.close()


def _follow_parent() -> None:
    """The parent holds our standard input open; however it ends, that closes."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _main() -> None:
    from stabgap_workers import ray_cli
    from stabgap_workers.connect import chosen_agent_ports

    threading.Thread(target=_follow_parent, daemon=True).start()
    with chosen_agent_ports():
        ray_cli.main()


if __name__ == "__main__":
    _main()
