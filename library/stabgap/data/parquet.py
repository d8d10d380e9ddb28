"""Parquet files of encoded images and their labels, as Hugging Face stores a data set."""

import hashlib
import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stabgap import pulse
from stabgap.data import columns
from stabgap.data.cache import cache_folder, one_at_a_time, unused
from stabgap.data.labels import Record, in_plain_order, source_of
from stabgap.data.roles import by_role, role_in, unlabelled
from stabgap.data.source import Source
from stabgap.data.tree import files_in, holds_only_folders, subfolders
from stabgap.errors import DataError, some

_ROWS_A_FOLDER = 1000
_SHARD_NUMBER = re.compile(r"[-_.]?[0-9]+(?:-of-[0-9]+.*)?$|^part[-_.].*")


def shards_in(folder: Path) -> list[Path]:
    """The Parquet files in it, in a folder such as `data/`, or in that one's split folders."""
    inner = list(filter(holds_only_folders, subfolders(folder)))  # and so no long list of images
    splits = [own for place in inner for own in subfolders(place) if role_in(own.name)]
    return [file for place in (folder, *inner, *splits) for file in files_in(place, "parquet")]


def read_parquet(path: Path, file_column: str | None, label_column: str | None) -> Source:
    notes: list[str] = []
    splits: dict[str, list[Record]] = {}
    stated_order: dict[str, int] = {}
    for role, shards in _shards_by_role(path, notes).items():
        for shard in shards:
            try:
                with pq.ParquetFile(shard) as table:
                    schema = table.schema_arrow
                    image = _image_column(schema, file_column, shard)
                    free = [name for name in schema.names if name != image]
                    label = columns.label_column(free, label_column, shard, needed=role == "train")
                    names = _stated_names(schema, label)
                    labels = _labels(table, label, names, role, shard) if label else None
                    if labels is None:
                        notes.append(unlabelled(f"the {role} split of {path}"))
                        continue
                    files = _unpacked(table, image, shard)
            except (pa.ArrowException, OSError, json.JSONDecodeError) as error:
                raise DataError(
                    f"cannot read {shard} ({error}); fetch it again, in a clone by `git lfs pull`."
                ) from None
            notes += columns.ignored([name for name in free if name != label], path.name)
            stated_order |= {name: n for n, name in enumerate(names)}
            splits.setdefault(role, []).extend(map(Record, files, labels))

    def order(found: Collection[str]) -> list[str]:
        return sorted(in_plain_order(found), key=lambda name: stated_order.get(name, 0))

    return source_of(splits, list(dict.fromkeys(notes)), order)


def _shards_by_role(path: Path, notes: list[str]) -> dict[str, list[Path]]:
    if path.is_file():
        if beside := [file.name for file in files_in(path.parent, "parquet") if file != path]:
            notes.append(
                f"Ignored {some(beside)}; to use every file, point data.path at the folder."
            )
        return {"train": [path]}
    if not (shards := shards_in(path) if path.is_dir() else []):
        raise DataError(f"data.path: no .parquet file is in {path}; point it at their folder.")
    splits: dict[str, list[Path]] = {}
    homes = set()
    for shard in shards:
        in_folder = shard.parent != path and role_in(shard.parent.name)
        name = shard.parent.name if in_folder else _SHARD_NUMBER.sub("", shard.stem)
        splits.setdefault(name, []).append(shard)
        homes.add(str(shard.parent.parent if in_folder else shard.parent))
    if len(homes) > 1:
        raise DataError(
            f"{path} holds several data sets; point data.path at {some(sorted(homes))}."
        )
    chosen = by_role(splits, path) if len(splits) > 1 else {"train": next(iter(splits))}
    if "train" not in chosen:
        raise DataError(f"{path} has the splits {some(splits)}, and none is train; add it.")
    if unused := [name for name in splits if name not in chosen.values()]:
        notes.append(f"Ignored splits that are not train, test or val: {some(unused)}.")
    for own in (splits[name] for name in chosen.values()):
        if (total := re.search("-of-([0-9]+)", own[0].name)) and int(total[1]) != len(own):
            raise DataError(
                f"{own[0]} is one of {int(total[1])} files, and {len(own)} are there; fetch them "
                "all, or take `-of-` out of their names to use only these."
            )
    return {role: splits[name] for role, name in chosen.items()}


def _image_column(schema: pa.Schema, stated: str | None, shard: Path) -> str:
    def encoded(kind: pa.DataType) -> bool:
        if pa.types.is_struct(kind):
            return bool(kind.get_field_index("bytes") >= 0)
        return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))

    found: list[str] = [field.name for field in schema if encoded(field.type)]
    if not found:
        raise DataError(
            f"none of the columns of {shard} ({some(schema.names)}) holds image files' bytes; "
            "store them so, or list their paths in a CSV file."
        )
    if stated:
        return columns.stated_column(found, stated, "data.file_column", shard)
    if len(found) > 1:
        raise DataError(f"{shard} has images in the columns {some(found)}; set data.file_column.")
    return found[0]


def _stated_names(schema: pa.Schema, label: str | None) -> list[str]:
    """Hugging Face stores labels as numbers, and their names in the file's metadata."""
    stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    feature = stored.get("info", {}).get("features", {}).get(label)
    names = feature.get("names", []) if isinstance(feature, dict) else []
    # ImageNet has a crane that flies and one that lifts.
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({n})" for n, name in enumerate(names)]


def _labels(
    table: pq.ParquetFile, column: str, names: list[str], role: str, shard: Path
) -> list[str] | None:
    """None for a test split whose labels are withheld, which Hugging Face marks with -1."""
    values: list[Any] = table.read([column]).column(0).to_pylist()
    if role != "train" and all(value in (None, -1) for value in values):
        return None
    labels = []
    for row, value in enumerate(values):
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        if isinstance(value, list):
            raise DataError(
                f"{shard}: {column} holds lists (multi-label); give each image one label."
            )
        if not isinstance(value, int | str) or (names and value not in range(len(names))):
            raise DataError(
                f"{shard}, row {row}: {column} is {value!r}, which is no class; mend or remove it."
            )
        labels.append(names[int(value)] if names else str(value))
    return labels


def _unpacked(table: pq.ParquetFile, column: str, shard: Path) -> list[str]:
    """A file in the cache for each row, since Parquet cannot serve single rows in any order."""
    stat = shard.stat()
    key = hashlib.sha256(os.fsencode(shard.resolve()) + b"\0" + column.encode()).hexdigest()[:20]
    home = cache_folder() / "parquet" / key
    folder = home / f"{stat.st_size}-{stat.st_mtime_ns}"
    names = [f"{n // _ROWS_A_FOLDER}/{shard.stem}-row-{n}" for n in range(table.metadata.num_rows)]
    try:
        with one_at_a_time(home.with_suffix(".lock")):
            if not folder.is_dir():
                shutil.rmtree(home, ignore_errors=True)
                _drop_unused(home.parent)
                (partial := home / "partial").mkdir(parents=True)
                batches = table.iter_batches(256, columns=[column])
                cells = (cell for batch in batches for cell in batch.column(0).to_pylist())
                for row, (name, cell) in enumerate(zip(names, cells, strict=True)):
                    if row % _ROWS_A_FOLDER == 0:
                        (partial / name).parent.mkdir()
                    _write(partial / name, cell, shard.parent)
                partial.rename(folder)
            with suppress(OSError):  # The cache may be another user's.
                os.utime(home)
    except OSError as error:
        if error.errno is None:  # pyarrow's own, about the shard
            raise
        raise DataError(
            f"cannot unpack {shard} into {home}: {error.strerror}; set STABGAP_CACHE to a folder "
            "with room for its images."
        ) from None
    return [f"{folder}/{name}" for name in names]


def _drop_unused(parent: Path) -> None:
    for home in unused(subfolders(parent)):
        shutil.rmtree(home, ignore_errors=True)


def _write(file: Path, cell: bytes | dict[str, Any] | None, beside: Path) -> None:
    """An empty cell becomes an empty file, which is then reported as unreadable."""
    pulse.beat()
    if not isinstance(cell, dict):
        file.write_bytes(cell or b"")
    elif not cell["bytes"] and cell.get("path"):
        file.symlink_to(beside / cell["path"])
    else:
        file.write_bytes(cell["bytes"] or b"")
