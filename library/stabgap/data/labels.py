"""Labels given as text to numbered classes, and the order of classes."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from stabgap.data.roles import with_test
from stabgap.data.source import Source, Split
from stabgap.errors import DataError, some

Order = Callable[[Collection[str]], list[str]]


class Record(NamedTuple):
    file: str
    label: str
    domain: str = ""


def in_number_order(names: Iterable[str]) -> list[str]:
    """`2` before `10`, and `class_2` before `class_10`."""

    def key(name: str) -> tuple[list[Any], str]:
        parts = re.split("([0-9]{1,30})", name)
        return [int(part) if n % 2 else part for n, part in enumerate(parts)], name

    return sorted(names, key=key)


def in_plain_order(names: Collection[str]) -> list[str]:
    """By value if all are whole numbers, and otherwise by character."""
    numbers = all(re.fullmatch("-?[0-9]{1,30}", name) for name in names)
    return sorted(sorted(names), key=int) if numbers else sorted(names)


def source_of(
    splits: dict[str, list[Record]],
    notes: list[str],
    order: Order = in_plain_order,
    domains: Sequence[str] | None = None,
) -> Source:
    """Images come class by class, as from class folders, so that both give the same run."""
    classes = order({record.label for record in splits["train"]})
    numbers = {name: n for n, name in enumerate(classes)}
    if domains is None:
        domains = sorted({record.domain for own in splits.values() for record in own} - {""})
    places = {name: n for n, name in enumerate(domains)}
    read = {}
    for role, own in with_test(splits).items():
        if unknown := sorted({record.label for record in own} - numbers.keys()):
            raise DataError(
                f"the classes {some(unknown)} are in {role} but not in train; "
                "add training images of them, or remove them."
            )
        own = sorted(own, key=lambda record: numbers[record.label])
        read[role] = Split(
            [record.file for record in own],
            np.array([numbers[record.label] for record in own], np.int64),
            domains=np.array([places[r.domain] for r in own], np.int64) if domains else None,
        )
    return Source(classes, read["train"], read.get("test"), read.get("val"), notes, list(domains))
