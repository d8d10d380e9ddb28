"""A report's means, arranged by any settings. A cell is one cohort, never a mean of several."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

from sqlalchemy import Connection

from stabgap.errors import SpecError, some, suggest
from stabgap_service.results import tables
from stabgap_service.results.labels import in_a_row, plain_numbers, qualified, value_text
from stabgap_service.results.measures import MEASURES, measure_named, series_of
from stabgap_service.results.reading import SettingValue, read_settings, setting_values
from stabgap_service.results.shapes import HeadingSpan, NumberTable, SummaryRow, spread_of
from stabgap_service.results.tables import Findings, Layout

_Place = tuple[SettingValue, ...]
"""A row's or a column's value for each of its keys."""
_MeasureColumn = tuple[_Place, str]

_OTHER_KEYS = ("experiment", "variant", "classifier", "conditions", "evaluated")
"""The keys that are no settings."""
_SHORT = {"method": "method.name", "data": "data.name", "scenario": "scenario.name"}
_SHORT |= {"model": "model.backbone", "backbone": "model.backbone", "dataset": "data.name"}
_NO_RESULT = ("name", "tags", "priority", "resources", "keep_weights", "analysis")
"""Settings that change no figure, by how their keys start."""
_BOLD = "Bold leads the comparable rows of its column by more than both standard deviations."
MOST_KEYS, MOST_CELLS = 8, 50_000


@dataclass(frozen=True)
class Axes:
    rows: tuple[str, ...]
    columns: tuple[str, ...]
    measures: tuple[str, ...]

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
        return cls(down, across, tuple(dict.fromkeys(map(measure_named, measures or ["acc"]))))

    @property
    def keys(self) -> tuple[str, ...]:
        return (*self.rows, *self.columns)


@dataclass(frozen=True)
class Pivot:
    findings: Findings
    axes: Axes
    rows: list[_Place]
    places: list[_Place]
    """Of the columns. Each has a column for every measure."""
    cells: dict[tuple[_Place, _Place], SummaryRow]
    classifier: str | None
    """The one that every cell is of, unless it is a key."""
    notes: list[str]

    def layout(self) -> Layout:
        axes, headings, summary = self.axes, self._headings(), list(self.cells.values())
        seeds = max((row["n"] for row in summary), default=0)
        figures = [
            [
                tables.figure(found, measure, seeds)
                if (found := self.cells.get((row, place)))
                else tables.MISSING
                for place, measure in self._columns()
            ]
            for row in self.rows
        ]
        title = in_a_row(list(headings.values()))
        title += f" of the classifier {self.classifier}" if self.classifier else ""
        title += f" by {in_a_row(axes.keys)}, {tables.units(self.findings.summary)}"
        best = [
            (row, number)
            for number, column in enumerate(self._columns(), len(axes.rows))
            for row in self._best(column)
        ]
        caption = tables.caption(self.findings, title, summary, axes.measures, figures)
        spans, header = self._header(headings)
        rows = [[*words, *cells] for words, cells in zip(self._labels(), figures, strict=True)]
        return Layout(
            [
                {
                    "name": " ".join([*axes.keys, *axes.measures, self.classifier or ""]),
                    "title": title,
                    "caption": f"{caption} {_BOLD}" if best else caption,
                    "spans": spans,
                    "header": [*axes.rows, *header],
                    "labels": len(axes.rows),
                    "rows": rows,
                    "best": best,
                }
            ],
            tables.notes_on(axes.measures) + self.notes,
            list(tables.explained_marks(summary, axes.measures)),
        )

    def numbers(self) -> NumberTable:
        names = list(self.axes.rows)
        rows: list[list[SettingValue | bool]] = [list(place) for place in self.rows]
        for place, measure in self._columns():
            where = (f"{k}={_text(v)}" for k, v in zip(self.axes.columns, place, strict=True))
            stem, best = " ".join([*where, measure]), self._best((place, measure))
            names += [f"{stem}_{part}" for part in ("mean", "std", "n", "best")]
            for number, row in enumerate(self.rows):
                if summary := self.cells.get((row, place)):
                    found = spread_of(summary, measure)
                    rows[number] += [found["mean"], found["std"], found["n"], number in best]
                else:
                    rows[number] += [None, None, 0, False]
        return {"columns": names, "rows": rows}

    def _columns(self) -> list[_MeasureColumn]:
        return list(product(self.places, self.axes.measures))

    def _best(self, column: _MeasureColumn) -> list[int]:
        place, measure = column
        found = {number: self.cells.get((row, place)) for number, row in enumerate(self.rows)}
        return tables.leaders(self.findings, {n: row for n, row in found.items() if row}, measure)

    def _headings(self) -> dict[str, str]:
        """Two measures that would read alike, such as both kinds of min-ACC, keep their names."""
        short = {
            name: ("step " if series_of(name) == "step" else "") + MEASURES[name].heading
            for name in self.axes.measures
        }
        headings = list(short.values())
        return {name: text if headings.count(text) == 1 else name for name, text in short.items()}

    def _header(self, headings: dict[str, str]) -> tuple[list[HeadingSpan], list[str]]:
        """Return the upper line, which may be empty, and the figures' part of the lower."""
        keys, labels = ", ".join(self.axes.columns), len(self.axes.rows)
        places = [", ".join(map(_text, place)) for place in self.places]
        lower = list(headings.values()) * len(places)
        if not (keys and places):
            return [], lower
        if len(headings) == 1:
            spans, lower = [("", labels), (keys, len(places))], places
        else:
            spans = [(keys, labels), *((place, len(headings)) for place in places)]
        return [HeadingSpan(title=title, columns=columns) for title, columns in spans], lower

    def _labels(self) -> Iterator[list[str]]:
        """What a row shares with the one above is left blank."""
        above: _Place = ()
        for place in self.rows:
            yield ["" if place[:n] == above[:n] else _text(v) for n, v in enumerate(place, 1)]
            above = place


def pivot_of(
    conn: Connection,
    findings: Findings,
    axes: Axes,
    experiments: Mapping[int, str],
    *,
    every_classifier: bool,
) -> Pivot:
    """Arrange a report's rows. Each variant's deciding classifier stands for it, by default."""
    cohorts, summary = findings.cohorts, findings.done
    if not (every_classifier or "classifier" in axes.keys):
        summary = _deciding_rows(findings)
    firsts = {row["label"]: cohorts[row["label"]].first.id for row in summary}
    settings = _settings(conn, findings, firsts, [k for k in axes.keys if k not in _OTHER_KEYS])
    timed = dict.fromkeys(series_of(name) for name in axes.measures if MEASURES[name].timed)
    described = []
    for row in summary:
        cohort = cohorts[row["label"]]
        name = qualified(cohort.origin.name, cohort.qualifier)
        cadences = (cohort.cadence(series).removeprefix("evaluated ") for series in timed)
        described.append(
            {
                "experiment": experiments[row["experiment_id"]],
                "variant": name if "experiment" in axes.keys else cohort.label,
                "classifier": findings.names[row["classifier"]],
                "conditions": cohort.qualifier or None,
                "evaluated": "; ".join(cadences),
                **settings[cohort.first.id],
            }
        )
    # What must never be hidden becomes a key of the rows.
    for key in ("conditions", "evaluated", "classifier"):
        said = key in axes.keys or (key == "conditions" and "variant" in axes.keys)
        if not said and len({facts[key] for facts in described}) > 1:
            axes = replace(axes, rows=(*axes.rows, key))
    rivals: dict[tuple[_Place, _Place], list[SummaryRow]] = defaultdict(list)
    for row, facts in zip(summary, described, strict=True):
        place = tuple(facts.get(_stored(key)) for key in axes.keys)
        rivals[place[: len(axes.rows)], place[len(axes.rows) :]].append(row)
    rows, places = (_in_order([cell[side] for cell in rivals]) for side in (0, 1))
    if (size := len(rows) * len(places) * len(axes.measures)) > MOST_CELLS:
        raise SpecError("columns", f"{size:,} cells pass the limit of {MOST_CELLS:,}; use fewer.")
    cells = {cell: _only(conn, found, firsts) for cell, found in rivals.items()}
    notes = []
    if "variant" not in axes.keys and (others := _differing(conn, firsts.values(), axes.keys)):
        notes.append(f"The variants also differ in {some(others)}.")
    classifier = None
    if summary and "classifier" not in axes.keys:
        classifier = findings.names[summary[0]["classifier"]]
    return Pivot(findings, axes, rows, places, cells, classifier, notes)


def _deciding_rows(findings: Findings) -> list[SummaryRow]:
    """A variant that has no results under its deciding classifier gives its first."""
    found: dict[str, SummaryRow] = {}
    for row in findings.done:
        label = row["label"]
        if label not in found or row["classifier"] == findings.cohorts[label].deciding_classifier():
            found[label] = row
    return list(found.values())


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
