"""A service that a client starts for itself, in a process of its own."""

import subprocess
import sys
import weakref

from stabgap.errors import ServiceError


class LocalServer:
    """It serves at `url` until `stop` is called or this process ends."""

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
