"""A run as named series of points, and sending a tracker those that it lacks."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple, Protocol

from stabgap.client import Client
from stabgap.connection import Answer
from stabgap.metrics import COLUMNS
from stabgap.spec.keys import flatten


class Point(NamedTuple):
    place: int
    """In its series, from 0. Several points may share an update."""
    update: int
    value: float


Series = Mapping[str, list[Point]]


@dataclass(frozen=True)
class Run:
    key: str
    """The same at every copy, and unlike that of any other service's run."""
    experiment: str
    name: str
    status: str
    created_at: datetime
    settings: dict[str, Any]


class Tracker(Protocol):
    def held(self, run: Run) -> Mapping[str, int]:
        """How many points of each series it has."""

    def add(self, run: Run, series: Series) -> None: ...


def copy(client: Client, experiment: Answer, run_id: int, tracker: Tracker) -> int:
    """The number of new points. A resumed run repeats its rows, so series only ever grow."""
    found = client.run(run_id)
    run = Run(
        key=_hash(f"{run_id} {found['created_at']}", 16),
        experiment=f"{experiment['name']} ({experiment['id']})",
        name=f"{found['variant']} seed {found['seed']}",
        status=found["status"],
        created_at=datetime.fromisoformat(found["created_at"]),
        settings=flatten(found["spec"]) | {"variant": found["variant"], "seed": found["seed"]},
    )
    held = tracker.held(run)
    rest = ((name, own[held.get(name, 0) :]) for name, own in _series(client, run_id).items())
    tracker.add(run, new := {name: own for name, own in rest if own})
    return sum(map(len, new.values()))


def plain_name(text: str) -> str:
    """One that every tracker and file system takes, and that no other text gives."""
    plain = re.sub(r"[^A-Za-z0-9_-]+", "_", text)[:60]
    return text if plain == text else f"{plain}-{_hash(text, 4)}"


def _series(client: Client, run_id: int) -> Series:
    series: dict[str, list[Point]] = defaultdict(list)

    def add(row: Answer, name: str, value: float | None) -> None:
        group = plain_name(row["classifier"] or "logged") + ".step" * (row["cadence"] == "step")
        if value is not None:
            own = series[f"{group}/{plain_name(name)}"]
            own.append(Point(len(own), row["step"], value))

    for row in client.pages(f"/v1/runs/{run_id}/metrics", limit=10_000):
        for name in ("task", *COLUMNS):
            add(row, name, row[name])
    for row in client.pages(f"/v1/runs/{run_id}/scalars", limit=10_000):
        add(row, row["name"], row["value"])
    return series


def _hash(text: str, digits: int) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:digits]
