"""From the columns of a list or a Parquet file to labelled rows, and from those to a `Source`.

A column is taken by its heading, or where the table has no other reading. In any other case the
table is refused, and the message names the field that settles the doubt.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stabgap.data.readers import split_names
from stabgap.data.readers.split_names import split_in, unlabelled
from stabgap.data.source import Rows, Source, Split
from stabgap.errors import DataError, some

LABEL_HEADINGS = {"label", "labels", "class", "classname", "classid", "category", "target", "y"}
LABEL_HEADINGS |= {"finelabel", "species", "breed", "diagnosis"}
MINUS_ONE = (
    "the label -1 usually marks an example that has none; set data.minus_one to unlabelled to "
    "leave such examples out, or to class if it is a class"
)
IF_NOT_IMAGES = "For a table of texts or of numbers, set data.name to text or to vectors."
SPLIT_HEADINGS = {"split", "set", "subset", "partition", "dataset", "usage"}
_NEVER_LABELS = re.compile(r"(k|cv)?folds?(id)?|id|index")
_FLAGS = dict.fromkeys(("true", "yes", "1", "1.0"), True)
_FLAGS |= dict.fromkeys(("false", "no", "0", "0.0"), False)

ClassOrder = Callable[[Collection[str]], list[str]]


class Table(NamedTuple):
    file: Path
    cells: dict[str, list[str]]
    """Each column's text by its heading, without the column of images."""
    place: Callable[[int], str]
    """Says where a row is, for a message."""
    missing: str = ""
    """A pattern for the ways in which a missing label is written."""
    folders: list[str] | None = None
    """Each image's folder, if those could be the classes."""


class Record(NamedTuple):
    file: Any
    """An image's path, or the position of a vector or a text in its table."""
    label: str
    domain: str = ""


def plain(name: str) -> str:
    """Drop a name's letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def headed(names: Collection[str], headings: Collection[str]) -> list[str]:
    """Return the names that are among these plain headings."""
    return [name for name in names if plain(name) in headings]


def stated_column(names: Collection[str], stated: str, field: str, file: Path) -> str:
    found = [name for name in names if name == stated] or headed(names, {plain(stated)})
    if len(found) != 1:
        raise DataError(
            f"{field}: {file} has {len(found)} columns named {stated!r}; name one of {some(names)}."
        )
    return found[0]


class TableReader:
    """Finds the labels and splits in a data set's tables, of which the training one comes first."""

    def __init__(self, config: Any, label_headings: Collection[str] = LABEL_HEADINGS) -> None:
        self.config, self._label_headings = config, label_headings
        self.notes: list[str] = []
        self._training_label: str | None = None
        self._training_others: set[str] = set()

    def read(self, table: Table, split: str) -> tuple[str | None, dict[str, dict[int, str]]]:
        """Return the column of labels, and each split's labels by row. `split` is the table's."""
        split_column = self._split_column(table, split)
        names = [name for name in table.cells if name != split_column]
        column = self._label_among(names, table, split)
        if others := [name for name in names if name != column]:
            self.notes.append(f"Ignored columns of {table.file.name}: {some(others)}.")
        if split == "train":
            self._training_label, self._training_others = column, set(map(plain, others))
        if column:
            cells = table.cells[column]
        elif table.folders and not self._training_label:
            cells = table.folders
            self.notes.append(f"{table.file.name} has no labels, so the folders are the classes.")
        elif split == "train":
            raise DataError(f"{table.file} has no column of labels; add one named label.")
        else:
            self.notes.append(unlabelled(table.file))
            return None, {}
        splits = self._splits(table, split_column, split) if split_column else [split] * len(cells)
        found: dict[str, dict[int, str]] = {}
        for row, cell in enumerate(cells):
            found.setdefault(splits[row], {})[row] = cell
        return column, self._labelled(table, found, set(cells))

    def _labelled(
        self, table: Table, splits: dict[str, dict[int, str]], cells: set[str]
    ) -> dict[str, dict[int, str]]:
        """Leave out a held-out split that has no labels, and refuse any other missing label."""
        missing = {cell for cell in cells if re.fullmatch(table.missing, cell)}
        marks = {cell for cell in cells if re.fullmatch(r"-1([.,]0+)?", cell)}
        minus_one = "class" if self.config.legacy_reading else self.config.minus_one
        for name, labels in list(splits.items()):
            if name != "train" and set(labels.values()) <= missing | marks:
                self.notes.append(unlabelled(f"the {name} split in {table.file}"))
                del splits[name]
                continue
            for row, label in list(labels.items()):
                if label in missing:
                    raise DataError(
                        f"{table.place(row)}: the label is missing ({label!r}); give one, or "
                        "remove the row. If that is a class, rename it."
                    )
                if label in marks and minus_one is None:
                    raise DataError(f"{table.place(row)}: {MINUS_ONE}.")
                if label in marks and minus_one == "unlabelled":
                    del labels[row]
        return splits

    def _label_among(self, names: list[str], table: Table, split: str) -> str | None:
        if stated := self.config.label_column:
            if split != "train" and not headed(names, {plain(stated)}):
                return None
            return stated_column(names, stated, "data.label_column", table.file)
        if split != "train" and not self.config.legacy_reading:
            if len(same := headed(names, {plain(self._training_label or "")})) == 1:
                return same[0]
            # What is no label in the training table is none in a test table.
            names = [name for name in names if plain(name) not in self._training_others]
        by_heading = headed(names, {"label"}) or headed(names, self._label_headings)
        found = by_heading or names
        if not found or (split != "train" and not by_heading and len(found) > 1):
            return None
        if len(found) > 1 or not (by_heading or self._has_one_reading(found[0], table, split)):
            raise DataError(
                f"{table.file}: no heading says whether the labels are in {some(found)}; set "
                "data.label_column, and use that heading in every file that has labels. A column "
                "for each class (one-hot or multi-label) is not read."
            )
        return found[0]

    def _has_one_reading(self, only: str, table: Table, split: str) -> bool:
        """Tell whether a table's only column can be nothing but the labels."""
        if self.config.legacy_reading:
            return True
        if re.fullmatch("column [0-9]+", only):  # the list has no header
            return not self._training_others
        if split != "train" or _NEVER_LABELS.fullmatch(plain(only)):
            return False
        cells, folders = table.cells[only], table.folders or table.cells[only]
        return len(set(zip(cells, folders, strict=True))) == len(set(cells)) == len(set(folders))

    def _split_column(self, table: Table, split: str) -> str | None:
        stated, cells = self.config.split_column, table.cells
        if stated and (split == "train" or headed(cells, {plain(stated)})):
            return stated_column(cells, stated, "data.split_column", table.file)
        if stated is not None:
            return None
        names = [name for name in cells if plain(name) != plain(self.config.label_column or "")]
        found = [n for n in headed(names, SPLIT_HEADINGS) if any(map(split_in, set(cells[n])))]
        if split == "train" and not self.config.legacy_reading:
            found = [name for name in names if name in found or marks_splits(name, cells[name])]
            if len(found) > 1:
                raise DataError(
                    f"{table.file}: the splits could be in any of the columns {some(found)}; set "
                    "data.split_column to one of them, or to false for none."
                )
        return found[0] if found else None

    def _splits(self, table: Table, heading: str, split: str) -> list[str]:
        """Return each row's split, from the column with this heading."""
        cells = table.cells[heading]
        splits = {cell: split_in(cell) or "" for cell in set(cells)}
        if (marked := split_in(heading)) and all(cell.lower() in _FLAGS for cell in splits):
            unmarked = "val" if marked == "train" else "train"
            splits = {cell: marked if _FLAGS[cell.lower()] else unmarked for cell in splits}
        # A set that was split anew keeps its old column, by which test files would be trained on.
        doubted = split != "train" and not (self.config.split_column or self.config.legacy_reading)
        for row, cell in enumerate(cells):
            if not splits[cell] or (doubted and splits[cell] == "train"):
                wanted = f"{split}, as the file is named," if splits[cell] else "train, test or val"
                raise DataError(
                    f"{table.place(row)}: {heading} is {cell!r}; write {wanted} there, "
                    "or set data.split_column to false if that column does not give the split."
                )
        return [splits[cell] for cell in cells]


def marks_splits(heading: str, cells: list[str]) -> bool:
    values = {cell.lower() for cell in set(cells)} - {""}
    if not values or plain(heading) in LABEL_HEADINGS:
        return False
    if plain(heading) in SPLIT_HEADINGS:  # A `dataset` column may only say where images are from.
        return plain(heading) in ("split", "partition") or all(map(str.isdigit, values))
    if split_in(heading) and split_names.other_words(heading) in ((), ("is",)):  # as `is_valid`
        return values <= _FLAGS.keys()
    return values <= split_names.PLAIN_NAMES.keys() and values != {"valid"}


def in_plain_order(names: Collection[str]) -> list[str]:
    """Sort by value if all names are whole numbers, and otherwise by character."""
    numbers = all(re.fullmatch("-?[0-9]{1,30}", name) for name in names)
    return sorted(sorted(names), key=int) if numbers else sorted(names)


def source_of(
    splits: dict[str, list[Record]],
    notes: list[str],
    order: ClassOrder = in_plain_order,
    domains: Sequence[str] | None = None,
    noun: str = "images",
) -> Source:
    """Number the classes. Images come class by class, as from folders, so both give one run."""
    if not splits.get("train"):
        raise DataError(f"data.path: the data has no training {noun} with labels; add some.")
    classes = order({record.label for record in splits["train"]})
    numbers = {name: n for n, name in enumerate(classes)}
    if domains is None:
        domains = sorted({r.domain for records in splits.values() for r in records} - {""})
    places = {name: n for n, name in enumerate(domains)}
    read = {}
    for split, records in split_names.with_test(splits).items():
        if unknown := sorted({record.label for record in records} - numbers.keys()):
            raise DataError(
                f"the classes {some(unknown)} are in {split} but not in train; "
                f"add training {noun} of them, or remove them."
            )
        records = sorted(records, key=lambda record: numbers[record.label])
        read[split] = Split(
            [record.file for record in records],
            np.array([numbers[record.label] for record in records], np.int64),
            domains=np.array([places[r.domain] for r in records], np.int64) if domains else None,
        )
    notes = list(dict.fromkeys(notes))
    return Source(classes, read["train"], read.get("test"), read.get("val"), notes, list(domains))


def as_rows(source: Source, tables: Mapping[str, np.ndarray]) -> Source[Rows]:
    """Turn a source whose records were positions into rows of each split's table."""

    def rows(name: str, split: Split) -> Rows:
        return Rows(tables[name], np.array(split.images, np.int64), split.labels, split.domains)

    test, validation = source.test, source.validation
    return Source(
        source.classes,
        rows("train", source.train),
        rows("test", test) if test else None,
        rows("val", validation) if validation else None,
        source.notes,
        source.domains,
    )
