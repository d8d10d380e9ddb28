"""A Ray cluster on loopback, with each node a process group of its own."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from stabgap_workers.node import quiet_environment
from support.processes import BIN, clean_environment, free_port, in_session, kill_all, until

RAY = [sys.executable, "-m", "stabgap_workers.ray_internals"]
_NODE = [
    "--block",
    f"--object-store-memory={80 << 20}",
    "--dashboard-agent-listen-port=0",
    "--min-worker-port=0",
    "--max-worker-port=0",
]


class Node:
    def __init__(self, command, environment, log):
        self.log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(
                command, env=environment, stdout=output, stderr=output, start_new_session=True
            )

    def started(self):
        def up():
            assert self.process.poll() is None, self.log.read_text()
            return "Ray runtime started" in self.log.read_text()

        until(up, "a Ray node")
        return self

    def holds(self, process):
        return os.getsid(process.pid) == self.process.pid

    def kill(self):
        kill_all(lambda: in_session(self.process.pid))
        self.process.wait()


class Cluster:
    def __init__(self, environment=None):
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp")), free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.secret = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        self.env = clean_environment() | quiet_environment(self.folder, loopback=True)
        self.env |= self.secret | {"PYTHONUNBUFFERED": "1"} | (environment or {})
        # A dead node is noticed in seconds.
        self.env |= {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "1000"}
        self.env["PATH"] = f"{BIN}{os.pathsep}{self.env['PATH']}"
        self.nodes = []

    def start_head(self, *more):
        options = [f"--port={self.port}", f"--temp-dir={self.folder}", "--include-dashboard=false"]
        options += [f"--ray-client-server-port={free_port()}", "--num-cpus=0", "--num-gpus=0"]
        self.head = self._start("--head", *options, *more)
        return self.head

    def add_worker(self, cpus=1, gpus=0, environment=None):
        resources = (f"--num-cpus={cpus}", f"--num-gpus={gpus}")
        return self._start(f"--address={self.address}", *resources, environment=environment)

    def node_of(self, process):
        return next(node for node in self.nodes if node.holds(process))

    def kill(self):
        while self.nodes:
            self.nodes.pop().kill()

    def close(self):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _start(self, *words, environment=None):
        log = self.folder / f"node-{secrets.token_hex(3)}.log"
        node = Node([*RAY, "start", *_NODE, *words], self.env | (environment or {}), log)
        self.nodes.append(node)
        return node.started()
