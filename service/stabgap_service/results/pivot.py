"""A report's means, arranged by any settings. A cell is one cohort, never a mean of several."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple, Self

from sqlalchemy import Connection

from stabgap.errors import SpecError, some, suggest
from stabgap_service.results import tables
from stabgap_service.results.conditions import DERIVED
from stabgap_service.results.labels import in_a_row, plain_numbers, qualified, value_text
from stabgap_service.results.measures import described, headings, spread
from stabgap_service.results.reading import SettingValue, read_settings, setting_values
from stabgap_service.results.shapes import (
    HeadingSpan,
    NumberTable,
    SummaryRow,
    TextTable,
    spread_of,
)
from stabgap_service.results.tables import Findings, Layout

_Place = tuple[SettingValue, ...]
"""A row's or a column's value for each of its keys."""

_OTHER_KEYS = ("experiment", "variant", "classifier", "conditions", "evaluated")
"""The keys that are no settings."""
_SHORT = {"method": "method.name", "data": "data.name", "scenario": "scenario.name"}
_SHORT |= {"model": "model.backbone", "backbone": "model.backbone", "dataset": "data.name"}
_NO_RESULT = ("name", "tags", "priority", "resources", "keep_weights", "analysis", *DERIVED)
"""Settings that change no figure, by how their keys start."""
_BOLD = "Bold leads the comparable rows of its column by more than both standard deviations."
MOST_KEYS, MOST_CELLS = 8, 50_000


@dataclass(frozen=True)
class Axes:
    rows: tuple[str, ...]
    columns: tuple[str, ...]
    measures: tuple[str, ...]
    """As they were typed, until a report has found their names. None means ACC."""

    @classmethod
    def asked(cls, rows: list[str], columns: list[str], metrics: list[str]) -> Self | None:
        """Read the options, each of which may hold several names with commas between."""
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
        return cls(down, across, measures)

    @property
    def keys(self) -> tuple[str, ...]:
        return (*self.rows, *self.columns)


class _Figures(NamedTuple):
    """One column of figures. Its cells, and those that are bold, go by the row's number."""

    place: _Place
    measure: str
    cells: dict[int, SummaryRow]
    best: list[int]


def pivot_of(
    conn: Connection, findings: Findings, axes: Axes, experiments: Mapping[int, str]
) -> Layout:
    """Arrange a report's rows. Unless classifiers were chosen, the deciding one is shown."""
    cohorts, summary = findings.cohorts, findings.done
    if not (findings.chosen or "classifier" in axes.keys):
        summary = findings.deciding
    firsts = {row["label"]: cohorts[row["label"]].first.id for row in summary}
    settings = _settings(conn, findings, firsts, [k for k in axes.keys if k not in _OTHER_KEYS])
    row_facts = []
    for row in summary:
        cohort = cohorts[row["label"]]
        name = qualified(cohort.origin.name, cohort.qualifier)
        cadences = dict.fromkeys(cohort.cadence_of(described(name)) for name in axes.measures)
        row_facts.append(
            {
                "experiment": experiments[row["experiment_id"]],
                "variant": name if "experiment" in axes.keys else cohort.label,
                "classifier": findings.names[row["classifier"]],
                "conditions": cohort.qualifier or None,
                "evaluated": "; ".join(filter(None, cadences)).replace("evaluated ", ""),
                **settings[cohort.first.id],
            }
        )
    # What must never be hidden becomes a key of the rows.
    for key in ("conditions", "evaluated", "classifier"):
        said = key in axes.keys or (key == "conditions" and "variant" in axes.keys)
        if not said and len({facts[key] for facts in row_facts}) > 1:
            axes = replace(axes, rows=(*axes.rows, key))
    rivals: dict[tuple[_Place, _Place], list[SummaryRow]] = defaultdict(list)
    for row, facts in zip(summary, row_facts, strict=True):
        place = tuple(facts.get(_stored(key)) for key in axes.keys)
        rivals[place[: len(axes.rows)], place[len(axes.rows) :]].append(row)
    rows, places = (_in_order([cell[side] for cell in rivals]) for side in (0, 1))
    if (size := len(rows) * len(places) * len(axes.measures)) > MOST_CELLS:
        raise SpecError("columns", f"{size:,} cells pass the limit of {MOST_CELLS:,}; use fewer.")
    cells = {cell: _only(conn, found, firsts) for cell, found in rivals.items()}
    notes = tables.notes_on(axes.measures)
    if "variant" not in axes.keys and (others := _differing(conn, firsts.values(), axes.keys)):
        notes.append(f"The variants also differ in {some(others)}.")
    columns = []
    for place, measure in product(places, axes.measures):
        found = {n: cells[row, place] for n, row in enumerate(rows) if (row, place) in cells}
        columns.append(_Figures(place, measure, found, tables.leaders(findings, found, measure)))
    table = _text_table(findings, axes, rows, columns, list(cells.values()))
    return Layout(
        [table],
        notes,
        tables.doubts(findings, summary, axes.measures),
        _number_table(axes, rows, columns),
    )


def _text_table(
    findings: Findings,
    axes: Axes,
    rows: list[_Place],
    columns: list[_Figures],
    summary: list[SummaryRow],
) -> TextTable:
    seeds = max((row["n"] for row in summary), default=0)
    lines = []
    for number, (place, above) in enumerate(zip(rows, [(), *rows], strict=False)):
        # What a row shares with the one above is left blank.
        line = ["" if place[:n] == above[:n] else _text(value) for n, value in enumerate(place, 1)]
        for column in columns:
            row = column.cells.get(number)
            line.append(tables.figure(row, column.measure, seeds) if row else tables.MISSING)
        lines.append(line)
    names, labels = headings(axes.measures), len(axes.rows)
    title, classifier = in_a_row(names), ""
    if summary and "classifier" not in axes.keys:
        classifier = findings.names[summary[0]["classifier"]]
        title += f" of the classifier {classifier}"
    title += f" by {in_a_row(axes.keys)}, {tables.units(findings.summary, axes.measures)}"
    caption = tables.caption(findings, title, summary, axes.measures)
    best = [(row, n) for n, column in enumerate(columns, labels) for row in column.best]
    spans, header = _header(axes, [column.place for column in columns[:: len(names)]], names)
    return {
        "name": " ".join([*axes.keys, *axes.measures, classifier]),
        "title": title,
        "caption": f"{caption} {_BOLD}" if best else caption,
        "spans": spans,
        "header": [*axes.rows, *header],
        "labels": labels,
        "rows": lines,
        "best": best,
    }


def _number_table(axes: Axes, places: list[_Place], columns: list[_Figures]) -> NumberTable:
    names = list(axes.rows)
    rows: list[list[SettingValue | bool]] = [list(place) for place in places]
    for place, measure, cells, best in columns:
        where = [f"{key}={_text(value)}" for key, value in zip(axes.columns, place, strict=True)]
        names += [" ".join([*where, f"{measure}_{part}"]) for part in ("mean", "std", "n", "best")]
        for number, row in enumerate(rows):
            found = spread_of(cells[number], measure) if number in cells else spread([])
            row += [found["mean"], found["std"], found["n"], number in best]
    return {"columns": names, "rows": rows}


def _header(
    axes: Axes, places: list[_Place], names: list[str]
) -> tuple[list[HeadingSpan], list[str]]:
    """Return the upper line, which may be empty, and the figures' part of the lower."""
    keys, labels = ", ".join(axes.columns), len(axes.rows)
    titles, lower = [", ".join(map(_text, place)) for place in places], names * len(places)
    if not (keys and places):
        return [], lower
    if len(names) == 1:
        spans, lower = [("", labels), (keys, len(places))], titles
    else:
        spans = [(keys, labels), *((title, len(names)) for title in titles)]
    return [HeadingSpan(title=title, columns=columns) for title, columns in spans], lower


def _only(conn: Connection, rivals: list[SummaryRow], firsts: dict[str, int]) -> SummaryRow:
    """Return the one row that fills a cell."""
    if len(rivals) == 1:
        return rivals[0]
    labels = [row["label"] for row in rivals]
    if differing := _differing(conn, [firsts[label] for label in labels], []):
        fix = f"they differ in {some(differing)}. Add that"
    else:
        fix = "their settings are the same. Add variant or experiment"
    clash = f"{len(labels)} variants fall in one cell ({some(labels, 3)})"
    raise SpecError("rows", f"{clash}; {fix} to the rows or columns.")


def _settings(
    conn: Connection, findings: Findings, firsts: dict[str, int], keys: list[str]
) -> dict[int, dict[str, SettingValue]]:
    ids = list(firsts.values())
    stored = read_settings(conn, ids, list(map(_stored, keys)))
    found = {run: plain_numbers(stored[run]) for run in ids}
    for label, run in firsts.items():  # a run of an early release names no scenario
        if scenario := findings.cohorts[label].setup.scenario:
            found[run]["scenario.name"] = scenario
    for key in keys:
        if ids and not any(_stored(key) in stated for stated in found.values()):
            fix = suggest(_stored(key), {*setting_values(conn, ids), *_OTHER_KEYS})
            raise SpecError("rows", f"no variant has the setting {key!r}; {fix}")
    return found


def _differing(conn: Connection, ids: Iterable[int], keys: Sequence[str]) -> list[str]:
    """Return the settings that have several values among some runs, apart from `keys`."""
    named = set(map(_stored, keys))
    return sorted(
        key
        for key, values in setting_values(conn, list(ids)).items()
        if len(values) > 1 and key not in named and not key.startswith(_NO_RESULT)
    )


def _in_order(places: list[_Place]) -> list[_Place]:
    """Sort places: numbers rise, and words stay in the order of the variants."""
    met = [list(dict.fromkeys(values)) for values in zip(*places, strict=True)]
    ranks = [{value: n for n, value in enumerate(values)} for values in met]

    def rank(place: _Place) -> list[tuple[bool, float]]:
        return [
            (False, value) if isinstance(value, int | float) else (True, order[value])
            for value, order in zip(place, ranks, strict=True)
        ]

    return sorted(dict.fromkeys(places), key=rank)


def _words(typed: Iterable[str]) -> tuple[str, ...]:
    return tuple(word.strip() for text in typed for word in text.split(",") if word.strip())


def _stored(key: str) -> str:
    return _SHORT.get(key, key)


def _text(value: SettingValue) -> str:
    return "none" if value is None else value_text(value)
