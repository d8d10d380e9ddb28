"""Tables of texts or of vectors: which columns hold what, and the `Source` that they make."""

import re
import reprlib
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from stabgap.data.readers import lists, tables
from stabgap.data.readers.files import (
    IMAGE_SUFFIXES,
    holds_only_folders,
    is_image,
    subfolders,
    suffix_of,
)
from stabgap.data.readers.parquet import shards_by_split, shards_in
from stabgap.data.readers.sheets import JSON_LINES, Format, Sheet, is_number, open_sheet
from stabgap.data.readers.tables import Record, Table, TableReader, headed, plain, stated_column
from stabgap.data.source import Rows, Source
from stabgap.data.text import tidy
from stabgap.data.vectors import heading_order
from stabgap.errors import DataError, SpecError, some

SUFFIXES = (*lists.SUFFIXES, *JSON_LINES)
_LABEL_HEADINGS = tables.LABEL_HEADINGS | {"intent", "sentiment", "topic", "emotion"}
_TEXT_HEADINGS = {"text", "texts", "sentence", "utterance", "query", "question", "review"}
_TEXT_HEADINGS |= {"content", "message", "tweet", "comment", "document", "body"}
_NO_FEATURE = re.compile(
    r"(row|sample|example)?(id|idx|index)|unnamed[0-9]+|indexlevel[0-9]+|(k|cv)?folds?(id)?"
    r"|(label|class|target|category)(text|name|id|idx|index|num|number|code|encoded)"
)
"""Headings of columns that number the rows or repeat the label, and so could give it away."""
_FRACTION = re.compile(r"-?[0-9]*\.[0-9]*[1-9][0-9]*(e-[0-9]+)?")
_NEARBY_FOLDERS = 200


def files_by_split(path: Path, notes: list[str]) -> list[tuple[str, Path]]:
    """Return each file with its split, the training files first."""
    if suffix_of(path.name) == "parquet" or (path.is_dir() and shards_in(path)):
        return shards_by_split(path, notes)
    return list(lists.lists_by_split(path, notes, SUFFIXES).items())


class _RowReader(ABC):
    """Reads a data set's files. Labels and splits are found as in a list of images."""

    _last: ClassVar[dict[object, Source[Rows]]] = {}
    """What was read last, since the next run in this process is likely to want the same."""

    def __init__(self, config: Any) -> None:
        self.config = config
        self.labels = TableReader(config, _LABEL_HEADINGS)
        self.notes = self.labels.notes
        self.stated_order: dict[str, int] = {}

    @abstractmethod
    def inputs_in(self, sheet: Sheet, candidates: list[str]) -> list[str]:
        """Choose the columns of inputs, among those that give no label, split or domain."""

    @abstractmethod
    def read_sheet(
        self, sheet: Sheet, words: list[str], inputs: list[str]
    ) -> tuple[dict[str, list[Any]], np.ndarray]:
        """Return the cells of the columns `words`, and the table of inputs."""

    def stated_inputs(self) -> list[str]:
        """Return the columns of inputs that the spec names."""
        return []

    def read(self, path: Path) -> Source[Rows]:
        files = files_by_split(path, self.notes)
        stats = [(file, file.stat()) for _, file in files]
        versions = [(file, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in stats]
        key = repr((versions, self.config, self.notes))
        if (source := self._last.get(key)) is None:
            self._last.clear()
            source = self._last[key] = self._source(path, files)
        return source

    def _source(self, path: Path, files: list[tuple[str, Path]]) -> Source[Rows]:
        config, parts = self.config, list[np.ndarray]()
        splits: dict[str, list[Record]] = {}
        headings = {*_LABEL_HEADINGS, *_TEXT_HEADINGS}
        for file_split, file in files:
            stated = [name for name in (config.label_column, *self.stated_inputs()) if name]
            form = Format(
                headings | set(map(plain, stated)),
                config.label_column,
                config.quoted,
                getattr(config, "decimal_comma", False),
            )
            sheet = open_sheet(file, form)
            start, (part, found) = sum(map(len, parts)), self._labelled(sheet, file_split)
            if not found:
                continue
            if parts and part.shape[1:] != parts[0].shape[1:]:
                raise DataError(
                    f"{file} has {part.shape[1]} numbers in a row, and {files[0][1]} has "
                    f"{parts[0].shape[1]}; give every file the same."
                )
            parts.append(part)
            for split, rows in found.items():
                splits.setdefault(split, []).extend(Record(start + n, *rest) for n, *rest in rows)
        everything = [record for records in splits.values() for record in records]
        if len({bool(record.domain) for record in everything}) > 1:
            raise DataError(f"only some examples in {path} have a domain; give one for each.")
        classes = lists.class_names(Counter(record.label for record in everything), path, config)
        if any(label != name for label, name in classes.items()):
            for records in splits.values():
                records[:] = [record._replace(label=classes[record.label]) for record in records]
        source = tables.source_of(splits, self.notes, self._order, noun="examples")
        table = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return tables.as_rows(source, dict.fromkeys(("train", "test", "val"), table))

    def _order(self, classes: Collection[str]) -> list[str]:
        in_order = tables.in_plain_order(classes)
        return sorted(in_order, key=lambda name: self.stated_order.get(name, 0))

    def _labelled(
        self, sheet: Sheet, file_split: str
    ) -> tuple[np.ndarray, dict[str, list[tuple[int, str, str]]]]:
        """Return a file's inputs, and for each split its rows with their labels and domains."""
        self.notes += sheet.notes
        if sheet.problem:
            raise sheet.problem
        if not any(sheet.top.values()):
            raise DataError(f"{sheet.file} has no rows; add some, or remove it.")
        words = self._word_columns(sheet)
        if not (headed(words, _LABEL_HEADINGS) or self.config.label_column):
            if file_split != "train":
                self.notes.append(f"Ignored {sheet.file}, which has no labels.")
                return np.zeros(0), {}
            raise DataError(
                f"{sheet.file}: no heading says which of {some(sheet.names)} holds the labels; "
                "set data.label_column."
            )
        if file_split == "train" and self.config.label_column:
            stated_column(sheet.names, self.config.label_column, "data.label_column", sheet.file)
        inputs = self.inputs_in(sheet, [name for name in sheet.names if name not in words])
        used = {*words, *inputs}
        if unused := [name for name in sheet.names if name not in used]:
            self.notes.append(f"Ignored columns of {sheet.file.name}: {some(unused)}.")
        raw, part = self.read_sheet(sheet, words, inputs)
        cells = {name: _as_words(raw[name], sheet.class_names(name)) for name in words}
        domain = headed(words, {"domain"} - {plain(self.config.label_column or "")})
        domains = cells.pop(domain[0]) if domain else [""] * len(part)
        table = Table(sheet.file, cells, sheet.place, sheet.missing)
        column, found = self.labels.read(table, file_split)
        if column:
            names = sheet.class_names(column)
            self.stated_order |= {name: n for n, name in enumerate(names)}
            for labels in found.values():
                self._check_labels(table, labels, names)
        return part, {
            split: [(row, label, domains[row]) for row, label in labels.items()]
            for split, labels in found.items()
        }

    def _word_columns(self, sheet: Sheet) -> list[str]:
        """Return the columns that could give a row's label, split or domain."""
        config = self.config
        stated = {plain(name) for name in (config.label_column, config.split_column) if name}
        headings = {*_LABEL_HEADINGS, *tables.SPLIT_HEADINGS, "domain", *stated}
        # Beside other labels, `y` is a coordinate.
        if "y" not in stated and (
            config.label_column or headed(sheet.names, _LABEL_HEADINGS - {"y"})
        ):
            headings.remove("y")
        taken = set(headed(sheet.names, set(map(plain, self.stated_inputs())) - stated))
        return [
            name
            for name in sheet.names
            if name not in taken
            and (plain(name) in headings or tables.marks_splits(name, _as_words(sheet.top[name])))
        ]

    def _check_labels(self, table: Table, labels: dict[int, str], names: list[str]) -> None:
        for label, row in {label: row for row, label in reversed(labels.items())}.items():
            lists.check_label(label, table, row)
            if label.startswith(("[", "{")) and label.endswith(("]", "}")):
                problem = "is a list (multi-label); give each example one label"
            elif names and label not in (*names, "-1"):
                problem = "is none of the classes that the file lists"
            elif _FRACTION.fullmatch(label) and not self.config.match_case:
                problem = (
                    "is a fraction and not a class; name the column of classes in "
                    "data.label_column, or set data.match_case to true if it is a class"
                )
            else:
                continue
            raise DataError(f"{table.place(row)}: the label {reprlib.repr(label)} {problem}.")


def _as_words(cells: list[Any], class_names: Collection[str] = ()) -> list[str]:
    """Write cells of any format as a CSV file would have them."""
    names: dict[object, str] = {None: ""} | dict(enumerate(class_names))

    def word(cell: Any) -> str:
        if isinstance(cell, float) and not is_number(cell):
            return ""
        if isinstance(cell, float) and cell.is_integer():
            cell = int(cell)
        if not isinstance(cell, list | dict) and cell in names:
            return names[cell]
        return " ".join(unicodedata.normalize("NFC", str(cell)).split())

    return [word(cell) for cell in cells]


class TextReader(_RowReader):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._column: str | None = config.text_column
        """Once the training file is read, the other files must have its column."""

    def stated_inputs(self) -> list[str]:
        return [self._column] if self._column else []

    def inputs_in(self, sheet: Sheet, candidates: list[str]) -> list[str]:
        if self._column:
            return [stated_column(sheet.names, self._column, "data.text_column", sheet.file)]
        others = [name for name in candidates if not _NO_FEATURE.fullmatch(plain(name))]
        found = headed(candidates, {"text"}) or headed(candidates, _TEXT_HEADINGS) or others
        if len(found) != 1:
            raise DataError(
                f"{sheet.file}: no heading says which of {some(found or sheet.names)} holds the "
                "texts; set data.text_column."
            )
        self._column = found[0]
        return found

    def read_sheet(
        self, sheet: Sheet, words: list[str], inputs: list[str]
    ) -> tuple[dict[str, list[Any]], np.ndarray]:
        (column,) = inputs
        cells, _ = sheet.read([*words, column], ())
        texts = np.empty(len(cells[column]), object)
        for row, cell in enumerate(cells.pop(column)):
            where = f"{sheet.place(row)}, column {column}"
            if isinstance(cell, int | float) and is_number(cell):  # as a spreadsheet stores "42"
                cell = str(cell)
            if cell is not None and not isinstance(cell, str):
                raise DataError(f"{where}: {reprlib.repr(cell)} is not a text; give one.")
            if not (text := tidy(cell or "")):
                raise DataError(f"{where}: the text is missing; give one, or remove the row.")
            if re.search("[\ud800-\udfff]", text):  # JSON can write half of an emoji
                raise DataError(f"{where}: the text holds half of a character; mend or remove it.")
            texts[row] = text
        return cells, texts


class VectorReader(_RowReader):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._columns: list[str] = config.feature_columns or []
        """Once the training file is read, the other files must have its columns, in any order."""

    def stated_inputs(self) -> list[str]:
        return self._columns

    def _source(self, path: Path, files: list[tuple[str, Path]]) -> Source[Rows]:
        source, columns = super()._source(path, files), self._columns
        if len(columns) != source.train.table.shape[1]:  # some hold lists
            return source
        table, order = source.train.table, heading_order(columns)
        if order != sorted(order):
            table = table.take(order, axis=1)
        source.notes.append(f"The features are the columns {some(columns[n] for n in order)}.")
        return source.with_splits(lambda rows: replace(rows, table=table, columns=columns))

    def inputs_in(self, sheet: Sheet, candidates: list[str]) -> list[str]:
        file = sheet.file
        if self._columns:
            names = set(sheet.names)
            return [
                name
                if name in names
                else stated_column(sheet.names, name, "data.feature_columns", file)
                for name in self._columns
            ]
        ignored = {
            stated_column(sheet.names, name, "data.ignore_columns", file)
            for name in self.config.ignore_columns
        }
        found = [n for n in candidates if n not in ignored and not _NO_FEATURE.fullmatch(plain(n))]
        if len(listed := [name for name in found if sheet.holds_lists(name)]) > 1:
            raise DataError(
                f"{file} has lists of numbers in the columns {some(listed)}; set "
                "data.feature_columns to one, or to several to join them."
            )
        if not found:
            raise DataError(
                f"{file} has no column of numbers beside {some(sheet.names)}; add some."
            )
        self._columns = listed or found
        return self._columns

    def read_sheet(
        self, sheet: Sheet, words: list[str], inputs: list[str]
    ) -> tuple[dict[str, list[Any]], np.ndarray]:
        return sheet.read(words, inputs)


def reader_for_rows(path: Path, label_column: str | None) -> str | None:
    """Name a table's reader by its first rows: `text`, `vectors`, or None if it may list images."""
    try:
        file = files_by_split(path, [])[0][1]
        headings = {*_LABEL_HEADINGS, *_TEXT_HEADINGS, plain(label_column or "label")}
        sheet = open_sheet(file, Format(headings, label_column))
    except DataError:
        return None
    others = [name for name in sheet.names if plain(name) not in headings - _TEXT_HEADINGS]
    embedded = [name for name in others if sheet.holds_lists(name)]
    texts = headed(others, _TEXT_HEADINGS)
    cells = [cell for name in others if name not in texts for cell in sheet.top[name]]
    if any(
        isinstance(cell, bytes) or (isinstance(cell, dict) and "bytes" in cell) for cell in cells
    ):
        return None
    # Beside the files of a list, numbers may be boxes. Other formats cannot be lists of images.
    if suffix_of(file.name) in lists.SUFFIXES or not embedded:
        if any(isinstance(cell, str) and is_image(cell) for cell in cells):
            return None
        if _may_name_images(sheet, headed(others, lists.FILE_HEADINGS), surely=bool(texts)):
            return None
    if embedded and texts:
        raise SpecError(
            "data.name",
            f"{file} has both texts, in {texts[0]}, and vectors, in {embedded[0]}; "
            "set this to text or to vectors.",
        )
    if embedded:
        return "vectors"
    features = [name for name in others if not _NO_FEATURE.fullmatch(plain(name))]
    values = [cell for name in features for cell in sheet.top[name]]
    if not texts and any(is_number(str(cell).replace(",", ".")) for cell in values):
        return "vectors"
    has_sentences = any(isinstance(cell, str) and " " in cell for cell in values)
    return "text" if texts or has_sentences else None


def _may_name_images(sheet: Sheet, columns: list[str], *, surely: bool) -> bool:
    """Tell whether a column of ids may name images, without suffixes, where a list's usually are.

    Any image there makes it so, unless `surely` asks for the one that the first row names. The
    time that this takes does not grow with the data.
    """
    home, ids = sheet.file.parent, [cell for name in columns for cell in sheet.top[name][:1]]
    names = [f"{stem}.{suffix}" for stem in ids for suffix in IMAGE_SUFFIXES]
    with suppress(DataError, OSError):
        beside = [f for f in subfolders(home.parent) if re.search("image|img", f.name.lower())]
        folders = [home, *beside] if columns else []
        for folder in islice(folders, _NEARBY_FOLDERS):
            if holds_only_folders(folder):
                folders += subfolders(folder)
            elif not surely or any((folder / name).is_file() for name in names):
                return True
    return False
