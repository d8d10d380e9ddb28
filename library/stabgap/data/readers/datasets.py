"""The data sets that read the user's own files, and the choice of one for a bare path."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field

from stabgap.data.images.defaults import photograph_defaults, stated_size
from stabgap.data.readers import folders, row_files
from stabgap.data.readers.files import files_in, image_files, suffix_of
from stabgap.data.readers.lists import SUFFIXES, WORKBOOKS, lists_in, read_lists
from stabgap.data.readers.numpy_files import holds_vectors, read_arrays, read_vector_arrays
from stabgap.data.readers.parquet import read_parquet, shards_in
from stabgap.data.readers.sheets import JSON_LINES
from stabgap.data.readers.split_names import split_in
from stabgap.data.readers.tables import ClassOrder
from stabgap.data.rows import IMAGE_SETTINGS, UNCHANGED_IMAGE_SETTINGS, RowsConfig
from stabgap.data.source import Dataset, Rows, Source, data_root_of, in_number_order, locate
from stabgap.errors import DataError, some
from stabgap.registry import register
from stabgap.spec.schema import IMAGENET_STATISTICS, Label

_BY_SUFFIX = {"npz": "npz", "npy": "npz", "parquet": "parquet"}
_BY_SUFFIX |= dict.fromkeys((*SUFFIXES, *WORKBOOKS), "image_list")
_BY_SUFFIX |= dict.fromkeys((*JSON_LINES, "json"), "text")
_BY_OPTION = dict.fromkeys(("text_column", "max_tokens"), "text")
_BY_OPTION |= dict.fromkeys(
    ("feature_columns", "ignore_columns", "standardize", "decimal_comma"), "vectors"
)
_IMAGE_OPTIONS = (*IMAGE_SETTINGS, "file_column", "pixel_max", "layout")
TEXT_BACKBONE = "hf/sentence-transformers/all-MiniLM-L6-v2"


def reader_for(path: str, root: Path | None = None, stated: Mapping[str, Any] | None = None) -> str:
    """Name the reader for a path, by the `stated` keys of the spec and by what the files hold.

    A file that this machine cannot see goes by its suffix, and such a folder is an `image_folder`.
    """
    stated = stated or {}
    for option, reader in _BY_OPTION.items():
        if f"data.{option}" in stated:
            return reader
    if stated.get("model.backbone") == "none":
        return "vectors"
    reader = _BY_SUFFIX.get(suffix_of(path), "image_folder")
    with suppress(DataError, OSError, ValueError):
        place = locate(path, data_root_of(root))
        if place.is_dir():
            reader = _other_reader(place) or "image_folder"
        if reader == "image_folder" or any(f"data.{key}" in stated for key in _IMAGE_OPTIONS):
            return reader
        if reader == "npz":
            return "vectors" if holds_vectors(place) else reader
        label_column = stated.get("data.label_column")
        return row_files.reader_for_rows(place, label_column and str(label_column)) or reader
    return reader


def _other_reader(folder: Path) -> str | None:
    """Name the reader for a folder whose labels are not its class folders."""
    # These signs come first, since listing a large set's class folders takes seconds.
    if shards_in(folder):
        reader = "parquet"
    elif len(files_in(folder, "npy")) > 1:
        reader = "npz"
    elif lists := lists_in(folder):
        reader = "image_list"
    elif lists_in(folder, JSON_LINES):
        reader = "text"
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


class _LabelsConfig(Dataset.Config):
    minus_one: Literal["unlabelled", "class"] | None = Field(
        None, description="Whether the label -1 leaves a row out or is a class. Null refuses it."
    )


class _TableConfig(_LabelsConfig):
    label_column: Label | None = Field(None, description="The column of labels, if it is unclear.")
    split_column: Label | Literal[False] | None = Field(
        None, description="The column of splits, if it is unclear. `false` takes none."
    )


class _ListConfig(_TableConfig):
    match_case: bool | None = Field(
        None, description="Whether Cat and cat, or 01 and 001, are two classes. Null refuses."
    )


class _ImageTableConfig(_UserConfig):
    file_column: Label | None = Field(None, description="The column of images, if it is unclear.")


class _RowFileConfig(_ListConfig):
    quoted: bool = Field(
        True, description="Whether quotation marks enclose the cells of a CSV or TSV file."
    )


class TextConfig(RowsConfig):
    inputs: Literal["text"] = Field("text", description="The kind of input. It is filled in.")
    max_tokens: int = Field(
        512,
        ge=4,
        le=131_072,
        description="Longer texts are cut to so many tokens. The backbone sets the default.",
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
        "numeric": in_number_order,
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

    class Config(_ListConfig, _ImageTableConfig):
        pass

    def load(self, path: Path) -> Source:
        return read_lists(path, self.config)


@register("parquet")
class Parquet(_ImageFiles):
    """Parquet files of images and labels, in Hugging Face's layout."""

    class Config(_TableConfig, _ImageTableConfig):
        pass

    def load(self, path: Path) -> Source:
        return read_parquet(path, self.config)


@register("npz")
class Npz(Dataset):
    """Your own arrays, in an .npz file or .npy files: x_train, y_train and so on, or x and y."""

    needs_path = True
    defaults: ClassVar[Mapping[str, Any]] = {"model.backbone": "small"}

    class Config(_LabelsConfig, _UserConfig):
        layout: Literal["auto", "channels_first", "channels_last"] = Field(
            "auto", description="Where the channels are, if the arrays' shape leaves that in doubt."
        )

    def load(self, path: Path) -> Source:
        return read_arrays(path, self.config)


@register("vectors")
class VectorFiles(Dataset):
    """Your own vectors: an N × d array, or a CSV, JSON Lines or Parquet table of numbers."""

    needs_path = True

    class Config(_RowFileConfig, RowsConfig):
        inputs: Literal["vectors"] = Field(
            "vectors", description="The kind of input. It is filled in."
        )
        feature_columns: list[Label] | None = Field(
            None, min_length=1, description="The columns of numbers or lists, if not all the rest."
        )
        ignore_columns: list[Label] = Field([], description="Columns that are not features.")
        decimal_comma: bool = Field(False, description="Whether 1,5 is one and a half.")
        standardize: bool = Field(
            True,
            description="Scale each column by the first task's training rows. It is false with "
            "the backbone `none`.",
        )

    @classmethod
    def first_defaults(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        # RanPAC trains no backbone on vectors, so an MLP would stay random.
        usual = "none" if stated.get("method.name") == "ranpac" else "mlp"
        return UNCHANGED_IMAGE_SETTINGS | {"data.inputs": "vectors", "model.backbone": usual}

    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        is_mlp = str(stated.get("model.backbone")).lower() == "mlp"
        return {"model.staged": True} if is_mlp else {}

    def load(self, path: Path) -> Source[Rows]:
        if suffix_of(path.name) in ("npz", "npy") or (path.is_dir() and files_in(path, "npy")):
            return read_vector_arrays(path, self.config)
        return row_files.VectorReader(self.config).read(path)


@register("text")
class Text(Dataset):
    """Your own texts with their labels, in CSV, TSV, JSON Lines or Parquet files."""

    needs_path = True

    class Config(_RowFileConfig, TextConfig):
        text_column: Label | None = Field(
            None, description="The column of texts, if it is unclear."
        )

    @classmethod
    def first_defaults(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        return UNCHANGED_IMAGE_SETTINGS | {"data.inputs": "text", "model.backbone": TEXT_BACKBONE}

    def load(self, path: Path) -> Source[Rows]:
        return row_files.TextReader(self.config).read(path)
