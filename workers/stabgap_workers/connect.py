"""Starting a private Ray, or joining a cluster, without Ray calling on the outside world."""

import logging
import os
import random
import secrets
import site
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import psutil

from stabgap import grant
from stabgap_workers.node import OBJECT_STORE_BYTES, START_SECONDS, RayUnavailableError, joined_node
from stabgap_workers.ray_logs import ROTATION

_LOOPBACK = ("127.0.0.1", "localhost")
_AGENT_PORTS = (
    *("metrics_agent_port", "metrics_export_port"),
    *("dashboard_agent_listen_port", "runtime_env_agent_port"),
)
_UNASSIGNED_PORTS = range(20_000, 32_000)
"""Below those that the kernel hands out, which a connection might take before Ray does."""


class Head(NamedTuple):
    address: str
    token: str | None = None
    """With none, Ray's own variables and token file count."""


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
    scratch: Path, namespace: str, cpus: int | None, gpus: int | None, host: str | None = None
) -> Iterator[Head]:
    """With a `host`, workers can join it there, and by default it leaves the training to them."""
    own_ip, token = own_address(host) if host else _LOOPBACK[0], secrets.token_hex(32)
    usual_cpus, usual_gpus = (0, 0) if host and not cpus else (grant.cpus(), grant.gpus())
    os.environ.update(quiet_environment(scratch, loopback=own_ip in _LOOPBACK))
    os.environ.pop("RAY_AUTH_TOKEN_PATH", None)
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token)
    import ray

    try:
        with chosen_agent_ports():
            ray.init(
                address="local",
                namespace=namespace,
                num_cpus=cpus or usual_cpus,
                num_gpus=usual_gpus if gpus is None else gpus,
                include_dashboard=False,
                object_store_memory=OBJECT_STORE_BYTES,
                log_to_driver=False,
                logging_level=logging.ERROR,
                _temp_dir=str(scratch),
                _node_ip_address=own_ip,
            )
    except Exception as error:
        raise RayUnavailableError(f"the private Ray did not start: {error}") from error
    yield Head(ray.get_runtime_context().gcs_address, token)


def own_address(host: str) -> str:
    """The IPv4 address that STABGAP_RAY_HOST stands for."""
    advice = "give a name or IPv4 address at which workers reach this machine (`hostname -I`)."
    try:
        address = socket.gethostbyname(host)
        with socket.socket() as probe:
            probe.bind((address, 0))
    except (OSError, UnicodeError) as error:
        raise RayUnavailableError(
            f"STABGAP_RAY_HOST={host} is not this machine ({error}); {advice}"
        ) from None
    # Debian gives a machine's own name a loopback address.
    if host not in _LOOPBACK and (ip_address(address).is_loopback or address == "0.0.0.0"):
        raise RayUnavailableError(
            f"STABGAP_RAY_HOST={host} means {address}, which no other machine reaches; {advice}"
        )
    return address


@contextmanager
def chosen_agent_ports() -> Iterator[None]:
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
    os.environ.update(joining_environment(scratch, Head(address)))
    import ray

    with ExitStack() as stack:
        # A driver needs a raylet on its own host; without one, start one that offers nothing.
        if not _has_raylet(_host_and_port(address)[1]):
            nothing = ["--num-cpus=0", "--num-gpus=0"]
            stack.enter_context(joined_node(scratch, address, nothing, os.environ))
        try:
            ray.init(address, namespace=namespace, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:
            raise RayUnavailableError(f"cannot join Ray at {address}: {error}") from error
        yield


def joining_environment(scratch: Path, head: Head) -> dict[str, str]:
    token_file, secret = Path.home() / ".ray" / "auth_token", {}
    if head.token:
        secret = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": head.token}
    elif {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & set(os.environ):
        secret = {"RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE", "token")}
    elif token_file.exists():  # Ray would look in its stand-in home
        secret = {"RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE", "token")}
        secret["RAY_AUTH_TOKEN_PATH"] = str(token_file)
    loopback = _host_and_port(head.address)[0] in _LOOPBACK
    return secret | quiet_environment(scratch, loopback=loopback)


def unreachable(address: str) -> str | None:
    """Why the head does not answer. Ray itself would retry for minutes and then not say."""
    try:
        socket.create_connection(_host_and_port(address), timeout=3).close()
    except OSError as error:
        return f"Ray at {address} is unreachable: {error.strerror or error}"
    return None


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
