"""A laid-out report as one HTML file, with no script and nothing to fetch."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import Any

import yaml
from sqlalchemy import Connection, select

from stabgap_service.reports.labels import experiment_names, label_variants
from stabgap_service.reports.reading import of_runs
from stabgap_service.reports.render import data_lines
from stabgap_service.reports.shapes import Report, TextTable
from stabgap_service.store import experiments
from stabgap_service.tables import runs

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


def specs_of(conn: Connection, ids: Sequence[int]) -> list[tuple[str, Any]]:
    """With titles: each experiment's as posted, and each variant's with its defaults filled in."""
    names = experiment_names(conn, ids)
    labels = {own.first_run: own.label for own in label_variants(conn, names).values()}
    query = select(runs.c.id, runs.c.spec)
    resolved = {row.id: row.spec for row in of_runs(conn, query, runs.c.id, list(labels))}
    return [
        *(
            (f"{name}, as posted", experiments.require(conn, n)["spec"])
            for n, name in names.items()
        ),
        *((f"{label}, as run {run} resolved it", resolved[run]) for run, label in labels.items()),
    ]


def html_page(
    report: Report, figures: Mapping[str, bytes], specs: Sequence[tuple[str, Any]]
) -> str:
    """`figures` are SVG files by their titles, and each of `specs` is a title and a document."""
    parts = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        _element("title", report["title"]),
        f"<style>{_STYLE}</style>",
        _element("h1", report["title"]),
        *(_element("p", line) for line in data_lines(report)),
        *([f"<p>{_element('strong', report['verdict'])}</p>"] if report["verdict"] else []),
        "<h2>Tables</h2>",
        *(line for table in report["tables"] for line in _table(table)),
        *(_element("p", note, 'class="note"') for note in report["notes"]),
        *(_element("p", f"Warning: {own}", 'class="warning"') for own in report["warnings"]),
        *["<h2>Figures</h2>"] * bool(figures),
        *(_image(title, svg) for title, svg in figures.items()),
        "<h2>Specs</h2>",
        *(_spec(title, document) for title, document in specs),
    ]
    return "\n".join(parts) + "\n</html>\n"


def _element(tag: str, text: str, attributes: str = "") -> str:
    return f"<{f'{tag} {attributes}'.strip()}>{escape(text)}</{tag}>"


def _table(table: TextTable) -> Iterator[str]:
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
