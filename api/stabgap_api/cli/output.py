"""Printing. Users' text is never read as markup or as a terminal's control codes."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stabgap.errors import StabgapError

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

    from stabgap_service.results.shapes import Report, TextTable

STATUS_STYLES = {"running": "cyan", "succeeded": "green", "failed": "red", "cancelled": "yellow"}
STATUS_STYLES |= {"halved": "dim", "incomplete": "yellow"}
_BEST = "*"


@cache
def console() -> "Console":
    from rich.console import Console

    # Piped, a table keeps its natural width instead of folding at 80 columns.
    width = None if sys.stdout.isatty() else 100_000
    return Console(markup=False, highlight=False, emoji=False, width=width)


def plain(text: object) -> str:
    controls = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(controls, lambda found: ascii(found[0])[1:-1], str(text))


def say(text: str = "", style: str | None = None) -> None:
    if style and sys.stdout.isatty():
        console().print(plain(text), style=style, soft_wrap=True)
    else:
        print(plain(text), flush=True)


def say_paragraphs(paragraphs: Iterable[str]) -> None:
    """Print each with a blank line after it. A terminal gets its lines broken between words."""
    for paragraph in paragraphs:
        console().print(f"{plain(paragraph)}\n")


def complain(text: str, lead: str = "error") -> None:
    print(f"{lead}: {plain(text)}", file=sys.stderr, flush=True)


def local_time(stamp: str, *, seconds: bool = False) -> str:
    from datetime import datetime

    return datetime.fromisoformat(stamp).astimezone().strftime("%Y-%m-%d %H:%M" + ":%S" * seconds)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def table(
    header: Sequence[str], rows: Iterable[Sequence[Any]], labels: int | None = None
) -> "Table":
    """Make a table. Columns after the first `labels` are figures, set to the right."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    def styled(cell: Any) -> Text:
        text = "" if cell is None else plain(cell)
        return cell if isinstance(cell, Text) else Text(text, STATUS_STYLES.get(text, ""))

    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for number, title in enumerate(header):
        figure = labels is not None and number >= labels
        made.add_column(Text(plain(title)), justify="right" if figure else "left", overflow="fold")
    for row in rows:
        made.add_row(*map(styled, row))
    return made


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[Any]], labels: int | None = None
) -> None:
    console().print(table(header, rows, labels))


def print_report(report: "Report") -> None:
    from stabgap_service.results.render import all_tables, contrast_notes, data_lines, opening_lines

    say(report["title"], "bold")
    if sentences := opening_lines(report):
        say()
        say_paragraphs(sentences)
    for line in data_lines(report):
        say(line, "dim")
    say()
    for shown in all_tables(report):
        say(f"{shown['title']}\n")
        console().print(_results(shown))
        say()
    say_paragraphs(contrast_notes(report))
    if any(shown.get("best") for shown in report["tables"]):
        say(f"{_BEST} leads its column by more than both standard deviations.", "dim")
    for note in report["notes"]:
        say(note, "dim")
    for warning in report["warnings"]:
        say(f"Warning: {warning}", "yellow")


def _results(shown: "TextTable") -> "Table":
    """Make a report's table. Bold cells are starred too, since a pipe or a log keeps no bold."""
    from rich.text import Text

    header = shown["header"]
    if spans := shown.get("spans"):  # each is said over the first of its columns
        uppers = [text for span in spans for text in [span["title"]] + [""] * (span["columns"] - 1)]
        header = [f"{upper}\n{lower}" for upper, lower in zip(uppers, header, strict=True)]
    rows: list[list[Any]] = [list(row) for row in shown["rows"]]
    for row, column in shown.get("best", ()):
        rows[row][column] = Text(f"{_BEST}{rows[row][column]}", "bold")
    return table(header, rows, shown["labels"])


def write(content: bytes, path: Path | None) -> None:
    """Write to a file, or to standard output if there is no path."""
    if path is None:
        sys.stdout.buffer.write(
            plain(content.decode()).replace("\\r\n", "\n").encode()
            if sys.stdout.isatty()
            else content
        )
        return
    try:
        path.expanduser().write_bytes(content)
    except OSError as error:
        raise StabgapError(f"cannot write {path}: {error.strerror}.") from None
    say(f"Wrote {path}")
