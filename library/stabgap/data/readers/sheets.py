"""Files of rows under named columns: CSV, TSV, JSON Lines and Parquet.

A `Sheet` shows its first rows, by which the columns are chosen, and then reads those columns in one
pass. Numbers go straight into an array, so a large table never exists as Python objects.
"""

import csv
import json
import math
import re
import reprlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from stabgap import heartbeat
from stabgap.data.readers.files import suffix_of
from stabgap.data.readers.lists import MISSING
from stabgap.data.readers.parquet import stated_names
from stabgap.data.readers.tables import SPLIT_HEADINGS, headed
from stabgap.data.vectors import as_float32, rows_at_once
from stabgap.errors import DataError, some

JSON_LINES = ("jsonl", "ndjson")
_TOP = 50
"""The rows among which the header must be, and by which a column's content is judged."""
_SEPARATORS = "\t;|,"
_BY_POSITION = re.compile("column [0-9]+")
_TRUTH = {"true": 1, "false": 0}
_Row = tuple[int, list[Any]]
"""A line's number and its cells."""


class Format(NamedTuple):
    """What a spec says of how its files are written."""

    headings: Collection[str]
    """A header has one of these, as `tables.plain` spells them."""
    label_column: str | None = None
    quoted: bool = True
    decimal_comma: bool = False


class Sheet(ABC):
    names: list[str]
    top: dict[str, list[Any]]
    """The first cells of each column."""
    problem: DataError | None = None
    """What cut `top` short. The headings can still say which reader is to report it."""
    missing = ""
    """A pattern for the ways in which a missing label is written."""

    def __init__(self, file: Path, form: Format) -> None:
        self.file, self.form = file, form
        self.notes: list[str] = []

    @abstractmethod
    def read(
        self, words: Sequence[str], numbers: Sequence[str]
    ) -> tuple[dict[str, list[Any]], np.ndarray]:
        """Return the cells of the columns `words`, and the columns `numbers` as one array."""

    @abstractmethod
    def place(self, row: int) -> str:
        """Say where a row is, for a message."""

    def class_names(self, column: str) -> list[str]:
        """Return the names that the file itself gives to a column's numbers, if any."""
        return []

    def holds_lists(self, column: str) -> bool:
        """Tell whether a column's cells are lists of numbers, as embeddings are stored."""
        lists = [_items(cell) for cell in self.top[column] if _is_list(cell)]
        return any(len(items) > 1 and is_number(items[0]) for items in lists)

    def _vector(self, cells: Sequence[Any], names: Sequence[str], row: int) -> np.ndarray:
        """Return one row's numbers, or name the first cell that is none."""
        if not self.form.decimal_comma:
            with suppress(TypeError, ValueError, OverflowError):
                vector = as_float32(_items(cells[0]) if len(cells) == 1 else cells)
                if vector.ndim == 1 and np.isfinite(vector).all():
                    return vector
        return as_float32(
            [
                self._number(item, name, row, comma=self.form.decimal_comma and item is cell)
                for name, cell in zip(names, cells, strict=True)
                for item in _items(cell)
            ]
        )

    def _number(self, cell: Any, name: str, row: int, *, comma: bool) -> float:
        value = cell
        if isinstance(cell, str):
            # Where the comma is the decimal mark, a point may part thousands, so it is refused.
            swapped = cell.replace(".", "?").replace(",", ".") if comma else cell
            value = _TRUTH.get(cell.lower(), swapped)
        if is_number(value) and abs(float(value)) <= float(np.finfo(np.float32).max):
            return float(value)
        where = f"{self.place(row)}, column {name}"
        if cell is None or re.fullmatch(MISSING, str(cell)):
            raise DataError(f"{where}: the number is missing; give one, or remove the row.")
        fix = "mend it, or list the column in data.ignore_columns if it is no feature"
        if not comma and re.fullmatch(r"-?[0-9]*,[0-9]+", str(cell)):
            fix = "if its comma is the decimal mark, set data.decimal_comma: true"
        raise DataError(f"{where}: {reprlib.repr(cell)} is not a finite number; {fix}.")

    def _check_width(self, width: int, first: int, names: Sequence[str], row: int) -> None:
        if width != first or not width:
            raise DataError(
                f"{self.place(row)}, column {some(names, 3)}: {width} numbers, where the first row "
                f"has {first}; give every row the same number of them, and at least one."
            )


def open_sheet(file: Path, form: Format) -> Sheet:
    """Read a file's headings and first rows."""
    suffix = suffix_of(file.name)
    if suffix == "parquet":
        return _Parquet(file, form)
    return _JsonLines(file, form) if suffix in (*JSON_LINES, "json") else _Delimited(file, form)


def is_number(cell: Any) -> bool:
    try:
        return math.isfinite(float(cell))
    except (TypeError, ValueError, OverflowError):
        return False


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list) or (isinstance(cell, str) and cell[:1] + cell[-1:] == "[]")


def _items(cell: Any) -> list[Any]:
    """Return a list's items, also if it was printed by Python or NumPy, or else the cell alone."""
    if not _is_list(cell):
        return [cell]
    if isinstance(cell, list):
        return cell
    return list(cell[1:-1].split("," if "," in cell else None))


class _Lines(Sheet):
    """A text file, which is read row by row."""

    def __init__(self, file: Path, form: Format) -> None:
        super().__init__(file, form)
        self._lines: list[int] = []
        self.names = self._header()
        first = []
        try:
            for _, cells in islice(self._rows(), _TOP):
                first.append(cells)
        except DataError as error:
            self.problem = error
        self.top = {name: [cells[n] for cells in first] for n, name in enumerate(self.names)}

    @abstractmethod
    def _header(self) -> list[str]: ...

    @abstractmethod
    def _rows(self) -> Iterator[_Row]:
        """Yield the rows below the header, each with a cell for every name."""

    def read(
        self, words: Sequence[str], numbers: Sequence[str]
    ) -> tuple[dict[str, list[Any]], np.ndarray]:
        column_of = {name: n for n, name in enumerate(self.names)}
        found: dict[str, list[Any]] = {name: [] for name in words}
        chosen, values, width = [column_of[name] for name in numbers], bytearray(), 0
        self._lines = []
        for row, (line, cells) in enumerate(self._rows()):
            heartbeat.beat()
            self._lines.append(line)
            for name, column in found.items():
                column.append(cells[column_of[name]])
            if numbers:
                vector = self._vector([cells[n] for n in chosen], numbers, row)
                self._check_width(len(vector), width := width or len(vector), numbers, row)
                values += vector.data
        return found, np.frombuffer(values, np.float32).reshape(len(self._lines), width)

    def place(self, row: int) -> str:
        return f"{self.file}, line {self._lines[row]}"

    @contextmanager
    def _opened(self) -> Iterator[Iterator[str]]:
        try:
            with self.file.open(encoding="utf-8-sig") as text:
                yield text
        except UnicodeDecodeError:
            raise DataError(f"{self.file} is not UTF-8 text; save it in UTF-8.") from None
        except OSError as error:
            raise DataError(f"cannot read {self.file}: {error.strerror}.") from None


class _Delimited(_Lines):
    """CSV or TSV. The csv module reads it, since pyarrow cannot say which line a row came from."""

    missing = MISSING

    def _header(self) -> list[str]:
        with self._opened() as text:
            lines = list(islice(text, _TOP))
        self._start, self._heading_cells = 0, list[str]()
        if _BY_POSITION.fullmatch(self.form.label_column or ""):  # then there is no header
            first = next((line for line in lines if line.strip()), "")
            self._separator = "\t" if "\t" in first else max(",;|", key=first.count)
            return [f"column {n + 1}" for n in range(len(_cells_of(first, self._separator)))]
        # A title fills one cell, so a header of one, as in a file without labels, is a last resort.
        for least, (number, line), separator in product((2, 1), enumerate(lines), _SEPARATORS):
            cells = _cells_of(line, separator)
            is_wide = sum(map(bool, cells)) >= least and (least == 2 or number == 0)
            if is_wide and headed(cells, self.form.headings):
                self._start, self._separator = number + 1, separator
                return self._names_of(cells, title=lines[:number])
        raise DataError(
            f"{self.file} has no header with a column of labels; set data.label_column to its "
            "heading, or in a file without a header to its position, as in `column 1`."
        )

    def _names_of(self, cells: list[str], title: list[str]) -> list[str]:
        if any(line.strip() for line in title):
            self.notes.append(f"Ignored the title of {self.file.name}, down to line {len(title)}.")
        self._heading_cells = cells
        # A column without a heading is an index, as pandas writes it.
        names = [heading or f"Unnamed: {n}" for n, heading in enumerate(cells)]
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise DataError(f"{self.file} repeats the headings {some(twice)}; make each its own.")
        return names

    def _rows(self) -> Iterator[_Row]:
        width = len(self.names)
        with self._opened() as text:
            # Strictly, since a quotation mark left open would swallow rows without a sign.
            reader = csv.reader(
                islice(text, self._start, None),
                delimiter=self._separator,
                skipinitialspace=True,
                quoting=csv.QUOTE_MINIMAL if self.form.quoted else csv.QUOTE_NONE,
                strict=True,
            )
            line = self._start + 1
            try:
                for raw in reader:
                    cells = _trimmed(raw)
                    if len(cells) > width:
                        raise DataError(
                            f"{self.file}, line {line}: {len(cells)} cells for {width} columns; "
                            f"name every column, and put a value that holds {self._separator!r} "
                            "in quotes."
                        )
                    if cells and cells != self._heading_cells:  # joined files repeat it
                        yield line, cells + [""] * (width - len(cells))
                    line = self._start + reader.line_num + 1
            except csv.Error as error:
                raise DataError(
                    f"{self.file}, line {line}: {error}; look for a quotation mark left open, or "
                    "set data.quoted: false if such marks are part of the text."
                ) from None


def _cells_of(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        return _trimmed(next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
    return []


def _trimmed(raw: list[str]) -> list[str]:
    cells = [cell.strip() for cell in raw]
    while cells and not cells[-1]:
        cells.pop()
    return cells


class _JsonLines(_Lines):
    def _header(self) -> list[str]:
        first = islice(self._objects(), _TOP)
        return list(dict.fromkeys(key for _, found in first for key in found))

    def _rows(self) -> Iterator[_Row]:
        known = set(self.names)
        for line, found in self._objects():
            if late := headed(found.keys() - known, SPLIT_HEADINGS):
                raise DataError(
                    f"{self.file}, line {line} has a {late[0]}, which the first lines lack; give "
                    "it in every line."
                )
            yield line, [found.get(name) for name in self.names]

    def _objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        with self._opened() as text:
            for number, line in enumerate(text, 1):
                if not line.strip():
                    continue
                try:
                    found = json.loads(line)
                except (ValueError, RecursionError):
                    found = None
                if not isinstance(found, dict):
                    raise DataError(
                        f"{self.file}, line {number} is not one JSON object; write each example "
                        'on a line of its own, as in {"text": "Hello", "label": "greeting"}.'
                    )
                yield number, found


class _Parquet(Sheet):
    def __init__(self, file: Path, form: Format) -> None:
        super().__init__(file, form)
        with self._opened() as parquet:
            self._schema = parquet.schema_arrow
            self.names = self._schema.names
            first = next(parquet.iter_batches(_TOP), None)
            self.top = first.to_pydict() if first else {name: [] for name in self.names}

    def read(
        self, words: Sequence[str], numbers: Sequence[str]
    ) -> tuple[dict[str, list[Any]], np.ndarray]:
        with self._opened() as parquet:
            found: dict[str, list[Any]] = parquet.read(list(words)).to_pydict()
            count = parquet.metadata.num_rows
            if not (numbers and count):
                return found, np.zeros((count, 0), np.float32)
            width = len(self._vector([self.top[name][0] for name in numbers], numbers, 0))
            values, start = np.empty((count, width), np.float32), 0
            for batch in parquet.iter_batches(rows_at_once(width), columns=list(numbers)):
                heartbeat.beat()
                values[start : start + len(batch)] = self._block(
                    batch.select(numbers), width, start
                )
                start += len(batch)
        return found, values

    def place(self, row: int) -> str:
        return f"{self.file}, row {row}"

    def class_names(self, column: str) -> list[str]:
        return stated_names(self._schema, column)

    def _block(self, batch: pa.RecordBatch, width: int, start: int) -> np.ndarray:
        with suppress(pa.ArrowException, ValueError):
            block = np.column_stack([_as_matrix(column) for column in batch.columns])
            if width and block.shape[1] == width and np.isfinite(block).all():
                return block
        # Something is amiss, and reading row by row says what.
        names, vectors = batch.schema.names, []
        for row, cells in enumerate(zip(*batch.to_pydict().values(), strict=True), start):
            vectors.append(self._vector(cells, names, row))
            self._check_width(len(vectors[-1]), width, names, row)
        return np.stack(vectors)

    @contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        try:
            # With a buffer, pyarrow reads a column page by page, and not a whole row group at once.
            with pq.ParquetFile(self.file, buffer_size=1 << 20, pre_buffer=False) as parquet:
                yield parquet
        except (pa.ArrowException, OSError) as error:
            raise DataError(
                f"cannot read {self.file} ({error}); fetch it again, in a clone by `git lfs pull`."
            ) from None


def _as_matrix(column: pa.Array) -> np.ndarray:
    """Return a row of numbers for each cell, where a missing one is NaN."""
    count = len(column)
    if pa.types.is_nested(column.type):
        if column.null_count or len(pc.list_value_length(column).unique()) > 1:
            raise ValueError("the lists differ in length")
        column = column.flatten()
    values = column.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
    return np.asarray(values).reshape(count, -1)
