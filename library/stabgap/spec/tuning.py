"""The `tuning` section: drawing a sweep's points at random, and when to stop the worse ones."""

import math
import random
from collections.abc import Iterator, Mapping
from itertools import count, islice
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from stabgap.errors import SpecError
from stabgap.spec.base import Section, build

_DRAWS_FOR_EACH = 20


class Tuning(Section):
    trials: int | None = Field(None, ge=1, le=10_000)
    seed: int = Field(0, ge=0)
    halve_after: list[Annotated[int, Field(ge=1, le=1_000_000)]] = Field([], max_length=100)
    keep: float = Field(0.5, gt=0, lt=1)
    classifier: str | None = None

    def next_stop(self, after: int = 0) -> int | None:
        return min((task for task in self.halve_after if task > after), default=None)


_Ends = Annotated[
    list[Annotated[float, Field(ge=-1e15, le=1e15)]], Field(min_length=2, max_length=2)
]


class _Range(Section):
    range: _Ends | None = None
    log_range: _Ends | None = None

    @model_validator(mode="after")
    def _is_one_range(self) -> Self:
        if not (ends := self.range or self.log_range) or (self.range and self.log_range):
            raise ValueError("give a list, {range: [low, high]} or {log_range: [low, high]}.")
        if ends[0] >= ends[1] or (self.log_range and ends[0] <= 0):
            raise ValueError("the first end must be the lower, and above 0 on a log scale.")
        return self


def check_range(stated: Mapping[str, Any], tuning: Tuning, field: str) -> None:
    build(_Range, stated, field)
    if not tuning.trials:
        raise SpecError(field, "a range is drawn from at random; say how often in tuning.trials.")


def drawn(grid: Mapping[str, Any], tuning: Tuning) -> list[tuple[Any, ...]]:
    """Draw `trials` different points, or fewer if the grid has no more.

    Each key has its own stream, so more trials or another key leave the earlier draws as they were.
    """
    assert tuning.trials
    streams = [_values(grid[key], random.Random(f"{tuning.seed} {key}")) for key in grid]
    found: dict[str, tuple[Any, ...]] = {}
    for point in islice(zip(*streams, strict=True), _DRAWS_FOR_EACH * tuning.trials):
        found.setdefault(repr(point), point)
        if len(found) == tuning.trials:
            break
    return list(found.values()) or [()]


def _values(stated: Any, rng: random.Random) -> Iterator[Any]:
    # Only `random()` is promised to be the same in every Python.
    shares = (rng.random() for _ in count())
    if isinstance(stated, list):
        yield from (stated[int(share * len(stated))] for share in shares)
    scale, ends = next((key, pair) for key, pair in stated.items() if pair is not None)
    whole = all(type(end) is int for end in ends)
    low, high = float(ends[0]), float(ends[1]) + whole
    # Few digits make a short label, and a narrow range needs more of them.
    digits = 3 + max(0, int(math.log10(max(abs(low), abs(high)) / (high - low))))
    for share in shares:
        value = low + (high - low) * share if scale == "range" else low * (high / low) ** share
        yield math.floor(value) if whole else min(max(float(f"{value:.{digits}g}"), low), high)
