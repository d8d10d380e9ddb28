"""Variants, sweeps and tuning: from one posted spec to the settings of each of its variants."""

import json
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, islice, product
from typing import Annotated, Any, Self

from pydantic import Field, model_validator
from typing_extensions import TypedDict

from stabgap.errors import SpecError
from stabgap.spec.keys import (
    FlatSpec,
    as_mapping,
    as_text,
    flatten,
    overridden,
    tidy_keys,
    without_tuning,
)
from stabgap.spec.parse import Document
from stabgap.spec.schema import Seed
from stabgap.spec.section import Section, build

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


MAX_RUNS = 10_000
MAX_STORED = 64 << 20
"""Bytes of JSON in the specs of an experiment's runs, each of which stores its own."""
MAX_LABEL = 500
_PER_EXPERIMENT = ("name", "tags", "seeds", "variants", "tuning")


class Overrides(TypedDict):
    """What sets a variant apart: its label, as data."""

    name: str | None
    """Its key in `variants`."""
    sweep: FlatSpec
    """Its point of the grid, under the keys as stated: one may be a whole section."""
    set: FlatSpec
    """What it states in `variants`."""


@dataclass(frozen=True)
class Variant:
    label: str
    settings: FlatSpec
    overrides: Overrides


class _Seeds(Section):
    seeds: list[Seed] = Field(min_length=1, max_length=MAX_RUNS)


def check_seeds(seeds: Any) -> list[int]:
    checked = build(_Seeds, {"seeds": seeds}).seeds
    if len(set(checked)) < len(checked):
        raise SpecError("seeds", "a seed is repeated, which would count one run twice; remove it.")
    return checked


def check_size(runs: int, spec_bytes: int = 0) -> None:
    """Refuse too large an experiment. `spec_bytes` is the sum of `size_of` over its runs' specs."""
    if runs > MAX_RUNS:
        raise SpecError(
            "sweep", f"{runs:,} runs exceed the limit of {MAX_RUNS:,} an experiment; split it up."
        )
    if spec_bytes > MAX_STORED:
        raise SpecError(
            "",
            f"each run stores its own spec, and those of these {runs:,} runs would pass the limit "
            f"of {MAX_STORED >> 20} MiB an experiment; shorten the spec, or split it up.",
        )


def size_of(value: Any) -> int:
    return len(json.dumps(value, separators=(",", ":")))


def tuning_of(document: Document) -> Tuning:
    return build(Tuning, without_tuning(document)[1], "tuning")


def groups_of(variants: Sequence[Overrides]) -> list[str | None]:
    """Return the group in which each of an experiment's variants competes.

    The points of one named variant form a group. With no sweep, all variants form one.
    """
    swept = any(variant["sweep"] for variant in variants)
    return [variant["name"] if swept else None for variant in variants]


def label_of(name: str, point: FlatSpec) -> str:
    """Return the label of a named variant at one point of its sweep."""
    words = [name, *(f"{key}={as_text(value)}" for key, value in point.items())]
    return " ".join(words).strip() or "default"


def expand(document: Document) -> tuple[list[Variant], list[int]]:
    """Return a spec's variants, each with only the settings that the spec states, and its seeds."""
    (top, _), tuning = without_tuning(document), tuning_of(document)
    seeds = check_seeds(top.pop("seeds", [0]))
    shared_grid = _grid(top.pop("sweep", None), "sweep", tuning)
    named = as_mapping(top.pop("variants", None), "variants") or {"": {}}
    base = overridden({}, top)

    plans, runs, spec_bytes, base_bytes = [], 0, 0, size_of(base)
    for name, body in named.items():
        field = f"variants.{name}"
        overrides = tidy_keys(as_mapping(body, field), field)
        grid = _grid(overrides.pop("sweep", None), f"{field}.sweep", tuning)
        grid |= {key: values for key, values in shared_grid.items() if key not in grid}
        if fixed := [key for key in (*overrides, *grid) if key in _PER_EXPERIMENT]:
            raise SpecError(fixed[0], "this key cannot vary by variant; state it once, at the top.")
        plans.append((name, overrides, grid))
        # Checked as the count grows, and before anything is copied for each variant.
        points = tuning.trials if tuning.trials and grid else _points(grid)
        swept = sum(size_of(values) * points // len(values) for values in grid.values())
        runs += len(seeds) * points
        spec_bytes += len(seeds) * (swept + points * (base_bytes + size_of(overrides)))
        check_size(runs, spec_bytes)

    variants: dict[str, Variant] = {}
    for name, overrides, grid in plans:
        unswept = overridden(base, overrides)
        for values in drawn(grid, tuning) if tuning.trials else product(*grid.values()):
            point = dict(zip(grid, values, strict=True))
            label = label_of(name, point)
            if label in variants:
                raise SpecError("sweep", f"the variant {label!r} occurs twice; remove the repeat.")
            if len(label.encode()) > MAX_LABEL:
                raise SpecError("sweep", f"a label passes {MAX_LABEL} bytes; use named variants.")
            settings = overridden(unswept, point)
            stated = Overrides(name=name or None, sweep=point, set=flatten(overrides))
            variants[label] = Variant(label, settings, stated)
    return list(variants.values()), seeds


def _points(grid: Mapping[str, list[Any]]) -> int:
    if sum(len(values) > 1 for values in grid.values()) > 64:  # too many digits to print
        raise SpecError("sweep", f"this grid is far past the limit of {MAX_RUNS:,} runs; cut it.")
    return math.prod(map(len, grid.values()))


def _grid(value: Any, field: str, tuning: Tuning) -> dict[str, Any]:
    grid = tidy_keys(as_mapping(value, field), field)
    for key, values in grid.items():
        if isinstance(values, dict) and {"range", "log_range"} & tidy_keys(values, key).keys():
            grid[key] = tidy_keys(values, key)
            check_range(grid[key], tuning, f"{field}.{key}")
        elif not isinstance(values, list) or not values:
            raise SpecError(
                f"{field}.{key}",
                "a sweep maps dotted keys to lists, as in {training.lr: [0.1, 1]}.",
            )
    return grid
