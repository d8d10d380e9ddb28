"""Parquet files of encoded images and their labels, as Hugging Face stores a data set."""

import functools
import json
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stabgap import heartbeat
from stabgap.data import cache
from stabgap.data.readers import tables
from stabgap.data.readers.files import files_in, holds_only_folders, subfolders
from stabgap.data.readers.split_names import by_split, split_in
from stabgap.data.readers.tables import Record, Table
from stabgap.data.source import Source
from stabgap.errors import DataError, some

_ROWS_A_FOLDER = 1000
_SHARD_NUMBER = re.compile(r"[-_.]?[0-9]+(?:-of-[0-9]+.*)?$|^part[-_.].*")


def shards_in(folder: Path) -> list[Path]:
    """Return the Parquet files in a folder, in one such as `data/`, or in that one's splits."""
    inner = list(filter(holds_only_folders, subfolders(folder)))  # and so no long list of images
    splits = [below for place in inner for below in subfolders(place) if split_in(below.name)]
    return [file for place in (folder, *inner, *splits) for file in files_in(place, "parquet")]


def read_parquet(path: Path, config: Any) -> Source:
    """Read one file, or a folder with files for each split, as the spec's `data` section says."""
    if config.legacy_reading:
        config = config.model_copy(update={"split_column": False})
    reader = tables.TableReader(config)
    splits: dict[str, list[Record]] = {}
    stated_order: dict[str, int] = {}
    unpacked: list[tuple[Path, str]] = []
    for shard_split, shard in shards_by_split(path, reader.notes):
        try:
            with pq.ParquetFile(shard) as parquet:
                image = _image_column(parquet.schema_arrow, config.file_column, shard)
                table = _table(parquet, image, shard)
                column, found = reader.read(table, shard_split)
                if column:
                    names = stated_names(parquet.schema_arrow, column)
                    _check_labels(table, parquet.schema_arrow.field(column), names)
                    stated_order |= {name: n for n, name in enumerate(names)}
            files = _unpacked(shard, image, check=False) if found else []
        except (pa.ArrowException, OSError, json.JSONDecodeError) as error:
            raise DataError(
                f"cannot read {shard} ({error}); fetch it again, in a clone by `git lfs pull`."
            ) from None
        if files:
            unpacked.append((shard, image))
        for split, labels in found.items():
            splits.setdefault(split, []).extend(Record(files[n], labels[n]) for n in labels)

    def order(classes: Collection[str]) -> list[str]:
        return sorted(tables.in_plain_order(classes), key=lambda name: stated_order.get(name, 0))

    @functools.cache
    def verify() -> None:
        """This reads every file, so a run that finds its pixels in the cache does without it."""
        for shard, image in unpacked:
            _unpacked(shard, image, check=True)

    source = tables.source_of(splits, reader.notes, order)
    return source.with_splits(lambda split: replace(split, verify=verify))


def shards_by_split(path: Path, notes: list[str]) -> list[tuple[str, Path]]:
    """Return each file with its split, the training files first."""
    if path.is_file():
        if beside := some(file.name for file in files_in(path.parent, "parquet") if file != path):
            notes.append(f"Ignored {beside}; to use every file, point data.path at the folder.")
        return [("train", path)]
    if not (shards := shards_in(path) if path.is_dir() else []):
        raise DataError(f"data.path: no .parquet file is in {path}; point it at their folder.")
    splits: dict[str, list[Path]] = {}
    homes = set()
    for shard in shards:
        in_folder = shard.parent != path and split_in(shard.parent.name)
        name = shard.parent.name if in_folder else _SHARD_NUMBER.sub("", shard.stem)
        splits.setdefault(name, []).append(shard)
        homes.add(str(shard.parent.parent if in_folder else shard.parent))
    if len(homes) > 1:
        raise DataError(f"{path} holds several sets; point data.path at {some(sorted(homes))}.")
    chosen = by_split(splits, path) if len(splits) > 1 else {"train": next(iter(splits))}
    if "train" not in chosen:
        raise DataError(f"{path} has the splits {some(splits)}, and none is train; add it.")
    if unused := [name for name in splits if name not in chosen.values()]:
        notes.append(f"Ignored splits that are not train, test or val: {some(unused)}.")
    for first, *others in (splits[name] for name in chosen.values()):
        if (total := re.search("-of-([0-9]+)", first.name)) and int(total[1]) != 1 + len(others):
            raise DataError(
                f"{first} is one of {int(total[1])} files, and {1 + len(others)} are there; fetch "
                "them all, or take `-of-` out of their names to use only these."
            )
    in_order = sorted(chosen, key=lambda split: split != "train")
    return [(split, shard) for split in in_order for shard in splits[chosen[split]]]


def _holds_files(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _image_column(schema: pa.Schema, stated: str | None, shard: Path) -> str:
    found: list[str] = [field.name for field in schema if _holds_files(field.type)]
    if not found:
        raise DataError(
            f"none of the columns of {shard} ({some(schema.names)}) holds image files' bytes; "
            f"store them so, or list their paths in a CSV file. {tables.IF_NOT_IMAGES}"
        )
    if stated:
        return tables.stated_column(found, stated, "data.file_column", shard)
    if len(found) > 1:
        raise DataError(f"{shard} has images in the columns {some(found)}; set data.file_column.")
    return found[0]


def stated_names(schema: pa.Schema, label: str) -> list[str]:
    """Return the names that Hugging Face stores in the metadata for a column of numbers."""
    stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    feature = stored.get("info", {}).get("features", {}).get(label)
    names = feature.get("names", []) if isinstance(feature, dict) else []
    # ImageNet has a crane that flies and one that lifts.
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({n})" for n, name in enumerate(names)]


def _table(parquet: pq.ParquetFile, image: str, shard: Path) -> Table:
    """Read every column of plain values as text. The others are listed without their cells."""
    cells: dict[str, list[str]] = {name: [] for name in parquet.schema_arrow.names if name != image}
    for field in parquet.schema_arrow:
        if not (pa.types.is_nested(field.type) or _holds_files(field.type)):
            texts = {None: ""} | dict(enumerate(stated_names(parquet.schema_arrow, field.name)))
            for value in parquet.read([field.name]).column(0).to_pylist():
                value = int(value) if isinstance(value, float) and value.is_integer() else value
                cells[field.name].append(texts.get(value, str(value)))
    return Table(shard, cells, lambda row: f"{shard}, row {row}")


def _check_labels(table: Table, field: pa.Field, names: list[str]) -> None:
    if pa.types.is_nested(field.type) or _holds_files(field.type):
        raise DataError(f"{table.file}: {field.name} holds lists (multi-label); give one label.")
    classes, fractions = {*names, "", "-1"}, pa.types.is_floating(field.type)
    for row, cell in enumerate(table.cells[field.name]):
        if cell not in classes and (names or (fractions and not cell.lstrip("-").isdigit())):
            raise DataError(f"{table.place(row)}: {field.name} is {cell}, which is no class.")


def _unpacked(shard: Path, column: str, *, check: bool) -> list[str]:
    """Return a cached file for each row, since Parquet cannot serve single rows in any order."""
    rows, stat = range(pq.read_metadata(shard).num_rows), shard.stat()
    names = [f"{n // _ROWS_A_FOLDER}/{shard.stem}-row-{n}" for n in rows]

    def unpack(folder: Path) -> None:
        batches = pq.ParquetFile(shard).iter_batches(256, columns=[column])
        cells = (cell for batch in batches for cell in batch.column(0).to_pylist())
        for name, cell in zip(names, cells, strict=True):
            heartbeat.beat()
            (file := folder / name).parent.mkdir(exist_ok=True)
            cell = cell if isinstance(cell, dict) else {"bytes": cell}
            if not cell["bytes"] and cell.get("path"):
                file.symlink_to(shard.parent / cell["path"])
            else:  # An empty cell becomes an empty file, which is then reported as unreadable.
                file.write_bytes(cell["bytes"] or b"")

    key = (str(shard.resolve()), column, stat.st_size, stat.st_mtime_ns)
    try:
        folder = cache.entry("parquet", key, unpack, check=check)
    except OSError as error:
        if error.errno is None:  # pyarrow's, about the shard
            raise
        raise DataError(
            f"cannot unpack {shard} into {cache.cache_folder()}: {error.strerror}; set "
            "STABGAP_CACHE to a folder with room for its images."
        ) from None
    return [f"{folder}/{name}" for name in names]
