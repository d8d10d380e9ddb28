"""A report's lines on the data: classes, counts of examples, and what was found on reading them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from stabgap.errors import some
from stabgap_service.results.labels import counted, in_a_row
from stabgap_service.results.reading import of_runs
from stabgap_service.results.shapes import DataUsed
from stabgap_service.results.variants import Cohort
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
    regime: str
    tasks: int | None
    counts: _Counts
    notes: tuple[str, ...]
    group: int


def data_used(conn: Connection, cohorts: Sequence[Cohort]) -> list[DataUsed]:
    """Return an entry for each set of cohorts that agree in all of it."""
    runs = [[run.id for run in cohort.succeeded or cohort.runs] for cohort in cohorts]
    every = [run for ids in runs for run in ids]
    counts, notes = _counts(conn, every), _notes(conn, every)
    alike: dict[_Data, dict[int, Cohort]] = defaultdict(dict)
    uneven = set()
    for cohort, ids in zip(cohorts, runs, strict=True):
        if started := [run for run in ids if run in counts]:
            said = tuple(dict.fromkeys(note for run in started for note in notes[run]))
            facts = (cohort.first.dataset, cohort.first.split, cohort.setup.regime, cohort.tasks)
            data = _Data(*facts, counts[started[0]], said, cohort.data_group)
            alike[data][started[0]] = cohort
            if any(counts[run] != data.counts for run in started):
                uneven.add(data)
    return [
        _entry(conn, data, users, alone=len(alike) == 1, uneven=data in uneven)
        for data, users in alike.items()
    ]


def _entry(
    conn: Connection, data: _Data, users: dict[int, Cohort], *, alone: bool, uneven: bool
) -> DataUsed:
    run, counts = next(iter(users)), data.counts
    labels = [cohort.label for cohort in users.values()]
    query = select(run_classes.c.name).where(run_classes.c.run_id == run)
    names = list(conn.scalars(query.order_by(run_classes.c.label).limit(_MOST_NAMES)))
    more = f" and {counts.classes - len(names):,} more" if counts.classes > len(names) else ""
    dataset = None if data.dataset == _UNKNOWN else data.dataset
    tasks = counted(data.tasks, "task") if data.tasks else None
    setting = ", ".join(filter(None, [dataset, data.regime, tasks]))
    amounts = [f"{counted(counts.classes, 'class', 'classes')} ({', '.join(names)}{more})"]
    totals = in_a_row([*amounts, *_examples(counts, data.split, users[run].setup.noun)])
    if users[run].setup.settings.get("scenario.stop_after_task"):
        text = f"{setting}, where the run stops. All tasks, later ones included, have {totals}"
    else:
        text = ": ".join(filter(None, [setting, totals]))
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


def _examples(counts: _Counts, split: str, noun: str) -> Iterator[str]:
    if counts.train_images is not None:
        each = " to ".join(f"{n:,}" for n in dict.fromkeys((counts.fewest, counts.most)))
        yield f"{counted(counts.train_images, f'training {noun}')} ({each} a class)"
    if counts.test_images is not None:
        yield counted(counts.test_images, f"{split} {noun}")


def _counts(conn: Connection, ids: list[int]) -> dict[int, _Counts]:
    row = run_classes.c
    sums = (func.count(), func.sum(row.train_images), func.sum(row.test_images))
    ends = (pick(of) for of in (row.train_images, row.name) for pick in (func.min, func.max))
    query = select(row.run_id, *sums, *ends).group_by(row.run_id)
    return {run: _Counts(*rest) for run, *rest in of_runs(conn, query, row.run_id, ids)}


def _notes(conn: Connection, ids: list[int]) -> dict[int, list[str]]:
    found, row = defaultdict[int, list[str]](list), attempts.c
    query = select(row.run_id, row.data_notes).where(row.data_notes.is_not(None))
    for run, notes in of_runs(conn, query.order_by(row.number), row.run_id, ids):
        found[run] += notes
    return found
