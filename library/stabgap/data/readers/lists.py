"""Lists of image files and their labels, as people and spreadsheets save them."""

import csv
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from stabgap import heartbeat
from stabgap.data.readers import files, tables
from stabgap.data.readers.files import files_in, is_image, name_of, subfolders, suffix_of
from stabgap.data.readers.split_names import by_split, split_in
from stabgap.data.readers.tables import Record, Table, headed, plain
from stabgap.data.source import Source
from stabgap.errors import DataError, some

SUFFIXES = ("csv", "tsv", "txt")
WORKBOOKS = ("xlsx", "xls", "ods")
FILE_HEADINGS = {"file", "filename", "filepath", "filepaths", "path", "image", "img", "fname"}
FILE_HEADINGS |= {"imageid", "imagename", "imagepath", "imagefile", "imgname", "imgpath"}
FILE_HEADINGS |= {"id", "idcode"}
MISSING = r"|-|\?|NA|<NA>|(?i:n/a|nan|null)|#[A-Z/0]{3,}[!?]|#N/A"


def lists_in(folder: Path, suffixes: Collection[str] = SUFFIXES) -> list[Path]:
    """Return the files that are lists by their names. A README.txt is not."""
    found = [
        file
        for file in files_in(folder, *suffixes)
        if suffix_of(file.name) != "txt" or split_in(file.stem) or "label" in file.stem.lower()
    ]
    inner = [place for place in subfolders(folder) if split_in(place.name)]
    return found + [file for place in inner for file in files_in(place, *set(suffixes) - {"txt"})]


def read_lists(path: Path, config: Any) -> Source:
    """Read one list, or a folder with a list for each split, as the spec's `data` section says."""
    reader = tables.TableReader(config)
    notes = reader.notes
    splits: dict[str, list[Record]] = {}
    for list_split, file in lists_by_split(path, notes).items():
        names, table = _read_table(file, config, notes)
        domain = headed(table.cells, {"domain"} - {plain(config.label_column or "")})
        domains = table.cells.pop(domain[0]) if domain else [""] * len(names)
        _, labels_by_split = reader.read(table, list_split)
        for split, labels in labels_by_split.items():
            paths = _find_files([names[row] for row in labels], split_in(file.stem) or split, file)
            for (row, label), image in zip(labels.items(), paths, strict=True):
                check_label(label, table, row)
                splits.setdefault(split, []).append(Record(image, label, domains[row]))
    everything = [record for records in splits.values() for record in records]
    if len({bool(record.domain) for record in everything}) > 1:
        raise DataError(f"only some images in {path} have a domain; give one for each.")
    classes = class_names(Counter(record.label for record in everything), path, config)
    for split, records in splits.items():
        # By file, so that sorting the rows in a spreadsheet changes no result.
        splits[split] = sorted({r._replace(label=classes[r.label]) for r in records})
        if repeated := len(records) - len(splits[split]):
            notes.append(f"Ignored {repeated} rows that repeat another row of the {split} split.")
        if twice := [file for file, n in Counter(r.file for r in splits[split]).items() if n > 1]:
            raise DataError(
                f"{path} gives {some(twice, 3)} more than one label, so the labels are "
                "multi-label; give each image one."
            )
    return tables.source_of(splits, notes)


def lists_by_split(
    path: Path, notes: list[str], suffixes: Collection[str] = SUFFIXES
) -> dict[str, Path]:
    """Return each split's list, the training list first."""
    if suffix_of(path.name) in WORKBOOKS:
        raise DataError(f"data.path: {path} is a workbook; save it as CSV in UTF-8.")
    if path.is_file():
        others = [file.name for file in files_in(path.parent, *suffixes) if file != path]
        if beside := some(name for name in others if split_in(name) in ("test", "val")):
            notes.append(f"Ignored {beside}; to use every list, point data.path at the folder.")
        return {"train": path}
    if not path.is_dir():
        raise DataError(f"data.path: {path} does not exist; point it at a list or its folder.")
    listed = lists_in(path, suffixes) or files_in(path, *suffixes)
    found = [str(file.relative_to(path)) for file in listed]
    chosen = by_split(found, path)
    if "train" not in chosen:
        rest = [name for name in found if not split_in(name) and "submission" not in name.lower()]
        if len(rest) != 1:
            raise DataError(
                f"data.path: {path} holds the lists {some(found) or '(none)'}; point it at one, "
                "or name them train.csv and test.csv."
            )
        chosen["train"] = rest[0]
    if unused := [name for name in found if name not in chosen.values()]:
        notes.append(f"Ignored lists that are not train, test or val: {some(unused)}.")
    return {split: path / chosen[split] for split in ("train", "test", "val") if split in chosen}


# From text to a table

_Row = tuple[int, list[str]]
"""A line's number and its cells."""
_SEPARATORS = "\t;|, "
"""Those that a name or a label is least likely to hold come first."""
_TOP = 50
"""The rows among which the header and the first image must be."""
_SUFFIX = rf"\.(?i:{'|'.join(files.IMAGE_SUFFIXES)})\b"
_UP_TO_FILE = re.compile(rf".*?{_SUFFIX}\W*")
_SWALLOWED = re.compile(f"\n.*{_SUFFIX}")
_SPACED = re.compile(rf'"?(.*?{_SUFFIX})"?\s+(.*)|(\S+)\s+"?(.*{_SUFFIX})"?')


def _read_table(file: Path, config: Any, notes: list[str]) -> tuple[list[str], Table]:
    """Return the images' names, and the other columns."""
    headings = {plain(config.file_column)} if config.file_column else FILE_HEADINGS
    # The csv module, since pyarrow and pandas cannot say which line a row came from.
    try:
        with file.open(encoding="utf-8-sig") as text:
            header, rows = _header_and_rows(list(text), headings, file, notes)
    except UnicodeDecodeError:
        raise DataError(f"{file} is not UTF-8 text; save it as CSV in UTF-8.") from None
    except csv.Error as error:
        raise DataError(f"{file}: {error}; look for a quotation mark left open.") from None
    except OSError as error:
        raise DataError(f"cannot read {file}: {error.strerror}.") from None
    file_column = _file_column(header, rows, config, file)
    names = [cells[file_column].replace("\\", "/") for _, cells in rows]
    has_suffixes = any(map(is_image, names))
    for (line, _), name in zip(rows, names, strict=True):
        if not name or (has_suffixes and not suffix_of(name)):
            raise DataError(
                f"{file}, line {line}: {name!r} is not an image file; mend or remove it."
            )
    columns: dict[str, list[str]] = {}
    for n, heading in enumerate(header):
        while heading in columns:
            heading += "'"
        # A column without a heading is an index, as pandas writes it.
        if heading and n != file_column:
            texts = (unicodedata.normalize("NFC", cells[n]) for _, cells in rows)
            columns[heading] = [" ".join(text.split()) for text in texts]
    folders = _folders(names)
    return names, Table(file, columns, lambda n: f"{file}, line {rows[n][0]}", MISSING, folders)


def _file_column(header: list[str], rows: list[_Row], config: Any, file: Path) -> int:
    if stated := config.file_column:
        return header.index(tables.stated_column(header, stated, "data.file_column", file))
    with_images = [n for _, cells in rows[:_TOP] for n, cell in enumerate(cells) if is_image(cell)]
    by_heading = [n for n, name in enumerate(header) if plain(name) in FILE_HEADINGS - {"id"}]
    ids = [n for n, name in enumerate(header) if plain(name) == "id"]
    found = list(dict.fromkeys(with_images + by_heading)) or ids
    if config.legacy_reading:
        return found[0]
    found = [n for n in by_heading if n in with_images] or found
    if len(found) > 1:
        raise DataError(
            f"{file}: the images could be in any of the columns {some(header[n] for n in found)}; "
            "set data.file_column."
        )
    return found[0]


def _folders(names: list[str]) -> list[str] | None:
    """Return each file's folder, if those lie side by side as class folders do."""
    paths = [name.rpartition("/")[0].rpartition("/") for name in names]
    folders = [name_of(folder) for _, _, folder in paths]
    classes = set(folders)
    side_by_side = len({above for above, _, _ in paths}) == 1 and len(classes) > 1 and all(classes)
    return folders if side_by_side and not all(map(split_in, classes)) else None


def _header_and_rows(
    lines: list[str], headings: Collection[str], file: Path, notes: list[str]
) -> tuple[list[str], list[_Row]]:
    """Parse a list. Without a header, its columns are named `column 1` and so on."""
    separator = _separator(lines)
    rows = list(_rows(lines, separator, headings))
    top = [cells for _, cells in rows[:_TOP]]
    first = next((n for n, cells in enumerate(top) if any(map(is_image, cells))), None)
    header_row = _header_row(top, first, headings)
    start = (first or 0) if header_row is None else header_row + 1
    if (first is None and header_row is None) or start == len(rows):
        raise DataError(
            f"{file} lists no image files; in UTF-8 text, give a file and its label on each line, "
            f"or name the column of files with data.file_column. {tables.IF_NOT_IMAGES}"
        )
    if header_row is None:
        start = 0 if start == 1 and _is_record(top[0], top[1:]) else start
        header = [f"column {n + 1}" for n in range(max(map(len, top[start:])))]
    else:
        header = top[header_row]
    if title := rows[: start if header_row is None else header_row]:
        notes.append(f"Ignored the title of {file.name}, down to line {title[-1][0]}.")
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
    return header, body


def _separator(lines: list[str]) -> str:
    """Sniff a row from the middle, which is no title, cut short of any free text."""
    top = [line.strip() for line in lines[: 10 * _TOP] if re.search(r"\w", line)]
    rows = [found[0] for line in top if (found := _UP_TO_FILE.match(line))] or top or [""]
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    # The space lets a list of one column have a separator too.
    return sniffer.sniff(rows[len(rows) // 2] + " ", _SEPARATORS).delimiter


def _header_row(top: list[list[str]], first: int | None, headings: Collection[str]) -> int | None:
    """Find the header. `first` is the first row with an image, or None for ids without suffixes."""
    above = top[:first]
    named = [n for n, cells in enumerate(above) if headed(cells, headings)]
    # A title fills one cell, where a header stands above the files and above their labels.
    wide = [n for n in named if _is_wide(above[n])]
    if first is None:
        return next(iter(wide or named), None)
    if wide:
        return wide[-1]
    if above and _is_wide(above[-1]) and not _is_record(above[-1], top[first:]):
        return first - 1
    return first - 1 if first - 1 in named else None


def _is_wide(cells: list[str]) -> bool:
    return sum(map(bool, cells)) > 1


def _is_record(cells: list[str], below: list[list[str]]) -> bool:
    """Tell a row whose file has lost its suffix from a header: its label comes again below."""
    others = {cell for row in below if row != cells for cell in row}
    return _is_wide(cells) and any(cell in others for cell in cells if cell)


def _rows(lines: list[str], separator: str, headings: Collection[str]) -> Iterator[_Row]:
    """Split lines into cells, and drop empty rows, comments, and empty cells at a row's end."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    parsed: Iterator[_Row]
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
    """Split a line at the file's suffix, so that both its name and its label may hold spaces."""
    if line.startswith("#"):
        return [line]
    if found := _SPACED.fullmatch(line):
        return [cell.strip('"') for cell in found.groups() if cell is not None]
    words = [word.strip('"') for word in line.split()]
    is_header = headed(words, headings) and headed(words, tables.LABEL_HEADINGS)
    return words if len(words) == 2 or is_header else [line]


# From labels to classes

# 1,000 may be a thousand, and 1E3 a code.
_NUMBER = re.compile(r"-?[0-9]{1,30}(?:[.,](?!000$)[0-9]{1,30})?(?:[eE]\+[0-9]{2})?")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_SEVERAL_NUMBERS = re.compile(r"\[?[0-9]+(?:(?:\s+|\s*[;|]\s*|,\s+)[0-9]+)+]?")


def check_label(label: str, table: Table, row: int) -> None:
    if _CONTROL.search(label):
        raise DataError(f"{table.place(row)}: {label!r} holds a control character; remove it.")
    if _SEVERAL_NUMBERS.fullmatch(label):
        raise DataError(
            f"{table.place(row)}: {label!r} is several labels (multi-label); give each row one."
        )


def class_names(counts: Counter[str], path: Path, config: Any) -> dict[str, str]:
    """Return the class of each label as it is written."""
    numbers = {label: number for label in counts if (number := _whole_number(label))}
    if len(numbers) == len(counts):
        if config.legacy_reading or config.match_case is False:
            return numbers
        padded = {label: label for label in counts if re.match("0[0-9]", label)}
        if config.match_case:
            codes = numbers | padded
            return codes if len(set(codes.values())) > len(set(numbers.values())) else numbers
        # A spreadsheet makes 1 of 01, but never 001: those are codes, and are refused below.
        if len(padded) == len({numbers[label] for label in padded}):
            return numbers
    if config.match_case:
        return {label: label for label in counts}
    usual: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        other = usual.setdefault(_look(label), label)
        if other.casefold() != label.casefold():
            raise DataError(
                f"{path} has the labels {other!r} and {label!r}, which look alike; write them the "
                "same if they are one class, or set data.match_case to true if they are two."
            )
        if other != label and config.match_case is None:
            raise DataError(
                f"{path} has the labels {other!r} and {label!r}, which differ only in letter case; "
                "set data.match_case to false if they are one class, or to true if they are two."
            )
        parts = set(re.findall(r"[^\s,;|\[\]'\"]+", label))
        if len(parts) > 1 and parts <= counts.keys() and not config.legacy_reading:
            raise DataError(
                f"{path} has the label {label!r}, which is made of other labels (multi-label); "
                "give each row one, or set data.match_case to true if it is a class."
            )
    return {label: usual[_look(label)] for label in counts}


def _whole_number(label: str) -> str | None:
    """Return 3 for the 3.0 or 3.00E+00 that a spreadsheet may have made of it."""
    if not _NUMBER.fullmatch(label):
        return None
    number = Decimal(label.replace(",", "."))
    return str(int(number)) if number == int(number) else None


def _look(label: str) -> str:
    """Return what a person sees: no invisible marks, wide letters or stray punctuation."""
    shown = (c for c in unicodedata.normalize("NFKC", label) if unicodedata.category(c) != "Cf")
    text = "".join(shown).casefold().rstrip(".,;:'\" ").lstrip("'\" ")
    return _whole_number(text) or text


# From names to files


def _find_files(names: list[str], split: str, listing: Path) -> list[str]:
    """Return a path for each name. One that leads to no file is later reported as unreadable."""
    home, above = listing.parent, listing.parent.parent
    paths = _joined(names, listing) or [f"{home}/{name}" for name in names]
    if all(map(_exists, paths)):
        return paths
    if any(map(_exists, found := _searched(names, split, listing, paths, home, [home]))):
        return found
    # Paths from another machine lose what they all begin with, one folder at a time.
    for slash in re.finditer("/", os.path.commonprefix(names)):  # noqa: RUF071 (cut at a slash)
        if tails := _joined([name[slash.end() :] for name in names], listing):
            return tails
    beside = [f for f in subfolders(above) if re.search("image|img", f.name.lower()) and f != home]
    if any(map(_exists, found := _searched(names, split, listing, paths, above, beside))):
        return found
    raise DataError(
        f"none of the files in {listing}, such as {names[0]}, is under {home}; "
        "put the list beside the images' folder, or give their paths from the list's folder. "
        f"{tables.IF_NOT_IMAGES}"
    )


def _joined(names: list[str], listing: Path) -> list[str] | None:
    """Join the names to the list's folder, or to the one above, if most of them are there."""
    for base in (listing.parent, listing.parent.parent):
        paths = [os.path.normpath(os.path.join(base, name)) for name in names]  # noqa: PTH118
        if 2 * sum(map(_exists, paths)) > len(paths):
            return paths
    return None


def _searched(
    names: list[str], split: str, listing: Path, paths: list[str], base: Path, folders: list[Path]
) -> list[str]:
    """Mend `paths` by a search of `folders`, in any letter case, and with or without a suffix."""
    keys = [name_of(os.path.normpath(name)).casefold() for name in names]
    matches: dict[str, list[str]] = {key: [] for key in keys}
    depths = {key.count("/") + 1 for key in keys}
    start = len(str(base))
    for file in (file for folder in folders for file in files.image_files(folder)):
        parts = name_of(file[start:]).casefold().split("/")
        for tail in {"/".join(parts[-depth:]) for depth in depths}:
            for key in (tail, tail.rpartition(".")[0]):
                if key in matches:
                    matches[key].append(file)

    def in_split(file: str, key: str) -> bool:
        return split in map(split_in, file[start:].split("/")[: -1 - key.count("/")])

    # `train/7.png` and `test/7.png` are both `7.png`, so a list keeps to its split's folder.
    narrowed = {key: [f for f in fits if in_split(f, key)] for key, fits in matches.items()}
    matches = narrowed if any(narrowed.values()) else matches
    found = []
    for name, key, path in zip(names, keys, paths, strict=True):
        fits = [path] if _exists(path) else matches[key]
        if len(fits) > 1:
            raise DataError(f"{name} in {listing} could be {some(fits, 3)}; give its whole path.")
        found.append(fits[0] if fits else path)
    return found


def _exists(path: str) -> bool:
    heartbeat.beat()
    return os.path.isfile(path)  # noqa: PTH113 (a Path for each of a million files is slow)
