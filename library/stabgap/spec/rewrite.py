"""A posted document, changed: by `--set`, by added variants, or down to the best."""

from collections.abc import Iterable, Mapping
from typing import Any

from stabgap import registry
from stabgap.errors import SpecError
from stabgap.spec.expand import Overrides, label_of
from stabgap.spec.keys import (
    Settings,
    as_mapping,
    flatten,
    nest,
    overridden,
    tidy_keys,
    without_tuning,
)
from stabgap.spec.parse import Document, parse_value
from stabgap.spec.schema import SECTIONS


def with_variants(document: Document, added: Mapping[str, Any] | None) -> Document:
    """Return the spec as if these had stood in its `variants` too."""
    if not added:
        return document
    top = tidy_keys(document, "")
    return top | {"variants": {**(top.get("variants") or {"": {}}), **added}}


def narrowed(document: Document, chosen: Iterable[Overrides]) -> Document:
    """Return the spec with only these variants, at most one of each name, and with no tuning."""
    top, _ = without_tuning(document)
    named, variants = top.get("variants") or {}, {}
    for variant in chosen:
        name, point = variant["name"] or "", variant["sweep"]
        if name not in named and (label := label_of(name, point)) in named:
            name, point = label, {}  # the sweep has been written out as variants
        body = tidy_keys(named.get(name) or {}, "variants")
        variants[name] = body | {"sweep": {key: [value] for key, value in point.items()}}
    return {key: value for key, value in top.items() if key != "sweep"} | {"variants": variants}


def without_seeds(document: Document) -> Document:
    return {k: v for k, v in document.items() if k.strip().lower() not in ("seed", "seeds")}


def with_overrides(document: Document, assignments: Iterable[str]) -> Document:
    """Apply `key=value` words from the command line. They win over variants and sweeps too."""
    for assignment in assignments:
        typed, equals, text = assignment.partition("=")
        if not equals:
            raise SpecError("--set", f"{assignment!r} has no value; write key=value.")
        ((key, value),) = tidy_keys({typed: parse_value(text)}, "--set").items()
        if key == "seeds":  # the rest stays as typed, by which run folders know their experiment
            document = without_seeds(document) | {key: value}
            continue
        top, tuning = without_tuning(document)
        if key.partition(".")[0] == "tuning":
            document = top | {"tuning": without_tuning({"tuning": tuning} | {key: value})[1]}
            continue
        if key in ("variants", "sweep"):
            document = tidy_keys(document, "") | {key: value}
            continue
        named, grid = as_mapping(top.pop("variants", None), "variants"), top.pop("sweep", None)
        base = flatten(top)
        document = nest(overridden(base, {key: value}))
        if named:
            document["variants"] = {
                name: _yielding_variant(body, f"variants.{name}", base, key, value)
                for name, body in named.items()
            }
        if grid:
            document["sweep"] = _yielding_grid(grid, "sweep", base, key, value)
        if tuning:
            document["tuning"] = tuning
    return document


def _yielding_variant(body: Any, field: str, base: Settings, key: str, value: Any) -> Document:
    """Return a variant's body, changed so that it does not undo the setting of `key`."""
    stated = tidy_keys(as_mapping(body, field), field)
    grid = stated.pop("sweep", None)
    before, changed = overridden(base, stated), flatten({key: value})
    undone = changed.keys() | (before.keys() - overridden(before, {key: value}).keys())
    kept = {name: item for name, item in stated.items() if name not in undone}
    section = key.partition(".")[0]
    if key in SECTIONS and kept.get(section):
        rest = {k: v for k, v in flatten({section: kept.pop(section)}).items() if k not in undone}
        kept |= nest(rest)
    if section in kept:  # it may reset the section, or name another component
        kept |= changed
    if grid:
        kept["sweep"] = _yielding_grid(grid, f"{field}.sweep", before, key, value)
    return kept


def _yielding_grid(grid: Any, field: str, base: Settings, key: str, value: Any) -> Document:
    """Return a sweep, changed so that it does not undo the setting of `key`."""
    stated = tidy_keys(as_mapping(grid, field), field)
    before, changed = dict.fromkeys(stated) | base, flatten({key: value})
    undone = changed.keys() | (before.keys() - overridden(before, {key: value}).keys())
    if key in SECTIONS and (not changed or changed.keys() & registry.NAME_FIELDS.values()):
        undone.add(key)
    kept = {name: values for name, values in stated.items() if name not in undone}
    if key.partition(".")[0] in kept:  # a swept section may state the key too
        kept |= {name: [item] for name, item in changed.items()}
    return kept
