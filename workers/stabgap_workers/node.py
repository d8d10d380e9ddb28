"""A Ray node on this machine: its temporary folder, its environment, its process and its logs."""

import os
import re
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock

from stabgap import resource_limits
from stabgap.errors import StabgapError
from stabgap_workers import ray_internals

OBJECT_STORE_BYTES = 100 << 20  # only small messages pass through it
START_SECONDS = 600
"""Python starts slowly from a network file system, and Ray starts it several times."""
WORKER_LABEL = "stabgap-worker"
"""This marks a node of `stabgap worker`, whose end is no fault of the runs on it."""
NODE_DIED = "the service's Ray node has died, and is being started again"
LOG_CLEANUP_SECONDS = 60
_STOP_SECONDS = 10
_LONGEST_BASE = 24
"""Ray's sockets lie deep in its folder, and their paths may have only 107 bytes."""
_IN_USE = "dispatcher.lock"
_ACTOR_LOG = re.compile(r"(?:worker-|python-core-worker-|event_CORE_WORKER).*[-_](\d+)\.\D")
_ENDED_LOGS_KEPT = 40


class RayUnavailableError(StabgapError):
    """Ray cannot be started or reached."""


def scratch_base() -> Path:
    """Return the folder in which Ray's temporary folders are made."""
    usual = tempfile.gettempdir()
    return Path(usual if len(usual) <= _LONGEST_BASE else "/tmp")


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Make a temporary folder for Ray, after removing those that a killed process left behind."""
    base = scratch_base()
    for lock in base.glob(f"stabgap*/{_IN_USE}"):
        with suppress(OSError):  # in use, or another user's
            if lock.stat().st_uid == os.getuid() and lock.with_suffix(".held").exists():
                with FileLock(lock, blocking=False):
                    shutil.rmtree(lock.parent)
    try:
        folder = Path(tempfile.mkdtemp(prefix="stabgap", dir=base))
    except OSError as error:
        raise RayUnavailableError(
            f"cannot make Ray's folder in {base}: {error.strerror}; mend that, or set TMPDIR."
        ) from None
    try:
        with FileLock(folder / _IN_USE):
            (folder / _IN_USE).with_suffix(".held").touch()  # until now it only looked abandoned
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def quiet_environment(folder: Path, *, loopback: bool) -> dict[str, str]:
    """Return the variables that keep Ray from contacting the outside. Set them before `import ray`.

    A head asks the cloud metadata address where it runs, even with usage statistics off, unless
    its home holds a bootstrap file. So `folder` gets that file, and becomes Ray's home.
    """
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    real_home = Path(os.environ.get("STABGAP_REAL_HOME") or Path.home())
    for name in (".pgpass", ".pg_service.conf", ".postgresql"):  # libpq reads them to reconnect
        with suppress(FileExistsError):
            (folder / name).symlink_to(real_home / name)
    variables = {
        "HOME": str(folder),
        "STABGAP_REAL_HOME": str(real_home),
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE") or site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        # Ray's default of 15 would leave training a sliver of a CPU on a busy lab machine.
        "RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0"),  # noqa: SIM112
        "RAY_gcs_server_port_wait_time_s": str(START_SECONDS),
        "RAY_worker_register_timeout_seconds": str(START_SECONDS),
        "RAY_agent_register_timeout_ms": str(START_SECONDS * 1000),
        # By default each log may reach 512 MB, six times over.
        "RAY_ROTATION_MAX_BYTES": str(4 << 20),
        "RAY_ROTATION_BACKUP_COUNT": "1",
    }
    if loopback:  # despite its name, this variable is what binds Ray to loopback on Linux
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    return variables


def offered_gpus() -> tuple[int | None, dict[str, str]]:
    """Return how many GPUs a node here may offer, and the variables by which Ray tells them apart.

    The count is None if Ray's own is right.
    """
    if devices := resource_limits.mig_devices():
        return len(devices), {"CUDA_VISIBLE_DEVICES": ",".join(devices)}
    return resource_limits.gpus(), {}


def drop_old_logs(folder: Path) -> None:
    """Delete all but the latest logs of actors that have ended, which Ray would keep for ever."""
    with suppress(OSError):  # Ray rotated one as we looked
        ended = [
            file
            for file in (folder / "session_latest" / "logs").rglob("*")
            if (named := _ACTOR_LOG.match(file.name)) and not psutil.pid_exists(int(named[1]))
        ]
        for file in sorted(ended, key=lambda file: file.stat().st_mtime)[:-_ENDED_LOGS_KEPT]:
            file.unlink()


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def descendants(pid: int, title: str) -> list[psutil.Process]:
    """Find the live processes below `pid` whose program's name starts with `title`.

    A node's main process is a `raylet`, and an actor's title is `ray::` and its class.
    """
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            if any(Path(program).name.startswith(title) for program in child.cmdline()[:1]):
                found.append(child)
    return found


class NodeProcess:
    """The `ray start` of a node that has joined a cluster."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process = process

    def is_up(self) -> bool:
        return self._runs("raylet")  # `ray start` outlives a raylet that was told to end

    def has_actors(self) -> bool:
        # While an actor starts and probes its GPU, its title has its name before its class.
        return self._runs("ray::Slot") or self._runs("ray::slot-")

    def stop(self) -> None:
        """End the node, gracefully if it can be, so that the head hears of it at once."""
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=_STOP_SECONDS)
        self._process.kill()
        self._process.wait()

    def _runs(self, title: str) -> bool:
        return self._process.poll() is None and bool(descendants(self._process.pid, title))


@contextmanager
def joined_node(
    scratch: Path, address: str, options: list[str], environment: Mapping[str, str]
) -> Iterator[NodeProcess]:
    """Start a node with these `options` of `ray start`. It ends when this process does."""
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
        yield NodeProcess(process)
    finally:
        assert process.stdin is not None
        process.stdin.close()


def _end_with_parent() -> None:
    os.read(0, 1)  # the parent holds our standard input open; however it ends, that closes
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with ray_internals.chosen_agent_ports():
        ray_internals.command_line()
