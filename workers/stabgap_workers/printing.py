"""What a job prints, as lines of its run's log."""

import io
import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import cache

from stabgap.events import log
from stabgap_workers.outbox import Outbox
from stabgap_workers.text import storable

FIRST_LINES, LAST_LINES = 200, 20
_LONGEST_LINE = 1000
_STORED_SECONDS = 0.5


class _Lines(io.TextIOBase):
    """The first lines are sent as they come. Of the rest, only the last are kept for the end."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self.begin(Outbox())
        self._process = os.getpid()
        # Bytes, and programs that are handed this stream, go where they always did.
        self.buffer = sys.stdout.buffer

    def begin(self, outbox: Outbox) -> None:
        self._outbox, self._count, self._partial = outbox, 0, ""
        self._last: deque[str] = deque(maxlen=LAST_LINES)

    def fileno(self) -> int:
        return self.buffer.fileno()

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        *whole, partial = (self._partial + text).replace("\r\n", "\n").split("\n")
        self._partial = _as_shown(partial)
        # A forked child has a copy of the outbox, which nobody empties.
        for line in whole if os.getpid() == self._process else ():
            self._take(_as_shown(line))
        return len(text)

    def finish(self) -> None:
        self.write("\n")
        if (skipped := self._count - FIRST_LINES - len(self._last)) > 0:
            self._send(f"({skipped:,} printed lines are left out.)")
        for line in self._last:
            self._send(line)
        self._count = FIRST_LINES  # nothing more is sent until the next job

    def _take(self, line: str) -> None:
        if not line.strip():
            return
        self._count += 1
        if self._count > FIRST_LINES:
            self._last.append(line)
            return
        self._send(line)
        # The next statement may crash the process, and these would be its last words.
        self._outbox.drain(_STORED_SECONDS)

    def _send(self, line: str) -> None:
        self._outbox.put("log", log(storable(line)).data)


def _as_shown(line: str) -> str:
    """A progress bar writes over its line."""
    return line.rpartition("\r")[2][:_LONGEST_LINE]


@cache  # a logging handler that one job makes holds this stream in the next
def _stream() -> _Lines:
    return _Lines()


@contextmanager
def printing_to(outbox: Outbox) -> Iterator[None]:
    (lines := _stream()).begin(outbox)
    try:
        with redirect_stdout(lines), redirect_stderr(lines):
            yield
    finally:
        lines.finish()
