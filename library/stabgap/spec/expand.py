"""Overrides, variants and sweeps: one posted document to its variants' settings."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from pydantic import Field
from typing_extensions import TypedDict

from stabgap.errors import SpecError
from stabgap.spec.base import Section, build
from stabgap.spec.keys import (
    Settings,
    as_mapping,
    as_text,
    flatten,
    overridden,
    tidy_keys,
    without_tuning,
)
from stabgap.spec.parse import Document
from stabgap.spec.sections import Seed
from stabgap.spec.tuning import Tuning, check_range, drawn

MAX_RUNS = 10_000
MAX_STORED = 64 << 20
"""Bytes of JSON in the specs of an experiment's runs, each of which stores its own."""
MAX_LABEL = 500
_PER_EXPERIMENT = ("name", "tags", "seeds", "variants", "tuning")


class Overrides(TypedDict):
    """What sets a variant apart: its label, as data."""

    name: str | None
    """Its key in `variants`."""
    sweep: Settings
    """Its point of the grid, under the keys as stated: one may be a whole section."""
    set: Settings
    """What it states in `variants`."""


@dataclass(frozen=True)
class Variant:
    label: str
    settings: Settings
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


def label_of(name: str, point: Settings) -> str:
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
