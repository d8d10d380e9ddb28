"""A list of images, as people and spreadsheets save it, to a header and rows of cells."""

import csv
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from stabgap.data import columns
from stabgap.data.tree import IMAGE_SUFFIXES, is_image
from stabgap.errors import DataError

Row = tuple[int, list[str]]
"""A line's number and its cells."""

_SEPARATORS = "\t;|, "
"""Those that a name or a label is least likely to hold come first."""
_TOP = 50
"""The rows among which the header and the first image must be."""
_SUFFIX = rf"\.(?i:{'|'.join(IMAGE_SUFFIXES)})\b"
_UP_TO_FILE = re.compile(rf".*?{_SUFFIX}\W*")
_SWALLOWED = re.compile(f"\n.*{_SUFFIX}")
_SPACED = re.compile(rf'"?(.*?{_SUFFIX})"?\s+(.*)|(\S+)\s+"?(.*{_SUFFIX})"?')


class Sheet(NamedTuple):
    header: list[str]
    """`column 1` and so on where the list has none."""
    rows: list[Row]
    file_column: int
    title: list[int]
    """The lines that were passed over, above the header."""


def read_sheet(file: Path, file_column: str | None) -> Sheet:
    # The csv module, since pyarrow and pandas cannot say which line a row came from.
    try:
        with file.open(encoding="utf-8-sig") as text:
            return _sheet(list(text), file, file_column)
    except UnicodeDecodeError:
        raise DataError(f"{file} is not UTF-8 text; save it as CSV in UTF-8.") from None
    except csv.Error as error:
        raise DataError(f"{file}: {error}; look for a quotation mark left open.") from None
    except OSError as error:
        raise DataError(f"cannot read {file}: {error.strerror}.") from None


def _sheet(lines: list[str], file: Path, stated: str | None) -> Sheet:
    headings = {columns.plain(stated)} if stated else columns.FILE
    separator = _separator(lines)
    rows = list(_rows(lines, separator, headings))
    top = [cells for _, cells in rows[:_TOP]]
    first = next((n for n, cells in enumerate(top) if any(map(is_image, cells))), None)
    headed = _header_row(top, first, headings)
    start = (first or 0) if headed is None else headed + 1
    if (first is None and headed is None) or start == len(rows):
        raise DataError(
            f"{file} lists no image files; in UTF-8 text, give a file and its label on each line, "
            "or name the column of files with data.file_column."
        )
    if headed is None:
        start = 0 if start == 1 and _is_record(top[0], top[1:]) else start
        header = [f"column {n + 1}" for n in range(max(map(len, top[start:])))]
    else:
        header = top[headed]
    body = []
    for line, cells in rows[start:]:
        if separator == " " and len(header) > 2:
            cells = " ".join(cells).split()
        elif separator == " " and len(header) == 1 and is_image(cells[-1]):
            cells = [" ".join(cells)]
        if len(cells) > len(header):
            raise DataError(
                f"{file}, line {line}: {len(cells)} cells for {len(header)} columns; "
                f"name every column, and put a value that holds {separator!r} in quotes."
            )
        if cells != header:  # lists that were joined repeat it
            body.append((line, cells + [""] * (len(header) - len(cells))))
    if stated:
        place = header.index(columns.stated_column(header, stated, "data.file_column", file))
    elif held := [n for _, cells in body[:_TOP] for n, cell in enumerate(cells) if is_image(cell)]:
        place = held[0]
    else:
        found = columns.known(header, headings - {"id"}) or columns.known(header, headings)
        place = header.index(found[0])
    title = [line for line, _ in rows[: start if headed is None else headed]]
    return Sheet(header, body, place, title)


def _separator(lines: list[str]) -> str:
    """The sample is a row from the middle, which is no title, cut short of any free text."""
    top = [line.strip() for line in lines[: 10 * _TOP] if re.search(r"\w", line)]
    rows = [found[0] for line in top if (found := _UP_TO_FILE.match(line))] or top or [""]
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    # The space lets a list of one column have a separator too.
    return sniffer.sniff(rows[len(rows) // 2] + " ", _SEPARATORS).delimiter


def _header_row(top: list[list[str]], first: int | None, headings: Collection[str]) -> int | None:
    """`first` is the first row with an image. Ids without a suffix are told only by a heading."""
    above = top[:first]
    named = [n for n, cells in enumerate(above) if columns.known(cells, headings)]
    # A title fills one cell, where a header stands above the files and above their labels.
    wide = [n for n in named if _filled(above[n]) > 1]
    if first is None:
        return next(iter(wide or named), None)
    if wide:
        return wide[-1]
    if above and _filled(above[-1]) > 1 and not _is_record(above[-1], top[first:]):
        return first - 1
    return first - 1 if first - 1 in named else None


def _is_record(cells: list[str], below: list[list[str]]) -> bool:
    """A row whose file has lost its suffix is no header: its label comes again below."""
    others = {cell for own in below if own != cells for cell in own}
    return _filled(cells) > 1 and any(cell in others for cell in cells if cell)


def _rows(lines: list[str], separator: str, headings: Collection[str]) -> Iterator[Row]:
    """Without empty rows, comments, and empty cells at a row's end."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    parsed: Iterator[Row]
    if separator == " ":
        parsed = enumerate((_spaced(line.strip(), headings) for line in lines), 1)
    else:
        parsed = ((reader.line_num, cells) for cells in reader)
    for number, raw in parsed:
        cells = [cell.strip() for cell in raw]
        while cells and not cells[-1]:
            cells.pop()
        if any(_SWALLOWED.search(cell) for cell in cells):
            raise csv.Error(f"a cell that ends in line {number} holds the rows above it")
        if cells and not (cells[0].startswith("#") and len(cells) == 1):
            yield number, cells


def _spaced(line: str, headings: Collection[str]) -> list[str]:
    """Parted at the file's suffix, so that both its name and its label may hold spaces."""
    if line.startswith("#"):
        return [line]
    if found := _SPACED.fullmatch(line):
        return [cell.strip('"') for cell in found.groups() if cell is not None]
    words = [word.strip('"') for word in line.split()]
    header = columns.known(words, headings) and columns.known(words, columns.LABEL)
    return words if len(words) == 2 or header else [line]


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))
