"""Starting a private Ray, or joining a cluster, without Ray calling on the outside world."""

import logging
import os
import random
import secrets
import site
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

from stabgap_workers.ray_logs import ROTATION

_OBJECT_STORE_BYTES = 100 << 20  # only small messages pass through it
START_SECONDS = 600
"""Python starts slowly from a network file system, and Ray starts it several times."""
_AGENT_PORTS = (
    *("metrics_agent_port", "metrics_export_port"),
    *("dashboard_agent_listen_port", "runtime_env_agent_port"),
)
_UNASSIGNED_PORTS = range(20_000, 32_000)
"""Below those that the kernel hands out, which a connection might take before Ray does."""


class RayUnavailableError(Exception):
    pass


def quiet_environment(folder: Path, *, loopback: bool) -> dict[str, str]:
    """Variables that keep Ray at home. They must be set before `import ray`.

    A head asks the cloud metadata address who it is, even with usage statistics off, unless its
    home holds a bootstrap file; so it gets a home of its own.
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
        **ROTATION,
    }
    # Despite its name, this is what binds Ray to loopback on Linux.
    return variables | ({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} if loopback else {})


@contextmanager
def private_ray(
    scratch: Path, namespace: str, cpus: int | None, gpus: int | None
) -> Iterator[None]:
    os.environ.update(quiet_environment(scratch, loopback=True))
    os.environ.pop("RAY_AUTH_TOKEN_PATH", None)
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    import ray

    try:
        with _chosen_agent_ports():
            ray.init(
                address="local",
                namespace=namespace,
                num_cpus=cpus,
                num_gpus=gpus,
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                log_to_driver=False,
                logging_level=logging.ERROR,
                _temp_dir=str(scratch),
            )
    except Exception as error:
        raise RayUnavailableError(f"the private Ray did not start: {error}") from error
    yield


@contextmanager
def _chosen_agent_ports() -> Iterator[None]:
    """A raylet aborts after 15 s of waiting to hear its agents' ports, unless it has them already.

    `ray.init` has no argument for these, and one of them reaches the raylet only as a file.
    """
    from ray._private.node import Node
    from ray._raylet import persist_port  # type: ignore[attr-defined]

    usual, ports = Node.start_raylet, dict(zip(_AGENT_PORTS, _free_ports(), strict=False))

    def start_raylet(node: Any, *arguments: Any, **options: Any) -> None:
        node._ray_params.update(**ports)
        name = "dashboard_agent_listen_port"
        persist_port(node.get_session_dir_path(), node.node_id, name, ports[name])
        usual(node, *arguments, **options)

    with patch.object(Node, "start_raylet", start_raylet):
        yield


def _free_ports() -> Iterator[int]:
    for port in random.sample(_UNASSIGNED_PORTS, len(_UNASSIGNED_PORTS)):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        yield port


@contextmanager
def joined_ray(scratch: Path, namespace: str, address: str) -> Iterator[None]:
    if problem := unreachable(address):
        raise RayUnavailableError(problem)
    token_file = Path.home() / ".ray" / "auth_token"
    if "RAY_AUTH_TOKEN" not in os.environ and token_file.exists():
        os.environ.setdefault("RAY_AUTH_TOKEN_PATH", str(token_file))
    if {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & set(os.environ):
        os.environ.setdefault("RAY_AUTH_MODE", "token")
    host, port = _host_and_port(address)
    os.environ.update(quiet_environment(scratch, loopback=host in ("127.0.0.1", "localhost")))
    import ray

    with _local_node(scratch, address, port):
        try:
            ray.init(address, namespace=namespace, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:
            raise RayUnavailableError(f"cannot join Ray at {address}: {error}") from error
        yield


def unreachable(address: str) -> str | None:
    """Why the head does not answer. Ray itself would retry for minutes and then not say."""
    try:
        socket.create_connection(_host_and_port(address), timeout=3).close()
    except OSError as error:
        return f"Ray at {address} is unreachable: {error.strerror or error}"
    return None


@contextmanager
def _local_node(scratch: Path, address: str, port: int) -> Iterator[None]:
    """A driver needs a raylet on its own host; without one, start one that offers nothing."""
    if _has_raylet(port):
        yield
        return
    log = scratch / "node.log"
    command = [sys.executable, "-P", "-m", "stabgap_workers.ray_cli"]
    command += ["start", "--block", f"--address={address}"]
    command += ["--num-cpus=0", "--num-gpus=0", f"--object-store-memory={_OBJECT_STORE_BYTES}"]
    command += ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
    with log.open("w") as output:
        unbuffered = os.environ | {"PYTHONUNBUFFERED": "1"}
        node = subprocess.Popen(command, stdout=output, stderr=output, env=unbuffered)
    try:
        deadline = time.monotonic() + START_SECONDS
        while "Ray runtime started" not in (said := log.read_text()):
            if node.poll() is not None or time.monotonic() > deadline:
                cause = said.rpartition("Error: ")[2].strip()[-600:]
                raise RayUnavailableError(f"cannot join Ray at {address}: {cause}")
            time.sleep(0.2)
        yield
    finally:
        node.terminate()


def _has_raylet(port: int) -> bool:
    for process in psutil.process_iter(["name"]):
        with suppress(psutil.Error):
            words = process.cmdline() if process.info["name"] == "raylet" else []
            if any(w.startswith("--gcs-address=") and w.endswith(f":{port}") for w in words):
                return True
    return False


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)
