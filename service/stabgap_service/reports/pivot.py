"""A report's means, arranged by any settings. A cell is one variant, never a mean of several."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from sqlalchemy import Connection, select

from stabgap.errors import SpecError, some, suggest
from stabgap_service.reports.labels import experiment_names, label_variants, plain_numbers
from stabgap_service.reports.measures import measure_named
from stabgap_service.reports.reading import of_runs
from stabgap_service.reports.setups import read_setups
from stabgap_service.reports.shapes import Findings, SummaryRow
from stabgap_service.results.classifiers import shown_names
from stabgap_service.tables import run_params

Value = str | float | None
Place = tuple[Value, ...]
"""A row's or a column's value for each of its keys."""

_OWN_KEYS = ("experiment", "variant", "classifier")
_BARE = {"method": "method.name", "data": "data.name", "scenario": "scenario.name"}
_BARE |= {"model": "model.backbone", "backbone": "model.backbone", "dataset": "data.name"}
_NO_RESULT = ("name", "tags", "priority", "resources", "keep_weights", "analysis")
"""Settings that change no figure, by how their keys start."""
MOST_KEYS, MOST_CELLS = 8, 50_000


@dataclass(frozen=True)
class Axes:
    rows: tuple[str, ...]
    columns: tuple[str, ...]
    measures: tuple[str, ...]

    @classmethod
    def asked(cls, rows: list[str], columns: list[str], metrics: list[str]) -> Self | None:
        """From words that may each hold several, with commas between."""
        down, across, measures = _words(rows), _words(columns), _words(metrics)
        if not (down or across or measures):
            return None
        if not down:
            down = ("classifier",) if across else ("variant", "classifier")
            down = ("variant",) if "classifier" in across else down
        if len(keys := [*down, *across]) > MOST_KEYS:
            raise SpecError("rows", f"a table has at most {MOST_KEYS} keys, not {len(keys)}.")
        if twice := [key for n, key in enumerate(keys) if _stored(key) in map(_stored, keys[:n])]:
            raise SpecError("columns", f"{twice[0]} is named twice; keep one.")
        return cls(down, across, tuple(dict.fromkeys(map(measure_named, measures or ["acc"]))))


@dataclass(frozen=True)
class Pivot:
    axes: Axes
    rows: list[Place]
    columns: list[Place]
    cells: dict[tuple[Place, Place], SummaryRow]
    classifier: str | None
    """The one that every cell is of, unless it is a key."""
    notes: list[str]

    @property
    def summary(self) -> list[SummaryRow]:
        return list(self.cells.values())

    @property
    def measures(self) -> list[str]:
        return list(self.axes.measures)


def pivot_of(conn: Connection, report: Findings, axes: Axes, *, all_classifiers: bool) -> Pivot:
    """Each variant's first classifier stands for it, unless the others are asked for."""
    names = experiment_names(conn, [experiment["id"] for experiment in report["experiments"]])
    firsts = {own.label: own.first_run for own in label_variants(conn, names).values()}
    summary = [row for row in report["summary"] if row["n"]]
    shown = shown_names(row["classifier"] or "" for row in summary)
    keyed = "classifier" in (*axes.rows, *axes.columns)
    if not (keyed or all_classifiers):
        summary = list({row["label"]: row for row in reversed(summary)}.values())[::-1]
    classifiers = list(dict.fromkeys(shown[row["classifier"] or ""] for row in summary))
    if len(classifiers) > 1 and not keyed:
        axes, keyed = replace(axes, rows=(*axes.rows, "classifier")), True
    keys = [*axes.rows, *axes.columns]
    settings = _settings(conn, list(firsts.values()), [k for k in keys if k not in _OWN_KEYS])

    def place(row: SummaryRow, own: Sequence[str]) -> Place:
        stated: dict[str, Value] = {"experiment": names[row["experiment_id"]]}
        stated["classifier"] = shown[row["classifier"] or ""]
        stated["variant"] = row["variant" if "experiment" in keys else "label"]
        return tuple((stated | settings[firsts[row["label"]]]).get(_stored(key)) for key in own)

    rivals: dict[tuple[Place, Place], list[SummaryRow]] = defaultdict(list)
    for row in summary:
        rivals[place(row, axes.rows), place(row, axes.columns)].append(row)
    rows, columns = (_in_order([cell[side] for cell in rivals]) for side in (0, 1))
    if (size := len(rows) * len(columns) * len(axes.measures)) > MOST_CELLS:
        raise SpecError("columns", f"{size:,} cells pass the limit of {MOST_CELLS:,}; use fewer.")
    cells = {cell: _only(conn, own, firsts) for cell, own in rivals.items()}
    others = _differing(conn, [firsts[row["label"]] for row in summary], keys)
    notes = [f"The variants also differ in {some(others)}."] * bool(
        others and "variant" not in keys
    )
    return Pivot(
        axes, rows, columns, cells, None if keyed else next(iter(classifiers), None), notes
    )


def _only(conn: Connection, rivals: list[SummaryRow], firsts: dict[str, int]) -> SummaryRow:
    """The variant that fills a cell."""
    if len(rivals) == 1:
        return rivals[0]
    labels = [row["label"] for row in rivals]
    if differing := _differing(conn, [firsts[label] for label in labels], []):
        fix = f"they differ in {some(differing)}. Add that"
    else:
        fix = "their settings are the same. Add variant or experiment"
    clash = f"{len(labels)} variants fall in one cell ({some(labels, 3)})"
    raise SpecError("rows", f"{clash}; {fix} to the rows or columns.")


def _words(typed: Iterable[str]) -> tuple[str, ...]:
    return tuple(word.strip() for own in typed for word in own.split(",") if word.strip())


def _stored(key: str) -> str:
    return _BARE.get(key, key)


def _settings(conn: Connection, ids: list[int], keys: list[str]) -> dict[int, dict[str, Value]]:
    own, found = run_params.c, defaultdict[int, dict[str, Value]](dict)
    query = select(own.run_id, own.key, own.value, own.number)
    query = query.where(own.key.in_(list(map(_stored, keys))))
    for run, key, text, number in of_runs(conn, query, own.run_id, ids):
        found[run][key] = text if number is None else plain_numbers(number)
    for run, setup in read_setups(conn, ids).items():  # a run of an early release names none
        found[run] |= {"scenario.name": setup.scenario} if setup.scenario else {}
    for key in keys:
        if not any(_stored(key) in stated for stated in found.values()):
            known = {name for (name,) in of_runs(conn, select(own.key).distinct(), own.run_id, ids)}
            fix = suggest(_stored(key), {*known, *_OWN_KEYS})
            raise SpecError("rows", f"no variant has the setting {key!r}; {fix}")
    return found


def _differing(conn: Connection, ids: list[int], keys: list[str]) -> list[str]:
    """The settings that have several values among these runs, apart from the keys."""
    own, values = run_params.c, defaultdict(set)
    query = select(own.key, own.value, own.number).distinct()
    for key, text, number in of_runs(conn, query, own.run_id, ids):
        values[key].add(text if number is None else number)
    named = set(map(_stored, keys))
    return sorted(
        key
        for key, found in values.items()
        if len(found) > 1 and key not in named and not key.startswith(_NO_RESULT)
    )


def _in_order(places: list[Place]) -> list[Place]:
    """Numbers rise; words stay in the order of the variants."""
    met = [list(dict.fromkeys(values)) for values in zip(*places, strict=True)]
    ranks = [{value: n for n, value in enumerate(values)} for values in met]

    def rank(place: Place) -> list[tuple[bool, float]]:
        return [
            (False, value) if isinstance(value, int | float) else (True, order[value])
            for value, order in zip(place, ranks, strict=True)
        ]

    return sorted(dict.fromkeys(places), key=rank)
