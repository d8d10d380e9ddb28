"""Which data set reads a path, for a spec that names none."""

from contextlib import suppress
from pathlib import Path

from stabgap.data.folders import find_classes
from stabgap.data.layout import unwrapped
from stabgap.data.lists import SUFFIXES, WORKBOOKS, lists_in
from stabgap.data.parquet import shards_in
from stabgap.data.roles import role_in
from stabgap.data.source import data_root_of, locate
from stabgap.data.tree import files_in, image_files, suffix_of
from stabgap.errors import DataError

_BY_SUFFIX = {"npz": "npz", "npy": "npz", "parquet": "parquet"}
_BY_SUFFIX |= dict.fromkeys((*SUFFIXES, *WORKBOOKS), "image_list")


def reader_for(path: str, root: Path | None = None) -> str:
    """By a file's suffix, or by what a folder holds. A folder out of sight is an `image_folder`."""
    with suppress(DataError, OSError, ValueError):
        place = locate(path, data_root_of(root))
        if place.is_dir():
            return other_reader(place) or "image_folder"
    return _BY_SUFFIX.get(suffix_of(path), "image_folder")


def other_reader(folder: Path) -> str | None:
    """The reader of a folder that holds no class folders, but labels in another form."""
    # These signs first, since listing a large set's class folders takes seconds.
    if shards_in(folder):
        reader = "parquet"
    elif len(files_in(folder, "npy")) > 1:
        reader = "npz"
    elif lists := lists_in(folder):
        reader = "image_list"
        # `images/<class>/` has no splits, and `train.txt` beside it has.
        if unwrapped(folder) != folder and any(role_in(file.stem) == "train" for file in lists):
            return reader
    else:
        return None
    with suppress(DataError):
        if all(any(image_files(own)) for own in find_classes(folder, [])["train"].values()):
            return None
    return reader
