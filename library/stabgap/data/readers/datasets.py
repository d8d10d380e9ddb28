"""The four data sets that read the user's own files, and the choice of one for a bare path."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field

from stabgap.data.images.defaults import photograph_defaults, stated_size
from stabgap.data.readers import folders
from stabgap.data.readers.files import files_in, image_files, suffix_of
from stabgap.data.readers.lists import SUFFIXES, WORKBOOKS, lists_in, read_lists
from stabgap.data.readers.numpy_files import read_arrays
from stabgap.data.readers.parquet import read_parquet, shards_in
from stabgap.data.readers.split_names import split_in
from stabgap.data.readers.tables import ClassOrder
from stabgap.data.source import Dataset, Source, data_root_of, locate
from stabgap.errors import DataError, some
from stabgap.registry import register
from stabgap.spec.schema import IMAGENET_STATISTICS, Label

_BY_SUFFIX = {"npz": "npz", "npy": "npz", "parquet": "parquet"}
_BY_SUFFIX |= dict.fromkeys((*SUFFIXES, *WORKBOOKS), "image_list")


def reader_for(path: str, root: Path | None = None) -> str:
    """Name the reader for a path, by a file's suffix or by what a folder holds.

    A folder that this machine cannot see is taken for an `image_folder`.
    """
    with suppress(DataError, OSError, ValueError):
        place = locate(path, data_root_of(root))
        if place.is_dir():
            return _other_reader(place) or "image_folder"
    return _BY_SUFFIX.get(suffix_of(path), "image_folder")


def _other_reader(folder: Path) -> str | None:
    """Name the reader for a folder whose labels are not its class folders."""
    # These signs come first, since listing a large set's class folders takes seconds.
    if shards_in(folder):
        reader = "parquet"
    elif len(files_in(folder, "npy")) > 1:
        reader = "npz"
    elif lists := lists_in(folder):
        reader = "image_list"
    else:
        return None
    with suppress(DataError):
        found = folders.find_classes(folder, [])
        # Where the folders state no splits and the lists do, the lists say what is held out.
        listed = reader == "image_list" and any(split_in(file.stem) == "train" for file in lists)
        if listed and len(found) == 1 and not folders.split_folders(folder):
            return reader
        if all(any(image_files(place)) for place in found["train"].values()):
            return None
    return reader


class _UserConfig(Dataset.Config):
    pixel_max: float | None = Field(
        None, gt=0, description="The stored value that means white. Null goes by the bit depth."
    )


class _LabelsConfig(_UserConfig):
    minus_one: Literal["unlabelled", "class"] | None = Field(
        None, description="Whether the label -1 leaves an image out or is a class. Null refuses it."
    )


class _TableConfig(_LabelsConfig):
    file_column: Label | None = Field(None, description="The column of images, if it is unclear.")
    label_column: Label | None = Field(None, description="The column of labels, if it is unclear.")
    split_column: Label | Literal[False] | None = Field(
        None, description="The column of splits, if it is unclear. `false` takes none."
    )


class _ImageFiles(Dataset):
    needs_path = True

    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        size = stated_size(stated, 64)
        if size > 128:
            return photograph_defaults(size)
        small = {"data.size": size, "data.augment": "crop_flip", "data.pad": size // 8}
        return IMAGENET_STATISTICS | small


@register("image_folder")
class ImageFolder(_ImageFiles):
    """Your own folder of class folders, with or without train and test folders above them."""

    orders: ClassVar[Mapping[str, ClassOrder]] = {
        "auto": folders.in_fitting_order,
        "text": sorted,
        "numeric": folders.in_number_order,
    }

    class Config(_UserConfig):
        top_folders: Literal["auto", "classes", "domains"] = Field(
            "auto", description="What the first level of folders holds, if that is in doubt."
        )
        class_sort: Literal["auto", "text", "numeric"] = Field(
            "auto", description="`numeric` puts 2 before 10, as `auto` does for numbered folders."
        )

    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        domains = {"data.top_folders": "domains"} if stated.get("scenario.domains") else {}
        return {**super().defaults_for(stated), **domains}

    def load(self, path: Path) -> Source:
        top, order = self.config.top_folders, self.orders[self.config.class_sort]
        try:
            if top == "domains":
                source = folders.read_domains(path, order)
            else:
                as_named, guess = top == "classes", self.config.legacy_reading
                source = folders.read_folders(path, order, as_named=as_named, guess=guess)
        except DataError as error:
            if path.is_dir() and (reader := _other_reader(path)):
                hint = f"To read its other files, set data.name: {reader}."
                raise DataError(f"{error} {hint}") from None
            raise
        spellings = {name.casefold(): name for name in source.classes}
        if alike := [name for name in source.classes if spellings[name.casefold()] != name]:
            pair = f"{alike[0]} and {spellings[alike[0].casefold()]}"
            source.notes.append(f"{pair} differ only in letter case, and are two classes.")
        if lists := [file.name for file in lists_in(path)]:
            source.notes.append(
                f"Ignored {some(lists)}: the classes are the folders. To take the labels from a "
                "list, set data.name: image_list."
            )
        return source


@register("image_list")
class ImageList(_ImageFiles):
    """Your own CSV, TSV or text list of image files and labels, or a folder of such lists."""

    class Config(_TableConfig):
        match_case: bool | None = Field(
            None, description="Whether Cat and cat, or 01 and 001, are two classes. Null refuses."
        )

    def load(self, path: Path) -> Source:
        return read_lists(path, self.config)


@register("parquet")
class Parquet(_ImageFiles):
    """Parquet files of images and labels, in Hugging Face's layout."""

    class Config(_TableConfig):
        pass

    def load(self, path: Path) -> Source:
        return read_parquet(path, self.config)


@register("npz")
class Npz(Dataset):
    """Your own arrays, in an .npz file or .npy files: x_train, y_train and so on, or x and y."""

    needs_path = True
    defaults: ClassVar[Mapping[str, Any]] = {"model.backbone": "small"}

    class Config(_LabelsConfig):
        layout: Literal["auto", "channels_first", "channels_last"] = Field(
            "auto", description="Where the channels are, if the arrays' shape leaves that in doubt."
        )

    def load(self, path: Path) -> Source:
        return read_arrays(path, self.config)
