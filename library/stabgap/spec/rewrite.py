"""A posted document, changed: by `--set`, by added variants, or down to the best."""

from collections.abc import Iterable, Mapping
from typing import Any

from stabgap.errors import SpecError
from stabgap.spec.expand import Overrides
from stabgap.spec.keys import as_mapping, nest, overridden, tidy_keys, without_tuning
from stabgap.spec.parse import Document, parse_value


def with_variants(document: Document, added: Mapping[str, Any] | None) -> Document:
    """As if these had stood in its `variants` too."""
    if not added:
        return document
    top = tidy_keys(document, "")
    return top | {"variants": {**(top.get("variants") or {"": {}}), **added}}


def narrowed(document: Document, chosen: Iterable[Overrides]) -> Document:
    """With only these variants, at most one of each name, and no tuning."""
    top, _ = without_tuning(document)
    named, variants = top.get("variants") or {}, {}
    for own in chosen:
        body = tidy_keys(named.get(name := own["name"] or "") or {}, "variants")
        variants[name] = body | {"sweep": {key: [value] for key, value in own["sweep"].items()}}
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
        document = nest(overridden(overridden({}, top), {key: value}))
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
    stated = tidy_keys(as_mapping(overrides, field), field)
    kept = {k: v for k, v in stated.items() if k != key and not k.startswith(f"{key}.")}
    if key.partition(".")[0] in kept:  # it replaces the key's whole section
        kept[key] = value
    if "sweep" in kept:
        kept["sweep"] = _yielding(kept["sweep"], f"{field}.sweep", key, [value])
    return kept
