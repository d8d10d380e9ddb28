"""Turning a run's rows into named curves, and bringing a tracker's copy of them up to date."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from filelock import FileLock

from stabgap.client import Answer, Client
from stabgap.evaluation.metrics import COLUMNS
from stabgap.spec.keys import flatten

Curve = Sequence[tuple[int, float]]
"""Pairs of update and value. Several points may share an update."""
Curves = Mapping[str, Curve]


class HeldCurve(NamedTuple):
    """What a tracker has of one curve."""

    points: int
    digest: str | None
    """A hash of those points, or None if they cannot be known."""

    @classmethod
    def of(cls, points: Curve) -> "HeldCurve":
        """Describe a curve, in the single precision that every tracker keeps."""
        with np.errstate(over="ignore"):
            content = np.array(points, np.float32).tobytes()
        return cls(len(points), hashlib.sha256(content).hexdigest()[:16])


@dataclass(frozen=True)
class TrackedRun:
    key: str
    """The same at every copy, and unlike that of any other service's run."""
    experiment: str
    name: str
    status: str
    created_at: datetime
    settings: dict[str, Any]


class Tracker(Protocol):
    lock_folder: Path
    """Where the commands that copy to this tracker take turns."""

    def held(self, run: TrackedRun) -> Mapping[str, HeldCurve]:
        """Return what the tracker has of each curve."""

    def add(self, run: TrackedRun, curves: Curves, start: Mapping[str, int]) -> None:
        """Add each curve's points from its `start` on."""

    def remove(self, run: TrackedRun) -> None:
        """Remove the tracker's copy of the run, since no tracker can remove single points."""


def copy(client: Client, experiment: Answer, run_id: int, tracker: Tracker) -> int:
    """Make the tracker's copy of a run equal to the run. Return the number of points sent."""
    title = f"{experiment['name']} ({experiment['id']})"
    tracker.lock_folder.mkdir(parents=True, exist_ok=True)
    with FileLock(tracker.lock_folder / f".stabgap-{_hash(title, 16)}.lock"):
        found = client.run(run_id)
        identity = {"variant": found["variant"], "seed": found["seed"]}
        run = TrackedRun(
            key=_hash(f"{run_id} {found['created_at']}", 16),
            experiment=title,
            name=f"{found['variant']} seed {found['seed']}",
            status=found["status"],
            created_at=datetime.fromisoformat(found["created_at"]),
            settings=flatten(found["spec"]) | identity,
        )
        curves, held = _curves(client, run_id), tracker.held(run)
        if not all(_starts_with(curves.get(name, []), held[name]) for name in held):
            tracker.remove(run)  # a resume has rolled back some of its points
            held = {}
        start = {name: held[name].points if name in held else 0 for name in curves}
        tracker.add(run, curves, start)
    return sum(len(curves[name]) - start[name] for name in curves)


def _starts_with(curve: Curve, held: HeldCurve) -> bool:
    start = HeldCurve.of(curve[: held.points])
    return start.points == held.points and held.digest in (None, start.digest)


@cache  # each point of a curve asks
def plain_name(text: str) -> str:
    """Return a name that every tracker and file system takes, and that no other text gives."""
    plain = re.sub(r"[^A-Za-z0-9_-]+", "_", text)[:60]
    return text if plain == text else f"{plain}-{_hash(text, 4)}"


def _curves(client: Client, run_id: int) -> Curves:
    curves: dict[str, list[tuple[int, float]]] = defaultdict(list)

    def add(row: Answer, group: str, name: str, value: float | None) -> None:
        if value is None:
            return
        if row["cadence"] == "step":
            group += ".step"
        curves[f"{group}/{plain_name(name)}"].append((row["step"], value))

    for row in client.pages(f"/v1/runs/{run_id}/metrics", limit=10_000):
        for name in ("task", *COLUMNS):
            add(row, plain_name(row["classifier"]), name, row[name])
    for row in client.pages(f"/v1/runs/{run_id}/scalars", limit=10_000):
        add(row, plain_name(row["classifier"] or "logged"), row["name"], row["value"])
    for row in client.pages(f"/v1/runs/{run_id}/drop_parts", limit=10_000):
        add(row, f"drop.{row['view']}", row["part"], row["value"])
    return dict(curves)


def _hash(text: str, digits: int) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:digits]
