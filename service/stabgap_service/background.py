"""The service's background threads, which outlive their own errors and say what is wrong."""

import logging
import threading
import time
from collections.abc import Callable

from stabgap_workers.text import storable

log = logging.getLogger("stabgap.background")
_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 5.0
_SETTLED_SECONDS = 20
"""Work that has gone on for so long since its last error counts as mended."""


class Background:
    def __init__(self) -> None:
        self.stopping = threading.Event()
        self._threads: list[threading.Thread] = []
        self._faults: dict[str, tuple[str, float]] = {}

    def repeat(self, name: str, work: Callable[[], None], every: float = 0) -> None:
        """Call `work` until `stop`, every so many seconds, or more seldom while it ends at once."""
        thread = threading.Thread(target=self._repeat, args=(name, work, every), daemon=True)
        thread.start()
        self._threads.append(thread)

    def down(self) -> dict[str, str]:
        """Return the cause for each piece of work that fails as soon as it is tried."""
        recent = time.monotonic() - _SETTLED_SECONDS
        return {name: cause for name, (cause, at) in self._faults.copy().items() if at > recent}

    def stop(self) -> None:
        self.stopping.set()
        for thread in self._threads:
            thread.join()

    def _repeat(self, name: str, work: Callable[[], None], every: float) -> None:
        backoff = 0.0
        while not self.stopping.wait(max(every, backoff)):
            started, cause = time.monotonic(), None
            try:
                work()
            except Exception as error:
                cause = storable(str(error) or type(error).__name__)
                if self.down().get(name) != cause:
                    log.exception("the %s failed, and will be tried again", name)
            settled = time.monotonic() - started > _SETTLED_SECONDS
            # One end after a long life, as when Ray's head dies, is mended by the next start.
            if cause and not settled:
                self._faults[name] = (cause, time.monotonic())
            else:
                self._faults.pop(name, None)
            again = settled or (every and not cause)
            backoff = _FIRST_PAUSE if again or not backoff else min(backoff * 2, _LONGEST_PAUSE)
