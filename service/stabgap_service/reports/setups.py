"""How a run was trained and evaluated, as its stored spec says. An imported one may say little."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, select

from stabgap.rows import Cadence
from stabgap_service.reports.labels import counted, in_a_row
from stabgap_service.reports.reading import of_runs
from stabgap_service.results.classifiers import Entry, entries
from stabgap_service.tables import runs

_SCENARIOS = {name: f"{name}-incremental" for name in ("class", "task", "domain")}


@dataclass(frozen=True)
class Setup:
    classifiers: list[Entry]
    scenario: str | None
    online: bool
    every_epochs: int | None
    first_steps: int
    every_steps: int
    """Above 0, the step series is whole: it runs through all of training."""
    step_test_per_class: int | None

    @property
    def regime(self) -> str | None:
        """Such as `online class-incremental`."""
        return regime(self.scenario, online=self.online)

    def evaluated(self, cadence: Cadence) -> str | None:
        """When a series has its evaluations."""
        if cadence == "step":
            first = f"after each task's first {counted(self.first_steps, 'update')}"
            if not self.every_steps:
                return first
            every = _every(self.every_steps, "update")
            return f"{first}, then {every}" if self.first_steps and self.every_steps > 1 else every
        if self.online:
            return "at each task's end"
        return _every(self.every_epochs, "epoch") if self.every_epochs else None


def read_setups(conn: Connection, ids: list[int]) -> dict[int, Setup]:
    spec = runs.c.spec
    query = select(runs.c.id, spec["scenario"], spec["training", "online"], spec["evaluation"])
    found: dict[int, Setup] = {}
    distinct: dict[str, Setup] = {}  # a sweep's thousands say the same
    for run, *stated in of_runs(conn, query, runs.c.id, ids):
        if (key := repr(stated)) not in distinct:
            distinct[key] = _setup(*stated)
        found[run] = distinct[key]
    return found


def regime(scenario: str | None, *, online: bool) -> str | None:
    words = ["online"] * online + ([_SCENARIOS.get(scenario, scenario)] if scenario else [])
    return " ".join(words) or None


def regimes(setups: Iterable[Setup]) -> list[str]:
    return list(dict.fromkeys(filter(None, (setup.regime for setup in setups))))


def evaluation_text(setups: Iterable[Setup], cadence: Cadence) -> str | None:
    """Such as `evaluated every update, on up to 50 images a class`."""
    distinct = list(setups)
    if not (times := list(dict.fromkeys(filter(None, (s.evaluated(cadence) for s in distinct))))):
        return None
    text = f"evaluated {' or '.join(times)}"
    sizes = sorted({s.step_test_per_class for s in distinct if s.step_test_per_class})
    if cadence == "step" and sizes:
        text += f", on up to {in_a_row([f'{size:,}' for size in sizes])} images a class"
    return text


def _every(n: int, noun: str) -> str:
    return f"every {noun if n == 1 else counted(n, noun)}"


def _setup(
    scenario: Mapping[str, Any] | None, online: bool | None, evaluation: Mapping[str, Any] | None
) -> Setup:
    stated = evaluation or {}
    return Setup(
        entries(stated.get("classifiers")),
        # Before scenarios had names, there was only this one.
        scenario=None if scenario is None else scenario.get("name", "class"),
        online=bool(online),
        every_epochs=stated.get("every_epochs"),
        first_steps=stated.get("first_steps", 0),
        every_steps=stated.get("every_steps", 0),
        step_test_per_class=stated.get("step_test_per_class"),
    )
