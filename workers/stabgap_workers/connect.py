"""Starting a private Ray, or joining a cluster, without Ray calling on the outside world."""

import logging
import os
import secrets
import site
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_OBJECT_STORE_BYTES = 100 << 20  # only small messages pass through it


class RayUnavailableError(Exception):
    pass


def quiet_environment(folder: Path, *, loopback: bool) -> dict[str, str]:
    """Variables that keep Ray at home. They must be set before `import ray`.

    A head asks the cloud metadata address who it is, even with usage statistics off, unless its
    home holds a bootstrap file; so it gets a home of its own.
    """
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    variables = {
        "HOME": str(folder),
        "STABGAP_REAL_HOME": os.environ.get("STABGAP_REAL_HOME") or str(Path.home()),
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE") or site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        # Ray's default of 15 would leave training a sliver of a CPU on a busy lab machine.
        "RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0"),  # noqa: SIM112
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
        deadline = time.monotonic() + 90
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
