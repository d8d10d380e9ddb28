"""The field's standard tables: the published figures of each, and whether ours match them.

A table is a recipe with a file of the same name in `published/`. Each of its cells is a variant.
"""

from functools import cache
from pathlib import Path
from typing import Literal

import yaml
from pydantic import BaseModel, ConfigDict

LEAST_TOLERANCE = 1.5
"""In points. Some published deviations are so small that no other code could be within two."""
_FOLDER = Path(__file__).parent / "published"


class Cell(BaseModel):
    """One published figure, in %."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    method: str
    measure: Literal["acc", "avg_inc_acc"]
    mean: float
    std: float | None = None
    ours: float | None = None
    """The mean that the recipe gave when it was last run, if it ever was."""
    ours_std: float | None = None
    seeds: int | None = None
    note: str | None = None
    """Why ours differs, if it does."""

    def verdict(self, ours: float | None) -> str:
        """Say how a mean of ours, in %, stands to the published one."""
        if ours is None:
            return "not run"
        tolerance = max(2 * (self.std or 0), LEAST_TOLERANCE)
        if abs(ours - self.mean) <= tolerance:
            return "matches"
        return "above" if ours > self.mean else "below"


class PublishedTable(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    title: str
    source: str
    needs: Literal["cpu", "gpu"]
    cells: dict[str, Cell]

    def standing(self, method: str | None = None) -> str | None:
        """Say how many of the cells matched when they were last run, or return None if none was."""
        cells = [cell for cell in self.cells.values() if method in (None, cell.method)]
        verdicts = [cell.verdict(cell.ours) for cell in cells]
        if set(verdicts) <= {"not run"}:
            return None
        unrun = verdicts.count("not run")
        return f"{verdicts.count('matches')} of {len(cells)} match" + (
            f", {unrun} not run" if unrun else ""
        )


@cache
def published_tables() -> dict[str, PublishedTable]:
    files = sorted(_FOLDER.glob("table-*.yaml"))
    return {f.stem: PublishedTable.model_validate(yaml.safe_load(f.read_bytes())) for f in files}


def with_deviation(mean: float | None, std: float | None) -> str:
    if mean is None:
        return ""
    return f"{mean:.2f}" if std is None else f"{mean:.2f} ± {std:.2f}"


@cache
def checked_against(method: str) -> str:
    """Say which outside code or figures a built-in method was compared with."""
    sentences = [_code_checks()[method]] if method in _code_checks() else []
    standings = [
        f"{name} ({standing})"
        for name, table in published_tables().items()
        if (standing := table.standing(method))
    ]
    if standings:
        sentences.append(f"Published figures: {', '.join(standings)}.")
    return " ".join(sentences) or "It has not been checked against outside code or figures."


@cache
def _code_checks() -> dict[str, str]:
    return dict(yaml.safe_load((_FOLDER / "checked.yaml").read_bytes()))
