"""A report as LaTeX tables that fit a two-column paper unscaled, and need only booktabs.

LaTeX does the measuring: it sets each table again with its long texts wrapped more narrowly, until
the table fits the line. It cannot break a `tabular`, so a rough count of letters decides here which
columns go on in a further block, and which rows in a further float.
"""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple, TypeVar

from stabgap_service.results.render import data_lines, opening_lines, remarks, upper_headings
from stabgap_service.results.shapes import Report, TextTable

_Item = TypeVar("_Item")
# In letters, for the article class's two columns, which are narrower than any conference's.
_PAGE, _COLUMN, _PADDING, _WRAPPED, _LONGEST_WORD = 94, 46, 2, 16, 10
_MOST_LINES = 38
_FIT = (
    r"\def\fit#1#2#3{\sbox0{#3}\ifdim\wd0>\most"
    r"\parbox[#1]{\most}{#2\strut#3\strut}\else#3\fi}"
)
_OPEN = r"\edef\most{\the\linewidth}\loop\sbox2{%"
_CLOSE = (
    r"}\ifdim\ifdim\most>40pt\wd2\else0pt\fi>\linewidth"
    r"\edef\most{\the\dimexpr\most*19/20}\repeat\usebox2"
)

# In these tables, each word is a character and then its command.
_MATHS = """
    ±pm †dagger ‡ddagger ×times ·cdot ≤leq ≥geq ≠neq ≈approx ∞infty →to ←leftarrow ↑uparrow
    ↓downarrow ÷div √surd ∈in ∇nabla ∂partial ⊕oplus ⊗otimes ∼sim ℓell µmu ∆Delta ϵepsilon ϕphi
    αalpha βbeta γgamma δdelta εvarepsilon ζzeta ηeta θtheta ιiota κkappa λlambda μmu νnu ξxi πpi
    ρrho ςvarsigma σsigma τtau υupsilon φvarphi χchi ψpsi ωomega
    ΓGamma ΔDelta ΘTheta ΛLambda ΞXi ΠPi ΣSigma ΥUpsilon ΦPhi ΨPsi ΩOmega
"""
_TEXT = r"""
    \textbackslash ~textasciitilde ^textasciicircum <textless >textgreater |textbar
    ßss æae ÆAE œoe ŒOE øo ØO łl ŁL ıi …dots
"""
_COMBINING = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"
_ACCENTS = dict(zip(_COMBINING, "`'^~=u.\"rHvc", strict=True))
_SPELLED = {char: f"\\{char}" for char in "&%$#_{}"}
_SPELLED |= {word[0]: f"$\\{word[1:]}$" for word in _MATHS.split()}
_SPELLED |= {word[0]: f"\\{word[1:]}{{}}" for word in _TEXT.split()}
# After a row's line break a bracket or star would be its option; a grave accent joins ? and !.
_SPELLED |= {char: f"{{{char}}}" for char in "[]*`"}
_SPELLED |= {"–": "--", "—": "---", "‘": "{`}", "’": "'", "“": "{``}", "”": "''"}
_SPELLED |= {"−": "$-$", "′": "$'$", "°": r"$^\circ$"}
_SPELLED |= {char: f"$^{digit}$" for digit, char in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")}
_SPELLED |= dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True))


class _Column(NamedTuple):
    heading: str
    cells: Sequence[str]
    bold: set[int]
    span: tuple[int, str]
    """Which of the upper headings it stands under, and its text."""
    width: int
    """In letters, with nothing wrapped."""
    least: int
    """In letters, with its words wrapped. Figures never wrap."""


class _Block(NamedTuple):
    """One `tabular`."""

    groups: Sequence[str]
    """For each row, a line that stands above it, or nothing."""
    labels: list[_Column]
    figures: list[_Column]
    rows: list[int]
    lines: int


def latex(report: Report) -> str:
    lines = [r"% Needs \usepackage{booktabs}."]
    said = (report["title"], *opening_lines(report), *data_lines(report), *remarks(report))
    lines += [f"% {escaped(remark)}" for remark in said]
    first = report["experiments"][0]["name"][:30]
    whose = " ".join([first, *(str(experiment["id"]) for experiment in report["experiments"])])
    for table in report["tables"]:
        lines += _floats(table, f"tab:{_slug(whose)}:{_slug(table['name'])}")
    return "\n".join(lines) + "\n"


def _slug(text: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", text.lower()))


def _floats(table: TextTable, label: str) -> Iterator[str]:
    blocks = list(_blocks(table))
    widest = max(sum(column.width for column in block.labels + block.figures) for block in blocks)
    kind = "table" if widest <= _COLUMN else "table*"
    for number, page in enumerate(_packed(blocks, lambda block: block.lines, _MOST_LINES), 1):
        caption, name = _breakable(table["caption"], _COLUMN * 2 // 3), label
        if number > 1:
            caption, name = f"Table~\\ref{{{label}}}, continued.", f"{label}:{number}"
        yield from ["", rf"\begin{{{kind}}}[tp]", r"\centering"]
        # A caption is justified by its spaces alone, so that no word is hyphenated.
        yield r"\hyphenpenalty=10000 \emergencystretch=10em"
        yield from [rf"\caption{{{caption}}}", rf"\label{{{name}}}"]
        yield from [r"\small\setlength{\tabcolsep}{4pt}", _FIT]
        for place, block in enumerate(page):
            if place:
                yield r"\par\medskip"
            yield from [_OPEN, *_tabular(block), _CLOSE]
        yield rf"\end{{{kind}}}"


def _blocks(table: TextTable) -> Iterator[_Block]:
    """Give a wide table's outer labels lines of their own, and deal its figures into blocks."""
    columns, groups = list(_columns(table)), [""] * len(table["rows"])
    labels, figures = columns[: table["labels"]], columns[table["labels"] :]
    room = max(_PAGE - _least(figures), 2 * _WRAPPED)
    while len(labels) > 1 and sum(column.width for column in labels) > room:
        outer, *labels = labels
        groups = [", ".join(filter(None, pair)) for pair in zip(groups, outer.cells, strict=True)]
    room = _PAGE - _least(labels)
    # Columns under one heading stay together if they can.
    units = _under_spans(figures)
    if any(_least(unit) > room for unit in units):
        units = [[column] for column in figures]
    for part in _packed(units, _least, room):
        yield from _by_rows(groups, labels, [column for unit in part for column in unit])


def _by_rows(groups: list[str], labels: list[_Column], figures: list[_Column]) -> Iterator[_Block]:
    """Cut some columns into blocks that are no higher than a float."""
    columns = labels + figures
    wrapping = sum(column.width > column.least for column in columns)
    room = _WRAPPED + max(0, _PAGE - _least(columns)) // max(wrapping, 1)

    def lines(texts: Iterable[str]) -> int:
        letters = max(map(_letters, texts))
        return math.ceil(letters / (0.75 * room)) if letters > room else min(letters, 1)  # ragged

    header = 2 + lines(c.span[1] for c in columns) + lines(c.heading for c in columns)
    rows = range(len(groups))
    heights = [lines([groups[row]]) + lines(c.cells[row] for c in columns) for row in rows]
    for part in _packed(rows, heights.__getitem__, _MOST_LINES - header):
        yield _Block(groups, labels, figures, part, header + sum(heights[row] for row in part))


def _packed(items: Iterable[_Item], size: Callable[[_Item], int], room: int) -> list[list[_Item]]:
    """Deal items in order into one or more parts, starting another whenever one is full."""
    parts: list[list[_Item]] = [[]]
    for item in items:
        if parts[-1] and sum(map(size, [*parts[-1], item])) > room:
            parts.append([])
        parts[-1].append(item)
    return parts


def _least(columns: list[_Column]) -> int:
    return sum(column.least for column in columns)


def _columns(table: TextTable) -> Iterator[_Column]:
    spans = upper_headings(table)
    for n, heading in enumerate(table["header"]):
        cells = [row[n] for row in table["rows"]]
        if heading == "n" and "spans" not in table:  # the caption has the seeds, and those left out
            cells = [cell.split()[0] for cell in cells]
            if len(set(cells)) < 2:
                continue
        bold = {row for row, column in table.get("best", ()) if column == n}
        longest = max(map(_letters, cells), default=0)
        width = max(longest, _letters(heading))
        least = max(min(width, _WRAPPED), 0 if n < table["labels"] else longest)
        yield _Column(heading, cells, bold, spans[n], width + _PADDING, least + _PADDING)


def _under_spans(columns: list[_Column]) -> list[list[_Column]]:
    return [list(under) for _, under in groupby(columns, lambda column: column.span)]


def _tabular(block: _Block) -> Iterator[str]:
    groups, labels, figures, rows, _ = block
    yield from [rf"\begin{{tabular}}{{{'l' * len(labels)}{'r' * len(figures)}}}", r"\toprule"]
    if any(column.span[1] for column in figures):
        yield from _spans(block)
    header = [_text(column.heading, "b", "raggedright") for column in labels]
    header += [_text(column.heading, "b", "raggedleft") for column in figures]
    yield from [_line(header), r"\midrule"]
    outermost = groups if any(groups) else labels[0].cells
    spaced = any(groups) or (len(labels) > 1 and "" in outermost)
    for row in rows:
        opens = row == rows[0]
        if spaced and not opens and outermost[row]:
            yield r"\addlinespace[3pt]"
        if group := _filled(groups, row) if opens else groups[row]:
            text = _text(group, "t", "raggedright")
            yield _line([rf"\multicolumn{{{len(header)}}}{{l}}{{\itshape {text}}}"])
        words = [_filled(column.cells, row) if opens else column.cells[row] for column in labels]
        cells = [_text(word, "t", "raggedright") for word in words]
        yield _line([*cells, *(_figure(column, row) for column in figures)])
    yield from [r"\bottomrule", r"\end{tabular}%"]


def _spans(block: _Block) -> Iterator[str]:
    parts, cells = [block.labels, *_under_spans(block.figures)], list[str]()
    for part in parts:
        side, ragged = ("c", "centering") if cells else ("l", "raggedright")
        text = _text(part[0].span[1], "b", ragged)
        cells.append(rf"\multicolumn{{{len(part)}}}{{{side}}}{{{text}}}")
    yield _line(cells)
    edges = pairwise(accumulate(map(len, parts)))
    yield " ".join(rf"\cmidrule(lr){{{start + 1}-{end}}}" for start, end in edges)


def _line(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _filled(cells: Sequence[str], row: int) -> str:
    """A blank stands for the text above it, which a table that goes on must say again."""
    return next(filter(None, reversed(cells[: row + 1])), "")


def _figure(column: _Column, row: int) -> str:
    text = escaped(column.cells[row])
    return rf"\textbf{{\boldmath {text}}}" if row in column.bold else text


def _text(text: str, baseline: str, ragged: str) -> str:
    """Return a label or heading, which LaTeX may wrap unless it is short."""
    if len(_settable(text)) <= _LONGEST_WORD:
        return escaped(text)
    return rf"\fit{{{baseline}}}{{\{ragged}}}{{{_breakable(text, _WRAPPED)}}}"


def _letters(text: str) -> int:
    """A capital takes the room of about two small letters."""
    settable = _settable(text)
    return len(settable) + sum(map(str.isupper, settable))


def escaped(text: str) -> str:
    """Return any text as source. A character with no glyph is numbered, as in `[U+6F22]`."""
    with_minuses = re.sub(r"(?<![\w=.-])-(?=\d)", "−", text)
    return "".join(map(_character, _settable(with_minuses)))


def _breakable(text: str, most_letters: int) -> str:
    """Return source that may be broken after the punctuation in a name such as `memory.total=20`.

    Only a stretch of over `most_letters` with none, which no line might hold, is broken within.
    """

    def word(letters: str) -> str:
        if len(letters) <= _LONGEST_WORD:
            return escaped(letters)
        pieces: list[str] = []
        for part in filter(None, re.split(r"(?<=[=/_,])|(?<=\w[.-])(?!\d)", letters)):
            pieces += [part] if _letters(part) <= most_letters else re.findall(".{1,6}", part)
        return r"\allowbreak{}".join(map(escaped, pieces))

    return " ".join(map(word, _settable(text).split(" ")))


def _settable(text: str) -> str:
    spaced = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", unicodedata.normalize("NFC", text))
    return "".join(char if _character(char) else f"[U+{ord(char):04X}]" for char in spaced)


def _character(char: str) -> str:
    """Return a character's source, or nothing if pdflatex cannot set it."""
    if char in _SPELLED or char.isascii():
        return _SPELLED.get(char, char)
    letter, *marks = list(unicodedata.normalize("NFD", char))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    return ""
