"""The user's own images: class folders, lists, Parquet files or arrays."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field

from stabgap.data.decode import Reading
from stabgap.data.folders import read_domains, read_folders
from stabgap.data.labels import Order, in_number_order
from stabgap.data.lists import ListOptions, lists_in, read_lists
from stabgap.data.numpy_files import read_arrays
from stabgap.data.parquet import read_parquet
from stabgap.data.readers import other_reader
from stabgap.data.sets.common import photograph_defaults, side_of
from stabgap.data.source import Dataset, Source
from stabgap.errors import DataError, some
from stabgap.registry import register
from stabgap.spec.sections import IMAGENET_STATISTICS, Label


class _Own(Dataset):
    needs_path = True

    class Config(Dataset.Config):
        pixel_max: float | None = Field(
            None, gt=0, description="The stored value that means white; null: by the bit depth."
        )


class _OwnFiles(_Own):
    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        size = side_of(stated, 64)
        if size > 128:
            return photograph_defaults(size)
        small = {"data.size": size, "data.augment": "crop_flip", "data.pad": size // 8}
        return IMAGENET_STATISTICS | small

    def load(self, path: Path) -> Source:
        reading = Reading(pixel_max=self.config.pixel_max)
        return self.read(path).with_splits(lambda split: replace(split, reading=reading))

    def read(self, path: Path) -> Source:
        raise NotImplementedError


@register("image_folder")
class ImageFolder(_OwnFiles):
    """Your own folder of class folders, with or without train and test folders above them."""

    class Config(_Own.Config):
        top_folders: Literal["auto", "classes", "domains"] = Field(
            "auto", description="What the first level of folders is, where that is in doubt."
        )
        class_sort: Literal["text", "numeric"] = Field(
            "text", description="`numeric` puts the folder 2 before 10."
        )

    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        domains = {"data.top_folders": "domains"} if stated.get("scenario.domains") else {}
        return {**super().defaults_for(stated), **domains}

    def read(self, path: Path) -> Source:
        order: Order = in_number_order if self.config.class_sort == "numeric" else sorted
        if self.config.top_folders == "domains":
            source = read_domains(path, order)
        else:
            source = self._read_classes(path, order)
        source.notes.extend(_doubts(source.classes))
        if lists := [file.name for file in lists_in(path)]:
            source.notes.append(
                f"Ignored {some(lists)}: the classes are the folders. To take the labels from a "
                "list, set data.name: image_list."
            )
        return source

    def _read_classes(self, path: Path, order: Order) -> Source:
        try:
            return read_folders(path, order, as_named=self.config.top_folders == "classes")
        except DataError as error:
            if path.is_dir() and (reader := other_reader(path)):
                raise DataError(
                    f"{error} To read its other files, set data.name: {reader}."
                ) from None
            raise


def _doubts(classes: list[str]) -> list[str]:
    notes = []
    numbered = len({re.sub("[0-9]+", "0", name) for name in classes}) == 1
    if numbered and classes != in_number_order(classes):
        notes.append(
            f"The classes are sorted as text ({some(classes, 4)}), so a published class order "
            "picks other classes than it means; set data.class_sort: numeric."
        )
    spellings = {name.casefold(): name for name in classes}
    if alike := [name for name in classes if spellings[name.casefold()] != name]:
        other = spellings[alike[0].casefold()]
        notes.append(f"{alike[0]} and {other} differ only in letter case, and are two classes.")
    return notes


class _Columns(_Own.Config):
    file_column: Label | None = Field(None, description="The column of images, if in doubt.")
    label_column: Label | None = Field(None, description="The column of labels, if in doubt.")


@register("image_list")
class ImageList(_OwnFiles):
    """Your own CSV, TSV or text list of image files and labels, or a folder of such lists."""

    class Config(_Columns):
        match_case: bool | None = Field(
            None, description="Whether the labels Cat and cat are two classes; null refuses them."
        )

    def read(self, path: Path) -> Source:
        config = self.config
        return read_lists(
            path, ListOptions(config.file_column, config.label_column, config.match_case)
        )


@register("parquet")
class Parquet(_OwnFiles):
    """Parquet files of images and labels, in Hugging Face's layout."""

    class Config(_Columns):
        pass

    def read(self, path: Path) -> Source:
        return read_parquet(path, self.config.file_column, self.config.label_column)


@register("npz")
class Npz(_Own):
    """Your own arrays, in an .npz file or .npy files: x_train, y_train and so on, or x and y."""

    defaults: ClassVar[Mapping[str, Any]] = {"model.backbone": "small"}

    class Config(_Own.Config):
        layout: Literal["auto", "channels_first", "channels_last"] = Field(
            "auto", description="Needed only when the shape could be read either way."
        )

    def load(self, path: Path) -> Source:
        return read_arrays(path, self.config.layout, self.config.pixel_max)
