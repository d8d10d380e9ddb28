"""A report as Markdown, CSV or one HTML file. Users' text stays text in each."""

import base64
import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from typing import Any

import yaml

from stabgap_service.results.shapes import SUMMARY_COLUMNS, Report, TextTable

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; background: white;
  max-width: 860px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h3 { font-size: 1em; margin: 1.6em 0 0.4em }
.wide, pre { overflow-x: auto }
table { border-collapse: collapse; border-block: 2px solid; font-variant-numeric: tabular-nums }
thead { border-bottom: 1px solid }
th, td { padding: 0.2em 0.6em; text-align: left; overflow-wrap: normal }
.number { text-align: right; white-space: nowrap }
.span { text-align: center }
.note { color: #5d6878 }
.warning { color: #8a5a00 }
img { display: block; max-width: 100%; margin: 1.5em 0 }
pre { background: #f4f6f9; padding: 0.8em }
"""


def markdown(report: Report) -> str:
    lines = [*opening_lines(report), *data_lines(report)]
    parts = [f"## {_markdown(report['title'])}", *map(_markdown, lines)]
    for table in all_tables(report):
        parts += [f"{_markdown(table['title'])}:", _markdown_table(table)]
    parts += map(_markdown, [*contrast_notes(report), *remarks(report)])
    return "\n\n".join(parts) + "\n"


def opening_lines(report: Report) -> list[str]:
    return report["verdict"].split("\n") if report["verdict"] else []


def data_lines(report: Report) -> list[str]:
    return [line for data in report["data"] for line in (f"Data: {data['text']}", *data["notes"])]


def all_tables(report: Report) -> list[TextTable]:
    """Return the tables of results, and then those of what differs between the experiments."""
    contrast = report["what_differs"]
    return report["tables"] + (contrast["tables"] if contrast else [])


def contrast_notes(report: Report) -> list[str]:
    return report["what_differs"]["notes"] if report["what_differs"] else []


def remarks(report: Report) -> list[str]:
    return [*report["notes"], *(f"Warning: {warning}" for warning in report["warnings"])]


def upper_headings(table: TextTable) -> list[tuple[int, str]]:
    """Return, for each column, the number and the text of the heading that spans it."""
    spans = table.get("spans") or [{"title": "", "columns": len(table["header"])}]
    return [(n, span["title"]) for n, span in enumerate(spans) for _ in range(span["columns"])]


def summary_csv(report: Report) -> str:
    """Write the numbers themselves, as unrounded fractions."""
    if pivot := report["pivot"]:
        return as_csv(pivot["columns"], pivot["rows"])
    columns = list(SUMMARY_COLUMNS)
    return as_csv(columns, [[row[name] for name in columns] for row in report["summary"]])


def as_csv(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([_inert(cell) for cell in row] for row in (columns, *rows))
    return text.getvalue()


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell


def _markdown_table(table: TextTable) -> str:
    """Markdown has one line of headings, so an upper one is said in each of its columns."""
    labels, rows = table["labels"], [list(map(_markdown, row)) for row in table["rows"]]
    for row, column in table.get("best", ()):
        rows[row][column] = f"**{rows[row][column]}**"
    uppers = [title for _, title in upper_headings(table)]
    header = [
        _markdown(f"{uppers[n]}: {lower}" if uppers[n] and n >= labels else lower)
        for n, lower in enumerate(table["header"])
    ]
    rule = [":--" if n < labels else "--:" for n in range(len(header))]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def _markdown(text: str) -> str:
    marks = r"[\\`*|<>&~$!]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[])"
    return re.sub(marks, r"\\\g<0>", re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+", " ", text))


def html_page(
    report: Report, figures: Mapping[str, bytes], specs: Sequence[tuple[str, Any]]
) -> str:
    """Write a page that has no script and fetches nothing.

    Args:
        report: The report.
        figures: SVG files, by their titles.
        specs: Pairs of a title and a document.
    """
    parts = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        _element("title", report["title"]),
        f"<style>{_STYLE}</style>",
        _element("h1", report["title"]),
        *(_element("p", line) for line in opening_lines(report)),
        *(_element("p", line, 'class="note"') for line in data_lines(report)),
        "<h2>Tables</h2>",
        *(line for table in all_tables(report) for line in _html_table(table)),
        *(_element("p", note) for note in contrast_notes(report)),
        *(_element("p", note, 'class="note"') for note in report["notes"]),
        *(_element("p", f"Warning: {text}", 'class="warning"') for text in report["warnings"]),
        *(["<h2>Figures</h2>"] if figures else []),
        *(_image(title, svg) for title, svg in figures.items()),
        "<h2>Specs</h2>",
        *(_spec(title, document) for title, document in specs),
    ]
    return "\n".join(parts) + "\n</html>\n"


def _element(tag: str, text: str, attributes: str = "") -> str:
    return f"<{f'{tag} {attributes}'.strip()}>{escape(text)}</{tag}>"


def _html_table(table: TextTable) -> Iterator[str]:
    def row(tag: str, texts: Sequence[str], number: int | None = None) -> str:
        def cell(n: int, text: str) -> str:
            inner = _element("strong", text) if (number, n) in best else escape(text)
            return f'<{tag} class="{"label" if n < table["labels"] else "number"}">{inner}</{tag}>'

        return f"<tr>{''.join(cell(n, text) for n, text in enumerate(texts))}</tr>"

    best = set(table.get("best", ()))
    yield f'{_element("h3", table["title"])}\n<div class="wide"><table><thead>'
    if spans := table.get("spans"):
        cells = (
            _element("th", s["title"], f'class="span" colspan="{s["columns"]}"') for s in spans
        )
        yield f"<tr>{''.join(cells)}</tr>"
    yield f"{row('th', table['header'])}</thead><tbody>"
    yield from (row("td", texts, number) for number, texts in enumerate(table["rows"]))
    yield "</tbody></table></div>"


def _image(title: str, svg: bytes) -> str:
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return f'<img alt="{escape(title)}" src="{source}">'


def _spec(title: str, document: Any) -> str:
    text = yaml.safe_dump(document, sort_keys=False, default_flow_style=None, allow_unicode=True)
    return f"<details>{_element('summary', title)}{_element('pre', text)}</details>"
