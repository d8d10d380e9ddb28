"""A laid-out report as LaTeX tables that fit a two-column paper. Nothing is scaled.

A table that is too wide first gives its outer labels lines of their own, then wraps its labels,
and then goes on in further blocks. One that is too long goes on in further floats.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, groupby, pairwise

from stabgap_service.reports.render import data_lines, remarks
from stabgap_service.reports.shapes import Report, TextTable
from stabgap_service.reports.tex_text import breakable, escaped, width

# In points: the article class's two columns, which are narrower than any conference's.
_PAGE, _COLUMN = 469, 229
_PADDING = 4
_LEAST_LABEL, _MOST_LABEL = 80, 150
_MOST_LINES = 40


@dataclass(frozen=True)
class _Column:
    heading: str
    cells: Sequence[str]
    bold: frozenset[int] = frozenset()
    span: tuple[int, str] = (0, "")
    """Which of the upper headings it stands under, and its text."""
    most: float = math.inf
    """Text that is wider wraps."""

    @property
    def width(self) -> float:
        cells = (width(cell, bold=n in self.bold) for n, cell in enumerate(self.cells))
        return min(self.most, max([width(self.heading), *cells])) + 2 * _PADDING


@dataclass(frozen=True)
class _Block:
    """One `tabular`."""

    groups: Sequence[str]
    """For each row, a line that stands above it, or nothing."""
    labels: list[_Column]
    figures: list[_Column]

    @property
    def width(self) -> float:
        return sum(column.width for column in (*self.labels, *self.figures))

    @property
    def heading_lines(self) -> int:
        """With the rules."""
        lower = max(_lines(column.heading, column.most) for column in self.figures)
        spans = [own for own in (self.labels, *_under_spans(self.figures)) if own]
        return 2 + lower + max(_lines(own[0].span[1], _room_under(own)) for own in spans)

    def lines(self, row: int) -> int:
        """Wrapping leaves lines ragged, so they are taken to be three quarters full."""
        wrapped = [(column.cells[row], column.most) for column in self.labels]
        own = max([1, *(_lines(*cell) for cell in wrapped)])
        return own + (_lines(self.groups[row], self.width) if self.groups[row] else 0)


def latex(report: Report) -> str:
    lines = [r"% Needs \usepackage{booktabs}."]
    said = (report["title"], *data_lines(report), *remarks(report))
    lines += [f"% {escaped(remark)}" for remark in said]
    first = report["experiments"][0]["name"][:30]
    whose = " ".join([first, *(str(experiment["id"]) for experiment in report["experiments"])])
    for table in report["tables"]:
        lines += _floats(table, f"tab:{_slug(whose)}:{_slug(table['name'])}")
    return "\n".join(lines) + "\n"


def _slug(text: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", text.lower()))


def _floats(table: TextTable, label: str) -> Iterator[str]:
    blocks = _blocks(table)
    kind = "table" if max(block.width for block in blocks) <= _COLUMN else "table*"
    for number, parts in enumerate(_pages(blocks, len(table["rows"])), 1):
        caption = (
            f"Table~\\ref{{{label}}}, continued." if number > 1 else breakable(table["caption"])
        )
        yield from ["", rf"\begin{{{kind}}}[tp]", r"\centering"]
        # A caption is justified, and users' words may have no hyphenation.
        yield rf"\emergencystretch=10em \caption{{{caption}}}"
        yield rf"\label{{{label}{f':{number}' * (number > 1)}}}"
        yield from [r"\small", rf"\setlength{{\tabcolsep}}{{{_PADDING}pt}}"]
        for place, (block, rows) in enumerate(parts):
            yield from [r"\par\medskip"] * bool(place)
            yield from _tabular(block, rows)
        yield rf"\end{{{kind}}}"


def _pages(blocks: list[_Block], rows: int) -> list[list[tuple[_Block, list[int]]]]:
    pages: list[list[tuple[_Block, list[int]]]] = [[]]
    used = 0
    for block in blocks:
        heading = block.heading_lines
        if used and used + heading + min(sum(map(block.lines, range(rows))), 20) > _MOST_LINES:
            pages, used = [*pages, []], 0
        pages[-1].append((block, []))
        used += heading
        for row in range(rows):
            if used + block.lines(row) > _MOST_LINES and pages[-1][-1][1]:
                pages, used = [*pages, [(block, [])]], heading
            pages[-1][-1][1].append(row)
            used += block.lines(row)
    return pages


def _lines(text: str, most: float) -> int:
    return 1 if width(text) <= most else math.ceil(width(text) / (0.75 * most))


def _blocks(table: TextTable) -> list[_Block]:
    columns = _columns(table)
    labels, figures = columns[: table["labels"]], columns[table["labels"] :]
    figures = [_narrowed(column) for column in figures] or [_Column("", [""] * len(table["rows"]))]
    groups: Sequence[str] = [""] * len(table["rows"])
    room = _PAGE - sum(column.width for column in figures)
    while len(labels) > 1 and sum(column.width for column in labels) > max(room, _MOST_LABEL):
        outer, *labels = labels
        groups = [", ".join(filter(None, pair)) for pair in zip(groups, outer.cells, strict=True)]
    if len(labels) == 1:
        most = room - 2 * _PADDING
        labels = [replace(labels[0], most=most if most >= _LEAST_LABEL else _MOST_LABEL)]
    room = _PAGE - sum(column.width for column in labels)
    return [_Block(groups, labels, part) for part in _parted(figures, room)]


def _columns(table: TextTable) -> list[_Column]:
    spans = [
        (n, own["title"])
        for n, own in enumerate(table.get("spans", ()))
        for _ in range(own["columns"])
    ]
    columns = [
        _Column(
            heading,
            [row[n] for row in table["rows"]],
            frozenset(row for row, column in table.get("best", ()) if column == n),
            spans[n] if spans else (0, ""),
        )
        for n, heading in enumerate(table["header"])
    ]
    if not spans and table["header"][-1] == "n":  # the caption has the seeds, and those left out
        counts = [cell.split()[0] for cell in columns.pop().cells]
        columns += [_Column("n", counts)] * (len(set(counts)) > 1)
    return columns


def _narrowed(column: _Column) -> _Column:
    """A long heading wraps to its figures' width."""
    return replace(column, most=max(_LEAST_LABEL, replace(column, heading="").width - 2 * _PADDING))


def _parted(figures: list[_Column], room: float) -> list[list[_Column]]:
    """As few blocks as fit, of even width. Columns under one heading stay together if they can."""
    units = _under_spans(figures)
    if any(sum(column.width for column in unit) > room for unit in units):
        units = [[column] for column in figures]
    for count in range(1, len(units) + 1):
        size = math.ceil(len(units) / count)
        parts = [list(chain(*units[n : n + size])) for n in range(0, len(units), size)]
        if all(sum(column.width for column in part) <= room + 0.01 for part in parts):
            return parts
    return units


def _under_spans(columns: list[_Column]) -> list[list[_Column]]:
    return [list(own) for _, own in groupby(columns, lambda column: column.span)]


def _room_under(span: list[_Column]) -> float:
    return sum(column.width for column in span) - 2 * _PADDING


def _tabular(block: _Block, rows: list[int]) -> Iterator[str]:
    def line(cells: Sequence[str]) -> str:
        return " & ".join(cells) + r" \\"

    labels, figures = block.labels, block.figures
    yield rf"\begin{{tabular}}{{{'l' * len(labels)}{'r' * len(figures)}}}"
    yield r"\toprule"
    if any(column.span[1] for column in figures):
        yield from _spans(block)
    headings = [_box(column.heading, column.most, "b", "raggedright") for column in labels]
    yield line(headings + [_box(own.heading, own.most, "b", "raggedleft") for own in figures])
    yield r"\midrule"
    grouped = any(block.groups) or (len(labels) > 1 and "" in labels[0].cells)
    for row in rows:
        opens = row == rows[0]
        starts = block.groups[row] if any(block.groups) else labels[0].cells[row]
        yield from [r"\addlinespace[3pt]"] * bool(grouped and starts and not opens)
        if group := _filled(block.groups, row) if opens else block.groups[row]:
            text = _box(group, block.width - 2 * _PADDING, "t", "raggedright")
            yield line([rf"\multicolumn{{{len(labels) + len(figures)}}}{{l}}{{\itshape {text}}}"])
        words = [_filled(own.cells, row) if opens else own.cells[row] for own in labels]
        cells = [
            _box(w, own.most, "t", "raggedright") for w, own in zip(words, labels, strict=True)
        ]
        yield line(cells + [_figure(column, row) for column in figures])
    yield from [r"\bottomrule", r"\end{tabular}"]


def _spans(block: _Block) -> Iterator[str]:
    parts, cells = [block.labels, *_under_spans(block.figures)], list[str]()
    for part in parts:
        side, ragged = ("c", "centering") if cells else ("l", "raggedright")
        text = _box(part[0].span[1], _room_under(part), "b", ragged)
        cells.append(rf"\multicolumn{{{len(part)}}}{{{side}}}{{{text}}}")
    yield " & ".join(cells) + r" \\"
    edges = pairwise(accumulate(map(len, parts)))
    yield " ".join(rf"\cmidrule(lr){{{start + 1}-{end}}}" for start, end in edges)


def _filled(cells: Sequence[str], row: int) -> str:
    """A blank stands for the text above it, which a table that goes on must say again."""
    return next(filter(None, reversed(cells[: row + 1])), "")


def _figure(column: _Column, row: int) -> str:
    text = escaped(column.cells[row])
    return rf"\textbf{{\boldmath {text}}}" if row in column.bold else text


def _box(text: str, most: float, line: str, ragged: str) -> str:
    if width(text) <= most:
        return escaped(text)
    return rf"\parbox[{line}]{{{math.floor(most)}pt}}{{\{ragged}\strut {breakable(text)}\strut}}"
