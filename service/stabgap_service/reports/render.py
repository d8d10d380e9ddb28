"""A laid-out report as Markdown or CSV. Users' text stays text in each."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

from stabgap_service.reports.shapes import Report, SummaryRow, TextTable


def markdown(report: Report) -> str:
    parts = [f"## {_markdown(report['title'])}", *map(_markdown, data_lines(report))]
    for table in report["tables"]:
        parts += [f"{_markdown(table['title'])}:", _markdown_table(table)]
    return "\n\n".join([*parts, *map(_markdown, remarks(report))]) + "\n"


def data_lines(report: Report) -> list[str]:
    return [line for data in report["data"] for line in (f"Data: {data['text']}", *data["notes"])]


def remarks(report: Report) -> list[str]:
    warnings = [f"Warning: {warning}" for warning in report["warnings"]]
    return [remark for remark in (report["verdict"], *report["notes"], *warnings) if remark]


def upper_headings(table: TextTable) -> list[str]:
    """For each column, the heading that spans it, or nothing."""
    spans = table.get("spans") or [{"title": "", "columns": len(table["header"])}]
    return [span["title"] for span in spans for _ in range(span["columns"])]


def summary_csv(report: Report) -> str:
    """The numbers themselves, as fractions."""
    if pivot := report["pivot"]:
        return as_csv(pivot["columns"], pivot["rows"])
    columns = list(report["summary"][0] if report["summary"] else SummaryRow.__annotations__)
    return as_csv(columns, [list(row.values()) for row in report["summary"]])


def as_csv(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([_inert(cell) for cell in row] for row in (columns, *rows))
    return text.getvalue()


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell


def _markdown_table(table: TextTable) -> str:
    """It has one line of headings, so an upper one is said in each of its columns."""
    labels, rows = table["labels"], [list(map(_markdown, row)) for row in table["rows"]]
    for row, column in table.get("best", ()):
        rows[row][column] = f"**{rows[row][column]}**"
    header = [
        _markdown(f"{upper}: {lower}" if upper and n >= labels else lower)
        for n, (upper, lower) in enumerate(zip(upper_headings(table), table["header"], strict=True))
    ]
    rule = [":--" if n < labels else "--:" for n in range(len(header))]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def _markdown(text: str) -> str:
    marks = r"[\\`*|<>&~$!]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[])"
    return re.sub(marks, r"\\\g<0>", re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+", " ", text))
