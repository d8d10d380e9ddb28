"""What a run tells the world."""

from dataclasses import dataclass
from typing import Any, Literal

Row = dict[str, Any]
ENDED = ("succeeded", "failed", "cancelled")
"""The statuses in which nothing more happens unasked."""

Kind = Literal[
    "started",
    "progress",
    "evaluation",
    "losses",
    "stage",
    "analysis",
    "artifact",
    "log",
    "waiting",
    "finished",
    "failed",
    "status",
    "rollback",
]


@dataclass(frozen=True)
class Event:
    """One thing that happened in a run. `data` is plain JSON.

    In `evaluation`, `losses`, `stage` and `analysis` events it maps table names to their new rows.
    """

    kind: Kind
    data: dict[str, Any]


def log(message: str, level: str = "info") -> Event:
    return Event("log", {"level": level, "message": message})
