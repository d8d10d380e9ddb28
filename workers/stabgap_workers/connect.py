"""Connecting to Ray: starting a private head, inviting workers to it, or joining a cluster."""

import json
import logging
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

import psutil

from stabgap import resource_limits
from stabgap.atomic import replacing
from stabgap_workers import ray_internals
from stabgap_workers.node import (
    OBJECT_STORE_BYTES,
    RayUnavailableError,
    joined_node,
    offered_gpus,
    quiet_environment,
)

_LOOPBACK = ("127.0.0.1", "localhost")
_INVITATION = "ray-{}.json"


class RayHead(NamedTuple):
    address: str
    token: str | None = None
    """If it is None, the token comes from Ray's own variables or token file."""


def start_private_ray(
    scratch: Path, namespace: str, cpus: int | None, gpus: int | None, host: str | None = None
) -> RayHead:
    """Start a head that ends with the calling thread, and connect to it.

    It listens on loopback, unless there is a `host`. Workers can join it there, and it then leaves
    the training to them, unless it is given `cpus`.
    """
    ip, token = host_address(host) if host else _LOOPBACK[0], secrets.token_hex(32)
    granted_gpus, gpu_variables = offered_gpus()
    if host and not cpus:
        cpus, gpus = 0, gpus or 0
    else:
        cpus = cpus or resource_limits.cpus()
        gpus = granted_gpus if gpus is None else gpus
    os.environ.update(quiet_environment(scratch, loopback=ip in _LOOPBACK) | gpu_variables)
    os.environ.pop("RAY_AUTH_TOKEN_PATH", None)
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token)
    import ray

    try:
        ray_internals.start_head(
            scratch,
            ip,
            namespace=namespace,
            num_cpus=cpus,
            num_gpus=gpus,
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            log_to_driver=False,
            logging_level=logging.ERROR,
        )
    except Exception as error:
        raise RayUnavailableError(f"the private Ray did not start: {error}") from error
    return RayHead(ray.get_runtime_context().gcs_address, token)


def host_address(host: str) -> str:
    """Return the IPv4 address that STABGAP_RAY_HOST stands for, if workers could reach it."""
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


def publish_invitation(home: Path, dispatcher: str, head: RayHead) -> None:
    """Tell workers how to join the private Ray, in a file that only the service's user can read.

    Ray's token runs any code as that user, so no route hands it out.
    """
    for earlier in home.glob(_INVITATION.format("*")):
        earlier.unlink(missing_ok=True)
    with replacing(home / _INVITATION.format(dispatcher)) as draft:
        draft.touch(mode=0o600)
        draft.write_text(json.dumps(head._asdict()))


def withdraw_invitation(home: Path, dispatcher: str) -> None:
    with suppress(OSError):
        (home / _INVITATION.format(dispatcher)).unlink()


def find_invitation(home: Path) -> RayHead | None:
    for file in home.glob(_INVITATION.format("*")):
        with suppress(FileNotFoundError):  # the service has just stopped
            return RayHead(**json.loads(file.read_text()))
    return None


@contextmanager
def joined_ray(scratch: Path, namespace: str, address: str) -> Iterator[None]:
    """Connect to the cluster whose head is at `address`."""
    if problem := unreachable(address):
        raise RayUnavailableError(problem)
    os.environ.update(joining_environment(scratch, RayHead(address)))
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


def joining_environment(scratch: Path, head: RayHead) -> dict[str, str]:
    """Return the variables for a process that joins `head`, with its token."""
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
    """Say why the head does not answer, or None if it does. Ray would retry for minutes."""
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
