"""The words that reports and figures use for variants, values and lists."""

from collections.abc import Mapping, Sequence
from typing import Any

from stabgap.errors import some
from stabgap.spec.keys import as_text

_LARGEST_EXACT = 2**53
MOST_NAMED = 4
"""In one sentence."""


def variant_label(experiments: Mapping[int, str], experiment_id: int, variant: str) -> str:
    """Put the experiment's name before the variant's, if several experiments are shown."""
    if len(experiments) == 1:
        return variant
    name = experiments[experiment_id]
    return name if variant == "default" else f"{name} / {variant}"


def swept_label(name: str | None, point: Mapping[str, Any]) -> str:
    words = [name or "", *(f"{key}={value_text(value)}" for key, value in point.items())]
    return " ".join(words).strip() or "default"


def qualified(label: str, qualifier: str) -> str:
    """Add what sets some of a variant's runs apart from the rest, as in `lwf (tasks=2)`."""
    if not qualifier:
        return label
    return qualifier if label == "default" else f"{label} ({qualifier})"


def value_text(value: Any) -> str:
    """Show a setting's value. 16.0 reads as 16, since a spec takes either for the same thing."""
    return as_text(plain_numbers(value))


def plain_numbers(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(plain_numbers, value))
    if isinstance(value, dict):
        return {key: plain_numbers(item) for key, item in value.items()}
    whole = isinstance(value, float) and value.is_integer() and abs(value) < _LARGEST_EXACT
    return int(value) if whole else value


def in_a_row(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else words[0]


def few(words: Sequence[str]) -> str:
    return some(words, MOST_NAMED - 1) if len(words) > MOST_NAMED else in_a_row(words)


def counted(n: int, noun: str, plural: str = "") -> str:
    return f"{n:,} {noun if n == 1 else plural or f'{noun}s'}"
