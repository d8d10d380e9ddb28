"""The service on this machine's home folder: finding one that runs, or starting one."""

import json
import os
import subprocess
import sys
import weakref
from pathlib import Path

from stabgap.errors import ServiceError

SQLITE_FILE = "stabgap.db"
"""The default database, in the home folder."""


def home_folder() -> Path:
    return Path(os.environ.get("STABGAP_HOME") or ".stabgap").expanduser()


def recorded_url() -> str | None:
    """Return STABGAP_URL, or else the address of a service that runs on the home folder."""
    if stated := os.environ.get("STABGAP_URL"):
        return stated
    import fcntl

    for record in sorted(home_folder().glob("service-*.json")):
        try:
            with record.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:  # a live service holds this lock; a dead one cannot
                    return str(json.load(file)["url"])
        except (OSError, ValueError):
            continue
    return None


class LocalServer:
    """A service in a child process, which answers at `url` until `stop` or this process's end."""

    def __init__(self) -> None:
        # A session of its own, or interrupting a notebook's cell would end it.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "stabgap_api.server"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.stop = weakref.finalize(self, _stop, process)
        assert process.stdout
        self.url = process.stdout.readline().strip()
        if not self.url.startswith("http://"):
            self.stop()
            raise ServiceError(f"no service is running, and none could be started: {self.url}")


def _stop(process: "subprocess.Popen[str]") -> None:
    process.terminate()
    process.communicate()
