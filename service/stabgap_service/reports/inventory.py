"""What the runs trained on: classes, counts of images, and what loading the data had to say."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from stabgap.errors import some
from stabgap_service.reports.labels import counted, in_a_row
from stabgap_service.reports.reading import of_runs
from stabgap_service.reports.shapes import DataUsed
from stabgap_service.reports.variants import Variant
from stabgap_service.tables import attempts, run_classes

_MOST_NAMES = 10
_MOST_VARIANTS = 3
_UNKNOWN = "unknown"
"""The data set of an imported run whose spec names none."""


class _Counts(NamedTuple):
    classes: int
    train_images: int | None
    test_images: int | None
    fewest: int | None
    most: int | None
    first_name: str
    last_name: str
    """With `first_name`, it tells most choices of classes from others of the same size."""


class _Data(NamedTuple):
    dataset: str
    split: str
    regime: str | None
    tasks: int | None
    counts: _Counts
    notes: tuple[str, ...]


def data_used(conn: Connection, variants: Sequence[Variant]) -> list[DataUsed]:
    """An entry for each set of variants that agree in all of it."""
    ids = [run for variant in variants for run in variant.succeeded or variant.runs]
    counts, notes = _counts(conn, ids), _notes(conn, ids)
    alike: dict[_Data, dict[int, Variant]] = defaultdict(dict)
    uneven = set()
    for variant in variants:
        if started := [run for run in variant.succeeded or variant.runs if run in counts]:
            said = tuple(dict.fromkeys(note for run in started for note in notes[run]))
            facts = (variant.dataset, variant.split, variant.setup.regime, variant.tasks)
            data = _Data(*facts, counts[started[0]], said)
            alike[data][started[0]] = variant
            uneven |= {data for run in started if counts[run] != data.counts}
    return [
        _entry(conn, data, users, alone=len(alike) == 1, uneven=data in uneven)
        for data, users in alike.items()
    ]


def _entry(
    conn: Connection, data: _Data, users: dict[int, Variant], *, alone: bool, uneven: bool
) -> DataUsed:
    run, counts, labels = next(iter(users)), data.counts, [own.label for own in users.values()]
    query = select(run_classes.c.name).where(run_classes.c.run_id == run)
    names = list(conn.scalars(query.order_by(run_classes.c.label).limit(_MOST_NAMES)))
    more = f" and {counts.classes - len(names):,} more" * (counts.classes > len(names))
    tasks = counted(data.tasks, "task") if data.tasks else None
    setting = ", ".join(
        filter(None, [data.dataset * (data.dataset != _UNKNOWN), data.regime, tasks])
    )
    amounts = [f"{counted(counts.classes, 'class', 'classes')} ({', '.join(names)}{more})"]
    text = ": ".join(filter(None, [setting, in_a_row([*amounts, *_images(counts, data.split)])]))
    text += f". That is run {run}; other seeds have other classes or counts." if uneven else "."
    return {
        "labels": labels,
        "dataset": data.dataset,
        "scenario": users[run].setup.scenario,
        "online": users[run].setup.online,
        "tasks": data.tasks,
        "classes": counts.classes,
        "train_images": counts.train_images,
        "test_images": counts.test_images,
        "notes": list(data.notes),
        "setting": setting,
        "text": text if alone else f"{text} Used by {some(labels, _MOST_VARIANTS)}.",
    }


def _images(counts: _Counts, split: str) -> Iterator[str]:
    if counts.train_images is not None:
        each = " to ".join(f"{n:,}" for n in dict.fromkeys((counts.fewest, counts.most)))
        yield f"{counted(counts.train_images, 'training image')} ({each} a class)"
    if counts.test_images is not None:
        yield counted(counts.test_images, f"{split} image")


def _counts(conn: Connection, ids: list[int]) -> dict[int, _Counts]:
    own = run_classes.c
    sums = (func.count(), func.sum(own.train_images), func.sum(own.test_images))
    ends = (pick(of) for of in (own.train_images, own.name) for pick in (func.min, func.max))
    query = select(own.run_id, *sums, *ends).group_by(own.run_id)
    return {run: _Counts(*rest) for run, *rest in of_runs(conn, query, own.run_id, ids)}


def _notes(conn: Connection, ids: list[int]) -> dict[int, list[str]]:
    found, own = defaultdict[int, list[str]](list), attempts.c
    query = select(own.run_id, own.data_notes).where(own.data_notes.is_not(None))
    for run, notes in of_runs(conn, query.order_by(own.number), own.run_id, ids):
        found[run] += notes
    return found
