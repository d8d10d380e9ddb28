"""What reports and figures call experiments, variants and settings' values."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from sqlalchemy import Connection, func, select

from stabgap.errors import SpecError, suggest
from stabgap.spec.expand import Overrides, expand
from stabgap.spec.keys import as_text
from stabgap_service.reports.reading import of_runs
from stabgap_service.store import experiments
from stabgap_service.tables import runs

VariantKey = tuple[int, str]
"""An experiment's id, and the variant as its runs store it."""
_EXACT = 2**53


class Labelled(NamedTuple):
    label: str
    first_run: int
    """It stands for the variant, whose runs share their settings."""
    overrides: Overrides


def experiment_names(conn: Connection, ids: Sequence[int]) -> dict[int, str]:
    """Names that tell the experiments apart."""
    names = {number: experiments.require(conn, number)["name"] for number in ids}
    if len(set(names.values())) < len(names):
        return {number: f"{name} #{number}" for number, name in names.items()}
    return names


def label_variants(conn: Connection, names: Mapping[int, str]) -> dict[VariantKey, Labelled]:
    """Those of the named experiments, in order."""
    key, places = (runs.c.experiment_id, runs.c.variant), {n: at for at, n in enumerate(names)}
    firsts = select(func.min(runs.c.id)).where(runs.c.experiment_id.in_(names)).group_by(*key)
    query = select(runs.c.id, *key, runs.c.overrides)
    rows = list(of_runs(conn, query, runs.c.id, list(conn.scalars(firsts))))
    rows.sort(key=lambda row: (places[row.experiment_id], row.id))
    older = {row.experiment_id for row in rows if row.overrides is None}
    posted = {number: _as_posted(conn, number) for number in older}
    found = {}
    for run, number, variant, stored in rows:
        own = stored or posted[number].get(variant) or Overrides(name=variant, sweep={}, set={})
        exact = all(as_text(value) == value_text(value) for value in own["sweep"].values())
        label = variant if exact else swept_label(own["name"], own["sweep"])
        found[number, variant] = Labelled(variant_label(names, number, label), run, own)
    uses = Counter(own.label for own in found.values())  # a sweep may hold both 16 and 16.0
    return {
        key: own._replace(label=variant_label(names, *key)) if uses[own.label] > 1 else own
        for key, own in found.items()
    }


def picked(variants: Sequence[tuple[str, str]], asked: Sequence[str]) -> set[str]:
    """Of variants as (label, stored name), the labels that `asked` names; all, if it is empty."""
    known = {name for names in variants for name in names}
    if unknown := [name for name in asked if name not in known]:
        raise SpecError("variant", f"no variant is {unknown[0]!r}; {suggest(unknown[0], known)}")
    return {label for label, name in variants if not asked or label in asked or name in asked}


def variant_label(names: Mapping[int, str], experiment_id: int, variant: str) -> str:
    if len(names) == 1:
        return variant
    return names[experiment_id] + ("" if variant == "default" else f" / {variant}")


def swept_label(name: str | None, point: Mapping[str, Any]) -> str:
    words = [name or "", *(f"{key}={value_text(value)}" for key, value in point.items())]
    return " ".join(words).strip() or "default"


def value_text(value: Any) -> str:
    """16.0 reads as 16 does, since a spec takes either for the same setting."""
    return as_text(plain_numbers(value))


def plain_numbers(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(plain_numbers, value))
    if isinstance(value, dict):
        return {key: plain_numbers(own) for key, own in value.items()}
    whole = isinstance(value, float) and value.is_integer() and abs(value) < _EXACT
    return int(value) if whole else value


def in_a_row(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else words[0]


def counted(n: int, noun: str, plural: str = "") -> str:
    return f"{n:,} {noun if n == 1 else plural or f'{noun}s'}"


def _as_posted(conn: Connection, experiment_id: int) -> dict[str, Overrides]:
    """For runs stored without their overrides. `run_params` cannot say which keys were swept."""
    with suppress(SpecError):  # an imported experiment's spec need not be a whole one
        variants, _ = expand(experiments.require(conn, experiment_id)["spec"])
        return {variant.label: variant.overrides for variant in variants}
    return {}
