"""Overrides, variants and sweeps: one posted document to its variants' settings."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal

from pydantic import Field
from typing_extensions import TypedDict

from stabgap.errors import SpecError, some, suggest
from stabgap.spec.base import Section, build
from stabgap.spec.parse import Document, parse_value
from stabgap.spec.sections import SECTIONS, RunSpec, Seed
from stabgap.spec.tuning import Tuning, check_range, drawn

MAX_RUNS = 10_000
MAX_STORED = 64 << 20
"""Bytes of JSON in the specs of an experiment's runs, each of which stores its own."""
MAX_LABEL = 500
MEMORY_SIZES = ("memory.total", "memory.per_class")
_BARE_NAME = {"data": "name", "scenario": "name", "method": "name", "model": "backbone"}
_PER_EXPERIMENT = ("name", "tags", "seeds", "variants", "tuning")

Settings = dict[str, Any]
"""Dotted keys, such as `training.lr`, to their values."""


class Overrides(TypedDict):
    """What sets a variant apart: its label, as data."""

    name: str | None
    """Its key in `variants`."""
    sweep: Settings
    """Its point of the grid, under the keys as stated: one may be a whole section."""
    set: Settings
    """What it states in `variants`."""


class SpecWarning(TypedDict):
    """Something that a spec may do, and that its author may not have meant."""

    code: Literal["section_replaced"]
    field: str
    keys: list[str]
    """The dotted keys that went back to their defaults."""
    message: str


@dataclass(frozen=True)
class Variant:
    label: str
    settings: Settings
    overrides: Overrides
    warnings: tuple[SpecWarning, ...]


class _Seeds(Section):
    seeds: list[Seed] = Field(min_length=1, max_length=MAX_RUNS)


def check_seeds(seeds: Any) -> list[int]:
    checked = build(_Seeds, {"seeds": seeds}).seeds
    if len(set(checked)) < len(checked):
        raise SpecError("seeds", "a seed is repeated, which would count one run twice; remove it.")
    return checked


def check_size(runs: int, spec_bytes: int = 0) -> None:
    """`spec_bytes` is the sum of `size_of` over the runs' specs."""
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


def _without_tuning(document: Document) -> tuple[Document, Document]:
    """The rest, and what it states of `tuning`, which is the experiment's and no run's."""
    top = tidy_keys(document, "")
    stated = tidy_keys(_mapping(top.pop("tuning", None), "tuning"), "tuning")
    dotted = [key for key in top if key.startswith("tuning.")]
    return top, stated | {key.removeprefix("tuning."): top.pop(key) for key in dotted}


def tuning_of(document: Document) -> Tuning:
    return build(Tuning, _without_tuning(document)[1], "tuning")


def groups_of(variants: Sequence[Overrides]) -> list[str | None]:
    """Who competes with whom: a named variant's points, or with no sweep all the variants."""
    swept = any(own["sweep"] for own in variants)
    return [own["name"] if swept else None for own in variants]


def with_variants(document: Document, added: Mapping[str, Any] | None) -> Document:
    """As if these had stood in its `variants` too."""
    if not added:
        return document
    top = tidy_keys(document, "")
    return top | {"variants": {**(top.get("variants") or {"": {}}), **added}}


def narrowed(document: Document, chosen: Iterable[Overrides]) -> Document:
    """With only these variants, at most one of each name, and no tuning."""
    top, _ = _without_tuning(document)
    named, variants = top.get("variants") or {}, {}
    for own in chosen:
        body = tidy_keys(named.get(name := own["name"] or "") or {}, "variants")
        variants[name] = body | {"sweep": {key: [value] for key, value in own["sweep"].items()}}
    return {key: value for key, value in top.items() if key != "sweep"} | {"variants": variants}


def expand(document: Document) -> tuple[list[Variant], list[int]]:
    """The variants, each with only what the spec states, and the seeds."""
    (top, _), tuning = _without_tuning(document), tuning_of(document)
    seeds = check_seeds(top.pop("seeds", [0]))
    shared_grid = _grid(top.pop("sweep", None), "sweep", tuning)
    named = _mapping(top.pop("variants", None), "variants") or {"": {}}
    base = _override({}, top)

    plans, runs, spec_bytes, base_bytes = [], 0, 0, size_of(base)
    for name, body in named.items():
        field = f"variants.{name}"
        overrides = tidy_keys(_mapping(body, field), field)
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
        unswept = _override(base, overrides)
        for values in drawn(grid, tuning) if tuning.trials else product(*grid.values()):
            point = dict(zip(grid, values, strict=True))
            words = [name, *(f"{key}={as_text(value)}" for key, value in point.items())]
            label = " ".join(words).strip() or "default"
            if label in variants:
                raise SpecError("sweep", f"the variant {label!r} occurs twice; remove the repeat.")
            if len(label.encode()) > MAX_LABEL:
                raise SpecError("sweep", f"a label passes {MAX_LABEL} bytes; use named variants.")
            settings = _override(unswept, point)
            stated = Overrides(name=name or None, sweep=point, set=flatten(overrides))
            warnings = (
                *_lost_keys(f"variants.{name}", overrides, base, settings),
                *_lost_keys("sweep", point, unswept, settings),
            )
            variants[label] = Variant(label, settings, stated, warnings)
    return list(variants.values()), seeds


def spec_warnings(document: Document) -> list[SpecWarning]:
    """The warnings of all its variants, each once."""
    found = (warning for variant in expand(document)[0] for warning in variant.warnings)
    return list({(w["field"], *w["keys"]): w for w in found}.values())


def with_overrides(document: Document, assignments: Iterable[str]) -> Document:
    """Apply `key=value` words from the command line. They win over variants and sweeps too."""
    for assignment in assignments:
        typed, equals, text = assignment.partition("=")
        if not equals:
            raise SpecError("--set", f"{assignment!r} has no value; write key=value.")
        ((key, value),) = tidy_keys({typed: parse_value(text)}, "--set").items()
        top, tuning = _without_tuning(document)
        if key.partition(".")[0] == "tuning":
            document = top | {"tuning": _without_tuning({"tuning": tuning} | {key: value})[1]}
            continue
        if key in ("variants", "sweep"):
            document = tidy_keys(document, "") | {key: value}
            continue
        named, grid = _mapping(top.pop("variants", None), "variants"), top.pop("sweep", None)
        document = nest(_override(_override({}, top), {key: value}))
        if named:
            document["variants"] = {
                name: _yielding(body, f"variants.{name}", key, value)
                for name, body in named.items()
            }
        if grid:
            document["sweep"] = _yielding(grid, "sweep", key, [value])
        if tuning:
            document["tuning"] = tuning
    return document


def _yielding(overrides: Any, field: str, key: str, value: Any) -> dict[str, Any]:
    """A variant or grid, changed so that it no longer undoes the setting of `key`."""
    stated = tidy_keys(_mapping(overrides, field), field)
    kept = {k: v for k, v in stated.items() if k != key and not k.startswith(f"{key}.")}
    if key.partition(".")[0] in kept:  # it replaces the key's whole section
        kept[key] = value
    if "sweep" in kept:
        kept["sweep"] = _yielding(kept["sweep"], f"{field}.sweep", key, [value])
    return kept


def nest(settings: Settings) -> Document:
    document: Document = {}
    for key, value in settings.items():
        section, dot, name = key.partition(".")
        if dot:
            document.setdefault(section, {})[name] = value
        else:
            document[key] = value
    return document


def flatten(document: Document) -> Settings:
    return _override({}, document)


def as_text(value: Any) -> str:
    """A value as labels and `run_params` show it."""
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _override(base: Settings, changes: Mapping[str, Any]) -> Settings:
    replaced = tuple(f"{key}." for key in changes if key in SECTIONS)
    settings = {key: value for key, value in base.items() if not key.startswith(replaced)}
    # Sections first, so that a dotted key beside its section wins.
    for key, value in sorted(changes.items(), key=lambda change: "." in change[0]):
        section, dot, _ = key.partition(".")
        if section not in RunSpec.model_fields or (dot and section not in SECTIONS):
            raise SpecError(key, f"unknown key; {_nearest(key)}")
        if key not in SECTIONS:
            settings[key] = value
            continue
        if isinstance(value, str) and key in _BARE_NAME:
            value = {_BARE_NAME[key]: value}
        settings |= {f"{key}.{k}": v for k, v in tidy_keys(_mapping(value, key), key).items()}
    return settings


def _points(grid: Mapping[str, list[Any]]) -> int:
    if sum(len(values) > 1 for values in grid.values()) > 64:  # too many digits to print
        raise SpecError("sweep", f"this grid is far past the limit of {MAX_RUNS:,} runs; cut it.")
    return math.prod(map(len, grid.values()))


def _lost_keys(
    field: str, changes: Mapping[str, Any], before: Settings, after: Settings
) -> Iterator[SpecWarning]:
    for section in (key for key in changes if key in SECTIONS):
        lost = [key for key in before if key.startswith(f"{section}.") and key not in after]
        if any(key in after for key in MEMORY_SIZES):  # to give one size is to drop the other
            lost = [key for key in lost if key not in MEMORY_SIZES]
        given = flatten({section: changes[section]})
        if lost and given:
            dotted = some(f"{key}: {as_text(value)[:60]}" for key, value in given.items())
            fix = "sweep over " + some(given) if field == "sweep" else f"write {dotted}"
            message = (
                f"this replaces the whole of `{section}`, so these go back to their defaults: "
                f"{some(lost)}. To keep them, {fix}."
            )
            yield SpecWarning(
                code="section_replaced", field=f"{field}.{section}", keys=lost, message=message
            )


def _nearest(key: str) -> str:
    for section, model in SECTIONS.items():
        if key in model.model_fields:
            return f"did you mean {section}.{key}?"
    return suggest(key.partition(".")[0], [*RunSpec.model_fields, "variants", "sweep", "tuning"])


def tidy_keys(mapping: Mapping[str, Any], field: str) -> dict[str, Any]:
    """The keys as fields are spelt. `field` says where the mapping stands."""
    tidy: dict[str, Any] = {}
    for typed, value in mapping.items():
        key = str(typed).strip().lower().replace("-", "_").replace(" ", "_")
        has_own_seed = field.partition(".")[0] in (*SECTIONS, "tuning")
        key = "seeds" if key == "seed" and not has_own_seed else key
        if key in tidy:
            raise SpecError(f"{field}.{key}".lstrip("."), "this key is repeated; keep one.")
        tidy[key] = value
    return tidy


def _mapping(value: Any, field: str) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise SpecError(field, f"{as_text(value)[:60]} is not a mapping; write {{key: value}}.")
    return value or {}


def _grid(value: Any, field: str, tuning: Tuning) -> dict[str, Any]:
    grid = tidy_keys(_mapping(value, field), field)
    for key, values in grid.items():
        if isinstance(values, dict) and {"range", "log_range"} & tidy_keys(values, key).keys():
            check_range(own := tidy_keys(values, key), tuning, f"{field}.{key}")
            grid[key] = own
        elif not isinstance(values, list) or not values:
            raise SpecError(
                f"{field}.{key}",
                "a sweep maps dotted keys to lists, as in {training.lr: [0.1, 1]}.",
            )
    return grid
