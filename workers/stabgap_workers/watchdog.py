"""Runs a command, and ends every process that it started once it or its caller has ended.

    python watchdog.py CALLER_PID FOLDER COMMAND...

Ray ends an actor with SIGKILL, and may kill its children too. So there are two watchers, of which
the second has a session of its own, and each clears up when the other or its own parent is gone.
This file is run by its path, and imports nothing of stabgap's.
"""

import ctypes
import os
import shutil
import signal
import sys
import time
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.05
_CANNOT_RUN = 127


def _main(caller: int, folder: str, command: list[str]) -> int:
    first_watcher = os.getpid()
    _adopt_orphans()
    if second_watcher := os.fork():
        return _watch(caller, second_watcher, folder)
    os.setsid()
    _adopt_orphans()
    try:
        child = os.posix_spawnp(
            command[0],
            command,
            os.environ,
            file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
            setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],  # which Python ignores
            setpgroup=0,  # so that a command which signals its own group spares this process
        )
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}.", file=sys.stderr)
        return _CANNOT_RUN
    return _watch(first_watcher, child, folder)


def _adopt_orphans() -> None:
    """Become the parent of each descendant that loses its own, as a daemon does on purpose."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _watch(parent: int, child: int, folder: str) -> int:
    """Return the child's exit status as a shell gives it, with 128 added to a signal's number."""
    while os.getppid() == parent:
        ended, status = os.waitpid(-1, os.WNOHANG)
        if ended == child:
            _end_descendants()
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code
        if not ended:
            time.sleep(_POLL_SECONDS)
    _end_descendants()
    shutil.rmtree(folder, ignore_errors=True)
    return 128 + signal.SIGKILL


def _end_descendants() -> None:
    """Go on until there is no child, since one may start another just as it is killed."""
    with suppress(ChildProcessError):
        while True:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
            os.wait()


if __name__ == "__main__":
    sys.exit(_main(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))
