"""Messages and printed lines, made fit for a database, a log or an answer."""

import re
from collections import deque
from collections.abc import Callable

LAST_LINES = 20
_LONGEST_TEXT = 20_000
_LONGEST_LINE = 1000


def storable(text: str) -> str:
    """Shorten a text, hide passwords in its URLs, and escape what a database would refuse."""
    text = text.encode(errors="backslashreplace").decode().replace("\0", "\\0")
    if len(text) > _LONGEST_TEXT:
        text = f"{text[: _LONGEST_TEXT // 2]} … {text[-_LONGEST_TEXT // 2 :]}"
    return re.sub(r"(://[^/\s:@]*):[^\s/]*@", r"\1:***@", text)


class PrintedLines:
    """Sends the `first` lines of some output as they come, and its last ones at its end."""

    def __init__(self, send: Callable[[str], None], first: int) -> None:
        self._send, self._first = send, first
        self._count, self._unfinished = 0, ""
        self.last: deque[str] = deque(maxlen=LAST_LINES)

    def write(self, text: str) -> None:
        *lines, self._unfinished = (self._unfinished + text).replace("\r\n", "\n").split("\n")
        self._unfinished = _as_shown(self._unfinished)
        for line in filter(str.strip, map(_as_shown, lines)):
            self._count += 1
            self.last.append(storable(line))
            if self._count <= self._first:
                self._send(self.last[-1])

    def finish(self) -> None:
        """Send the last lines. Nothing that is written later is sent."""
        self.write("\n")
        unsent = max(self._count - self._first, 0)
        if (skipped := unsent - len(self.last)) > 0:
            self._send(f"({skipped:,} printed lines are left out.)")
        for line in list(self.last)[max(-skipped, 0) :]:
            self._send(line)
        self._first = 0


def _as_shown(line: str) -> str:
    """Return what a terminal would show of a line that a progress bar has written over."""
    return line.rpartition("\r")[2][:_LONGEST_LINE]
