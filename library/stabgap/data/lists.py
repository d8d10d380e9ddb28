"""Lists of image files and their labels."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from stabgap.data import columns
from stabgap.data.labels import Record, source_of
from stabgap.data.listed_files import find_files
from stabgap.data.roles import by_role, role_in, unlabelled
from stabgap.data.sheets import Sheet, read_sheet
from stabgap.data.source import Source
from stabgap.data.tree import files_in, is_image, subfolders, suffix_of
from stabgap.errors import DataError, some

SUFFIXES = ("csv", "tsv", "txt")
WORKBOOKS = ("xlsx", "xls", "ods")
_MISSING = re.compile(r"|-|\?|NA|<NA>|(?i:n/a|nan|null)|#[A-Z/0]{3,}[!?]|#N/A")
# 1,000 may be a thousand, and 1E3 a code.
_NUMBER = re.compile(r"-?[0-9]{1,30}(?:[.,](?!000$)[0-9]{1,30})?(?:[eE]\+[0-9]{2})?")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_SEVERAL_NUMBERS = re.compile(r"\[?[0-9]+(?:(?:\s+|\s*[;|]\s*|,\s+)[0-9]+)+]?")


@dataclass(frozen=True)
class ListOptions:
    file_column: str | None = None
    label_column: str | None = None
    match_case: bool | None = None


def lists_in(folder: Path) -> list[Path]:
    """Files that are lists by their names: a README.txt is not."""
    inner = [own for own in subfolders(folder) if role_in(own.name)]
    return [
        file
        for place in (folder, *inner)
        for file in files_in(place, *SUFFIXES)
        if suffix_of(file.name) != "txt"
        or (place == folder and (role_in(file.stem) or "label" in file.stem.lower()))
    ]


def read_lists(path: Path, options: ListOptions) -> Source:
    """`path` is one list, or a folder with a list for each split."""
    notes: list[str] = []
    splits: dict[str, list[Record]] = {}
    for role, file in _lists_by_role(path, notes).items():
        for own_role, records in _read_list(file, role, options, notes).items():
            splits.setdefault(own_role, []).extend(records)
    if "train" not in splits:
        raise DataError(f"{path} lists no training images with labels; add some.")
    if len({bool(record.domain) for own in splits.values() for record in own}) > 1:
        raise DataError(f"only some images in {path} have a domain; give one for each.")
    names = _class_names([r.label for own in splits.values() for r in own], path, options)
    notes += _combined(set(names.values()))
    for role, own in splits.items():
        # By file, so that sorting the rows in a spreadsheet changes no result.
        splits[role] = sorted({record._replace(label=names[record.label]) for record in own})
        if repeated := len(own) - len(splits[role]):
            notes.append(f"Ignored {repeated} rows that repeat another row of the {role} split.")
        if twice := [file for file, n in Counter(r.file for r in splits[role]).items() if n > 1]:
            raise DataError(
                f"{path} gives {some(twice, 3)} more than one label, so the labels are "
                "multi-label; give each image one."
            )
    return source_of(splits, notes)


def _lists_by_role(path: Path, notes: list[str]) -> dict[str, Path]:
    if suffix_of(path.name) in WORKBOOKS:
        raise DataError(f"data.path: {path} is a workbook; save it as CSV in UTF-8.")
    if path.is_file():
        beside = [file.name for file in files_in(path.parent, *SUFFIXES) if file != path]
        if beside := [name for name in beside if role_in(name) in ("test", "val")]:
            notes.append(
                f"Ignored {some(beside)}; to use every list, point data.path at the folder."
            )
        return {"train": path}
    if not path.is_dir():
        raise DataError(f"data.path: {path} does not exist; point it at a list or its folder.")
    found = [str(file.relative_to(path)) for file in lists_in(path)]
    found = found or [file.name for file in files_in(path, *SUFFIXES)]
    chosen = by_role(found, path)
    if "train" not in chosen:
        plain = [name for name in found if not role_in(name) and "submission" not in name.lower()]
        if len(plain) != 1:
            raise DataError(
                f"data.path: {path} holds the lists {some(found) or '(none)'}; point it at one, "
                "or name them train.csv and test.csv."
            )
        chosen["train"] = plain[0]
    if unused := [name for name in found if name not in chosen.values()]:
        notes.append(f"Ignored lists that are not train, test or val: {some(unused)}.")
    return {role: path / name for role, name in chosen.items()}


def _read_list(
    file: Path, role: str, options: ListOptions, notes: list[str]
) -> dict[str, list[Record]]:
    sheet = read_sheet(file, options.file_column)
    if sheet.title:
        notes.append(f"Ignored the title of {file.name}, down to line {sheet.title[-1]}.")
    label, split, domain = _columns(sheet, file, options.label_column, role == "train", notes)
    rows: dict[str, list[tuple[int, Record]]] = {}
    has_suffixes = any(is_image(cells[sheet.file_column]) for _, cells in sheet.rows)
    for line, cells in sheet.rows:
        name, own_role = cells[sheet.file_column], role if split is None else role_in(cells[split])
        if not name or (has_suffixes and not suffix_of(name)):
            raise DataError(
                f"{file}, line {line}: {name!r} is not an image file; mend or remove it."
            )
        if own_role is None:
            raise DataError(
                f"{file}, line {line}: the split is {cells[split or 0]!r}; use train, test or val."
            )
        text, place = ("" if n is None else _tidy(cells[n]) for n in (label, domain))
        rows.setdefault(own_role, []).append((line, Record(name, text, place)))
    found = {}
    for own_role, own in rows.items():
        if own_role != "train" and all(
            _MISSING.fullmatch(r.label) or r.label == "-1" for _, r in own
        ):
            notes.append(unlabelled(file if split is None else f"the {own_role} split of {file}"))
            continue
        for line, record in own:
            _check_label(record.label, file, line)
        home = role_in(file.stem) or own_role
        paths = find_files([record.file for _, record in own], home, file)
        found[own_role] = [r._replace(file=path) for (_, r), path in zip(own, paths, strict=True)]
    return found


def _columns(
    sheet: Sheet, file: Path, stated: str | None, needed: bool, notes: list[str]
) -> tuple[int | None, ...]:
    """Where the labels, the splits and the domains are."""
    # A column without a heading is an index, as pandas writes it.
    free = [name for n, name in enumerate(sheet.header) if name and n != sheet.file_column]
    others = [name for name in free if columns.plain(name) != columns.plain(stated or "")]
    split = next(iter(columns.known(others, columns.SPLIT)), None)
    if split and not any(role_in(cells[sheet.header.index(split)]) for _, cells in sheet.rows):
        split = None
    domain = next(iter(columns.known(others, {"domain"})), None)
    free = [name for name in free if name not in (split, domain)]
    label = columns.label_column(free, stated, file, needed=needed)
    notes += columns.ignored([name for name in free if name != label], file.name)
    return tuple(sheet.header.index(name) if name else None for name in (label, split, domain))


def _check_label(label: str, file: Path, line: int) -> None:
    if _MISSING.fullmatch(label):
        raise DataError(
            f"{file}, line {line}: the label is missing ({label!r}); give one, or remove the row. "
            "If that is a class, rename it."
        )
    if _CONTROL.search(label):
        raise DataError(f"{file}, line {line}: {label!r} holds a control character; remove it.")
    if _SEVERAL_NUMBERS.fullmatch(label):
        raise DataError(
            f"{file}, line {line}: {label!r} is several labels (multi-label); give each image one."
        )


def _combined(classes: set[str]) -> list[str]:
    """Only a warning, since a hot dog may be a class beside `hot` and `dog`."""
    parted = {name: set(re.findall(r"[^\s,;|\[\]'\"]+", name)) for name in sorted(classes)}
    several = [repr(name) for name, parts in parted.items() if len(parts) > 1 and parts <= classes]
    note = f"The labels {some(several, 3)} look multi-label, but each is read as one class."
    return [note] if several else []


def _tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def _whole_number(label: str) -> str | None:
    """A spreadsheet may have made 3.0 or 3.00E+00 of 3."""
    if not _NUMBER.fullmatch(label):
        return None
    number = Decimal(label.replace(",", "."))
    return str(int(number)) if number == int(number) else None


def _look(label: str) -> str:
    """What a reader sees: no invisible marks, wide forms of letters or stray punctuation."""
    shown = (c for c in unicodedata.normalize("NFKC", label) if unicodedata.category(c) != "Cf")
    text = "".join(shown).casefold().rstrip(".,;:'\" ").lstrip("'\" ")
    return _whole_number(text) or text


def _class_names(labels: list[str], path: Path, options: ListOptions) -> dict[str, str]:
    """The class of each label as it is written."""
    counts = Counter(labels)
    numbers = {label: number for label in counts if (number := _whole_number(label))}
    if len(numbers) == len(counts):
        return numbers
    if options.match_case:
        return {label: label for label in counts}
    usual: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        other = usual.setdefault(_look(label), label)
        if other.casefold() != label.casefold():
            raise DataError(
                f"{path} has the labels {other!r} and {label!r}, which look alike; write them the "
                "same if they are one class, or set data.match_case to true if they are two."
            )
        if other != label and options.match_case is None:
            raise DataError(
                f"{path} has the labels {other!r} and {label!r}, which differ only in letter case; "
                "set data.match_case to false if they are one class, or to true if they are two."
            )
    return {label: usual[_look(label)] for label in counts}
