"""Every use of Ray's private interfaces, each where Ray has no public one.

pyproject.toml bounds Ray to the version that these were tested with. Ray is imported late, since
it reads its environment variables on import. Run as a module, this is Ray's command line.
"""

import os
import random
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_LISTEN_PORT = "dashboard_agent_listen_port"
_AGENT_PORTS = ("metrics_agent_port", "metrics_export_port", "runtime_env_agent_port", _LISTEN_PORT)
_UNASSIGNED_PORTS = range(20_000, 32_000)
"""These are below the ports that the kernel hands out, which another program might take first."""

# What an idle head spends is taken from training, where the two share their CPUs.
_UNUSED_PROCESSES = ("start_log_monitor", "start_monitor", "start_api_server")
"""They forward logs, run the autoscaler and serve Ray's dashboard."""
_IDLE_CONFIG = {
    # Only Ray's dashboard reads these records.
    "enable_metrics_collection": False,
    "event_stats": False,
    "task_events_report_interval_ms": 0,
    # Ray would keep a Python process waiting for each CPU, and each wakes 100 times a second.
    "num_workers_soft_limit": 0,
    # These chores of the object store, which holds next to nothing, run ten times a second.
    "local_fs_monitor_interval_ms": 2000,
    "object_manager_timer_freq_ms": 2000,
    "raylet_check_gc_period_milliseconds": 2000,
}
_REPORT_INTERVAL_MS = 3_600_000
"""How often a node's agent measures every process, for Ray's dashboard."""


def start_head(folder: Path, ip_address: str, **options: Any) -> None:
    """Call `ray.init` for a new head, which keeps its files in `folder` and binds `ip_address`."""
    import ray
    from ray._private.node import Node

    os.environ["REPORTER_UPDATE_INTERVAL_MS"] = str(_REPORT_INTERVAL_MS)
    with chosen_agent_ports(), ExitStack() as restore:
        for name in _UNUSED_PROCESSES:
            restore.callback(setattr, Node, name, getattr(Node, name))
            setattr(Node, name, lambda *_, **__: None)
        ray.init(
            address="local",
            _temp_dir=str(folder),
            _node_ip_address=ip_address,
            _system_config=dict(_IDLE_CONFIG),
            **options,
        )


@contextmanager
def chosen_agent_ports() -> Iterator[None]:
    """Tell a starting raylet its agents' ports, or it aborts if they take over 15 s to start.

    `ray.init` has no argument for these ports, and one of them reaches the raylet only as a file.
    """
    from ray._private.node import Node
    from ray._raylet import persist_port  # type: ignore[attr-defined]

    original = Node.start_raylet
    ports = dict(zip(_AGENT_PORTS, _free_ports(), strict=False))

    def start_raylet(node: Any, *arguments: Any, **options: Any) -> None:
        node._ray_params.update(**ports)
        persist_port(node.get_session_dir_path(), node.node_id, _LISTEN_PORT, ports[_LISTEN_PORT])
        original(node, *arguments, **options)

    Node.start_raylet = start_raylet  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        Node.start_raylet = original  # type: ignore[method-assign]


def _free_ports() -> Iterator[int]:
    for port in random.sample(_UNASSIGNED_PORTS, len(_UNASSIGNED_PORTS)):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        yield port


def preferring(node_id: str) -> Any:
    """Return a scheduling strategy that takes this node if it has room, and another if not.

    With only its public arguments, the strategy would wait for ever on a node that is full.
    """
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(node_id, soft=True, _spill_on_unavailable=True)


def command_line() -> None:
    """Run Ray's command line, made able to add a node that stays on loopback.

    The variable that keeps Ray on loopback also makes `ray start --address` take Linux for Windows
    and refuse. Only that check is told otherwise; the node still reads the variable.
    """
    from ray.scripts import scripts

    constants = vars(vars(scripts)["ray_constants"]) | {"ENABLE_RAY_CLUSTER": True}
    vars(scripts)["ray_constants"] = SimpleNamespace(**constants)
    scripts.main()


if __name__ == "__main__":
    command_line()
