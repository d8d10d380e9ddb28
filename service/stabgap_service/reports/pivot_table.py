"""A pivot as a table of text, and as one of numbers."""

from collections.abc import Iterator
from itertools import product

from stabgap_service.reports import cells
from stabgap_service.reports.labels import in_a_row, value_text
from stabgap_service.reports.measures import KNOWN, OF_STEPS
from stabgap_service.reports.pivot import Pivot, Place, Value
from stabgap_service.reports.shapes import Findings, Numbers, Span, TextTable, spread_of

_Column = tuple[Place, str]
"""A column's place, and one of the measures under it."""


def pivot_table(report: Findings, pivot: Pivot) -> TextTable:
    axes, headings, columns = pivot.axes, _headings(pivot.measures), _columns(pivot)
    seeds = max((row["n"] for row in pivot.summary), default=0)
    figures = [
        [
            cells.figure(found, measure, seeds)
            if (found := pivot.cells.get((row, place)))
            else cells.MISSING
            for place, measure in columns
        ]
        for row in pivot.rows
    ]
    title = in_a_row(list(headings.values()))
    title += f" of the classifier {pivot.classifier}" if pivot.classifier else ""
    title += f" by {in_a_row([*axes.rows, *axes.columns])}, {cells.units(report['summary'])}"
    best = [
        (r, len(axes.rows) + c) for c, column in enumerate(columns) for r in _best(pivot, column)
    ]
    caption = cells.caption(report, title, pivot.summary, pivot.measures, figures)
    spans, header = _header(pivot, headings)
    return {
        "name": " ".join([*axes.rows, *axes.columns, *axes.measures, pivot.classifier or ""]),
        "title": title,
        "caption": " ".join([caption, *["The best of each column is bold."] * bool(best)]),
        "spans": spans,
        "header": [*axes.rows, *header],
        "labels": len(axes.rows),
        "rows": [[*words, *own] for words, own in zip(_labels(pivot), figures, strict=True)],
        "best": best,
    }


def pivot_numbers(pivot: Pivot) -> Numbers:
    names = list(pivot.axes.rows)
    rows: list[list[Value | bool]] = [list(place) for place in pivot.rows]
    for place, measure in _columns(pivot):
        where = (f"{k}={_text(value)}" for k, value in zip(pivot.axes.columns, place, strict=True))
        stem, best = " ".join([*where, measure]), _best(pivot, (place, measure))
        names += [f"{stem}_{part}" for part in ("mean", "std", "n", "best")]
        for number, row in enumerate(pivot.rows):
            if summary := pivot.cells.get((row, place)):
                found = spread_of(summary, measure)
                rows[number] += [found["mean"], found["std"], found["n"], number in best]
            else:
                rows[number] += [None, None, 0, False]
    return {"columns": names, "rows": rows}


def _columns(pivot: Pivot) -> list[_Column]:
    return list(product(pivot.columns, pivot.measures))


def _best(pivot: Pivot, column: _Column) -> list[int]:
    place, measure = column
    found = {number: pivot.cells.get((row, place)) for number, row in enumerate(pivot.rows)}
    return cells.best({number: row for number, row in found.items() if row}, measure)


def _headings(measures: list[str]) -> dict[str, str]:
    """Two that would read alike, such as the two kinds of min-ACC, keep their own names."""
    short = {m: "step " * m.startswith(OF_STEPS) + KNOWN[m].heading for m in measures}
    return {m: own if list(short.values()).count(own) == 1 else m for m, own in short.items()}


def _header(pivot: Pivot, headings: dict[str, str]) -> tuple[list[Span], list[str]]:
    """The upper line, which may be empty, and the figures' part of the lower."""
    keys, labels = ", ".join(pivot.axes.columns), len(pivot.axes.rows)
    places = [", ".join(map(_text, place)) for place in pivot.columns]
    if not (keys and places):
        return [], list(headings.values()) * len(places)
    if len(headings) == 1:
        return [Span(title="", columns=labels), Span(title=keys, columns=len(places))], places
    spans = [Span(title=place, columns=len(headings)) for place in places]
    return [Span(title=keys, columns=labels), *spans], list(headings.values()) * len(places)


def _labels(pivot: Pivot) -> Iterator[list[str]]:
    """What a row shares with the one above is left blank."""
    above: Place = ()
    for place in pivot.rows:
        yield ["" if place[:n] == above[:n] else _text(v) for n, v in enumerate(place, 1)]
        above = place


def _text(value: Value) -> str:
    return "none" if value is None else value_text(value)
