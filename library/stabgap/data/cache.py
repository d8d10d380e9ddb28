"""The folder in which a machine's runs share what they have made of their data."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from stabgap import pulse

UNUSED_DAYS = 30


def cache_folder() -> Path:
    if stated := os.environ.get("STABGAP_CACHE"):
        return Path(stated).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stabgap"


@contextmanager
def one_at_a_time(lock: Path) -> Iterator[None]:
    """Let one process do shared work while the others wait without seeming stuck."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    held = FileLock(lock)
    while not held.is_locked:
        with suppress(Timeout):
            held.acquire(timeout=1)
        pulse.beat()
    try:
        yield
    finally:
        held.release()


def unused(entries: Iterable[Path]) -> Iterator[Path]:
    """Those that nothing has touched for long. Another process may be deleting them too."""
    for entry in entries:
        with suppress(FileNotFoundError):
            if time.time() - entry.stat().st_mtime > UNUSED_DAYS * 86_400:
                yield entry
