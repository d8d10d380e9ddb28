"""A real Slurm of one node, on a network of its own that holds only loopback."""

import ctypes
import os
import secrets
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

from support.processes import BIN, until

_PATH = f"{BIN}:{os.environ['PATH']}:/usr/sbin"
_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "ip")
_CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=2000
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""
# Slurm takes any device for a GPU, and then grants it as it would a real one.
_GPUS = "Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n"
# Names resolve only on a machine with an address besides 127.0.0.1.
_START = """
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo
munged --force --key-file=munge.key --socket="$PWD/munge.socket" --pid-file=munge.pid \
  --seed-file=munge.seed --log-file=munge.log
touch started
slurmctld -D &
slurmd -D &
wait
"""


def installed():
    return os.geteuid() == 0 and all(shutil.which(name, path=_PATH) for name in _PROGRAMS)


class Slurm:
    """Until it is closed, this thread and all that it starts are on that network."""

    def __init__(self):
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
            self.folder.chmod(0o755)
            (self.folder / "slurm.conf").write_text(_CONFIGURATION.format(folder=self.folder))
            (self.folder / "gres.conf").write_text(_GPUS)
            (self.folder / "munge.key").touch(mode=0o600)
            (self.folder / "munge.key").write_bytes(secrets.token_bytes(128))
            # Without SLURM_CONF, any of Slurm's programs asks DNS for a controller.
            self.env = {"SLURM_CONF": str(self.folder / "slurm.conf"), "PATH": _PATH}
            self._start(stack)
            until(self._idle, "Slurm's node", seconds=60)
            self._open = stack.pop_all()

    def close(self):
        self._open.close()

    def call(self, *words, env=None, cwd=None):
        options = {"env": (env or {}) | self.env, "cwd": cwd or self.folder, "text": True}
        done = subprocess.run(list(map(str, words)), capture_output=True, **options)
        assert done.returncode == 0, done.stderr + self.said()
        return done.stdout.strip()

    def submit(self, *words, env, cwd):
        output = f"--output={self.folder}/job-%j.log"
        return self.call("sbatch", "--parsable", output, *words, env=env, cwd=cwd)

    def show(self, job, field):
        return self.call("squeue", "-hr", "--states=all", f"--jobs={job}", f"--Format={field}")

    def said(self, logs="*"):
        return "\n".join(file.read_text() for file in sorted(self.folder.glob(f"{logs}.log")))

    def _start(self, stack):
        # When the first process of a PID namespace ends, so do all the others.
        apart = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
        log = stack.enter_context((self.folder / "daemons.log").open("w"))
        options = {"cwd": self.folder, "env": self.env, "stdout": log, "stderr": log}
        self._daemons = subprocess.Popen([*apart, "bash", "-ec", _START], **options)
        stack.enter_context(self._daemons)
        stack.callback(self._daemons.kill)
        until(lambda: self._alive() and (self.folder / "started").exists(), "munge")
        outer = Path("/proc/thread-self/ns/net")
        stack.callback(_enter, stack.enter_context(outer.open()))
        with Path(f"/proc/{self._daemons.pid}/ns/net").open() as inner:
            _enter(inner)

    def _alive(self):
        assert self._daemons.poll() is None, self.said()
        return True

    def _idle(self):
        return self._alive() and self.call("sinfo", "--noheader", "--format=%T") == "idle"


def _enter(network):
    if ctypes.CDLL(None, use_errno=True).setns(network.fileno(), 0):
        raise OSError(ctypes.get_errno(), "cannot enter the network namespace")
