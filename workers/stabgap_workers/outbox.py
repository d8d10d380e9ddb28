"""Numbered events, held until the dispatcher says that they are in SQL."""

import threading
from collections import deque
from itertools import islice
from typing import Any

from stabgap import pulse

Numbered = tuple[int, str, dict[str, Any]]
"""An event's number within its attempt, from 1, its kind and its data."""


class Outbox:
    def __init__(self, capacity: int = 10_000) -> None:
        self._capacity = capacity
        self._events: deque[Numbered] = deque()
        self._count = 0
        self._changed = threading.Condition()

    def put(self, kind: str, data: dict[str, Any]) -> None:
        """Waits while the outbox is full, which pauses training without counting as a stall."""
        with self._changed:
            while len(self._events) >= self._capacity:
                pulse.beat()
                self._changed.wait(0.5)
            self._count += 1
            self._events.append((self._count, kind, data))
            pulse.beat()
            self._changed.notify_all()

    def drain(self, wait: float) -> None:
        """Waits, at most so long, until all is stored."""
        with self._changed:
            self._changed.wait_for(lambda: not self._events, wait)

    def after(self, stored: int, wait: float, most: int = 500) -> list[Numbered]:
        """Forget events up to `stored`, and return the next ones once there are any."""
        with self._changed:
            while self._events and self._events[0][0] <= stored:
                self._events.popleft()
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._events, wait)
            return list(islice(self._events, most))
