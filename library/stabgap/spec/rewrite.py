"""A posted document, changed: by `--set`, by added variants, or down to the best."""

from collections.abc import Iterable, Mapping
from typing import Any

from stabgap.errors import SpecError
from stabgap.registry import NAME_FIELDS
from stabgap.spec.expand import Overrides, label_of
from stabgap.spec.keys import (
    KIND_OF,
    FlatSpec,
    as_mapping,
    flatten,
    nest,
    overridden,
    tidy_keys,
    without_tuning,
)
from stabgap.spec.parse import Document, parse_value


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
    pairs: list[tuple[str, Any]] = []
    for assignment in assignments:
        typed, equals, text = assignment.partition("=")
        if not equals:
            raise SpecError("--set", f"{assignment!r} has no value; write key=value.")
        ((key, value),) = tidy_keys({typed: parse_value(text)}, "--set").items()
        # A method or data set goes before the options that were set for it, or it would drop them.
        options = [n for n, (earlier, _) in enumerate(pairs) if earlier.startswith(f"{key}.")]
        pairs.insert(
            options[0] if options and key in ("method", "data") else len(pairs), (key, value)
        )
    for key, value in pairs:
        document = _with_override(document, key, value)
    return document


def _with_override(document: Document, key: str, value: Any) -> Document:
    if key == "seeds":  # the rest stays as typed, by which run folders know their experiment
        return without_seeds(document) | {key: value}
    if key in ("variants", "sweep"):
        return tidy_keys(document, "") | {key: value}
    top, tuning = without_tuning(document)
    if key.partition(".")[0] == "tuning":
        return top | {"tuning": without_tuning({"tuning": tuning} | {key: value})[1]}

    named, shared_grid = as_mapping(top.pop("variants", None), "variants"), top.pop("sweep", None)
    base, override = flatten(top), _Override(key, value)
    variants, unswept = {}, []
    for name, body in named.items():
        field = f"variants.{name}"
        stated = tidy_keys(as_mapping(body, field), field)
        grid = stated.pop("sweep", None)
        unswept.append(overridden(base, stated))
        variants[name] = override.in_variant(stated, unswept[-1])
        if grid:
            variants[name]["sweep"] = override.in_sweep(grid, f"{field}.sweep", unswept[-1:])
    document = nest(overridden(base, {key: value}))
    if variants:
        document["variants"] = variants
    if shared_grid:
        document["sweep"] = override.in_sweep(shared_grid, "sweep", unswept or [base])
    if tuning:
        document["tuning"] = tuning
    return document


class _Override:
    """One `--set`. It takes out of variants and sweeps what would undo it, and nothing else."""

    def __init__(self, key: str, value: Any) -> None:
        self.key, self.value, self.section = key, value, key.partition(".")[0]
        self.settings = flatten({key: value})

    def in_variant(self, stated: Document, before: FlatSpec) -> Document:
        """Return what is left of a variant's body, which gave the settings `before`."""
        undone = self._undone(before)
        kept = {name: item for name, item in stated.items() if name not in undone}
        if self.section in kept:
            kept |= self._rest_of_section(kept.pop(self.section), undone)
        # What is left of the section may still reset it, or name another component.
        return kept | self.settings if self.section in kept else kept

    def in_sweep(self, grid: Any, field: str, variants: list[FlatSpec]) -> Document:
        """Return what is left of a sweep over variants that had these settings."""
        stated, section = tidy_keys(as_mapping(grid, field), field), self.section
        name_key = NAME_FIELDS.get(KIND_OF.get(section, ""))
        choices = [
            {key: item}
            for key, values in stated.items()
            if key in (section, name_key) and isinstance(values, list)
            for item in values
        ]
        # A swept option stays if it was meant for the component that is now set, at any point.
        swept = dict.fromkeys(stated)
        points = [overridden(before, choice) for before in variants for choice in choices or [{}]]
        undone = set.intersection(*(self._undone(swept | point) for point in points))
        kept = {key: values for key, values in stated.items() if key not in undone}
        if not isinstance(bodies := kept.get(section), list):
            return kept

        rests = [
            self._rest_of_section(body, self._undone(overridden(variants[0], {section: body})))
            for body in bodies
        ]
        if not any(rests):
            return {key: values for key, values in kept.items() if key != section}
        left = [(rest or nest(self.settings))[section] for rest in rests]
        kept[section] = list({repr(body): body for body in left}.values())
        return kept | {key: [value] for key, value in self.settings.items()}

    def _undone(self, before: FlatSpec) -> set[str]:
        """Return the keys that this sets, and those of `before` that it displaces."""
        after = overridden(before, {self.key: self.value})
        return self.settings.keys() | (before.keys() - after.keys())

    def _rest_of_section(self, body: Any, undone: set[str]) -> Document:
        """Return `{section: body}` without the undone keys, or `{}` if nothing is left."""
        fields = flatten({self.section: body})
        # A dotted key is put beside the section, where it wins, so the section may keep that one.
        if self.settings and fields.keys().isdisjoint(undone - {self.key}):
            return {self.section: body}
        return nest({key: value for key, value in fields.items() if key not in undone})
