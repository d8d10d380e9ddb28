"""What `stabgap measure` adds to a command, in CPU seconds of all processes, stabgap's included.

Run it in the code base's folder: python benchmarks/measure.py -- python main.py --config FILE
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from workload import hardware

OPTIONS = {"task-ends": ["--task-ends"], "default": []}


def cpu_seconds(commands):
    """Run the commands at once on one core, so that whatever else slows one slows the others."""
    core = {max(os.sched_getaffinity(0))}
    processes = {
        name: subprocess.Popen(
            command,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            preexec_fn=lambda: os.sched_setaffinity(0, core),
        )
        for name, command in commands.items()
    }
    seconds = {}
    for name, process in processes.items():
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{name} failed; run it by itself to see why.")
        seconds[name] = usage.ru_utime + usage.ru_stime
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedule", choices=OPTIONS, action="append", help="By default, both.")
    parser.add_argument("--out", type=Path, help="Keep the run folders here.")
    parser.add_argument("command", nargs="+")
    given = parser.parse_args()
    stabgap = Path(sys.executable).with_name("stabgap")
    with tempfile.TemporaryDirectory() as scratch:
        commands = {"alone": given.command}
        for name in given.schedule or OPTIONS:
            out = Path(given.out or scratch, name)
            commands[name] = [
                stabgap,
                "measure",
                "--out",
                out,
                *OPTIONS[name],
                "--",
                *given.command,
            ]
        seconds = cpu_seconds(commands)
    print(hardware())
    for name, used in seconds.items():
        print(f"{name:10} {used:8.1f} s {used / seconds['alone'] - 1:+7.1%}")


if __name__ == "__main__":
    main()
