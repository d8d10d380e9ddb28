"""The user's own images: class folders, or arrays in an .npz file."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from stabgap.data.arrays import as_pixels, kept_warm
from stabgap.data.folders import read_folders
from stabgap.data.sets.common import photograph_defaults, side_of
from stabgap.data.source import Dataset, Source, Split
from stabgap.errors import DataError, some
from stabgap.registry import register
from stabgap.spec.sections import IMAGENET_STATISTICS


@register("image_folder")
class ImageFolder(Dataset):
    """Your own folder of class folders, with or without train and test folders above them."""

    needs_path = True

    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        size = side_of(stated, 64)
        if size > 128:
            return photograph_defaults(size)
        small = {"data.size": size, "data.augment": "crop_flip", "data.pad": size // 8}
        return IMAGENET_STATISTICS | small

    def load(self, path: Path) -> Source:
        return read_folders(path)


@register("npz")
class Npz(Dataset):
    """Your own arrays: x_train, y_train, x_test and y_test, or just x and y."""

    needs_path = True
    defaults: ClassVar[Mapping[str, Any]] = {"model.backbone": "small"}

    class Config(Dataset.Config):
        layout: Literal["auto", "channels_first", "channels_last"] = Field(
            "auto", description="Needed only when the shape could be read either way."
        )

    def load(self, path: Path) -> Source:
        if not path.is_file():
            raise DataError(f"data.path: {path} is not a file; point it at an .npz file.")
        try:
            return self._source(_read_npz(path))
        except (OSError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise DataError(f"{path}: {error}.") from None

    def _source(self, arrays: dict[str, np.ndarray]) -> Source:
        pairs = {
            "train": _pair(arrays, "train") or _pair(arrays, ""),
            "test": _pair(arrays, "test"),
            "val": _pair(arrays, "val") or _pair(arrays, "valid"),
        }
        if pairs["train"] is None:
            raise ValueError(f"it holds {some(arrays)}; name them x_train and y_train, or x and y")
        if pairs["test"] is None:
            pairs["test"], pairs["val"] = pairs["val"], None
        names = np.unique(pairs["train"][1])
        splits = {}
        for role, pair in pairs.items():
            if pair is None:
                continue
            images, labels = pair
            if unknown := sorted({str(x) for x in np.unique(labels)} - {str(x) for x in names}):
                raise ValueError(f"the classes {some(unknown)} are in {role} but not in train")
            positions = np.searchsorted(names, labels.astype(names.dtype))
            splits[role] = Split(as_pixels(images, self.config.layout), positions)
        classes = [str(name) for name in names]
        return Source(classes, splits["train"], splits.get("test"), splits.get("val"))


@kept_warm
def _read_npz(path: Path) -> dict[str, np.ndarray]:
    if not zipfile.is_zipfile(path):
        raise ValueError("not an .npz archive; write it with numpy.savez")
    arrays = {}
    with np.load(path, allow_pickle=False) as archive:
        for name in archive.files:
            try:
                arrays[name.lower()] = np.asarray(archive[name])
            except ValueError:
                raise ValueError(
                    f"{name} holds Python objects, which are never unpickled; "
                    "save it with .astype(str) or a numeric type"
                ) from None
    return arrays


def _pair(arrays: dict[str, np.ndarray], role: str) -> tuple[np.ndarray, np.ndarray] | None:
    def find(*words: str) -> np.ndarray | None:
        names = (n.strip("_") for w in words for n in (f"{w}_{role}", f"{role}_{w}"))
        return next((arrays[name] for name in names if name in arrays), None)

    images, labels = find("x", "images", "data"), find("y", "labels", "targets")
    if images is None and labels is None:
        return None
    if images is None or labels is None:
        raise ValueError(f"it holds {some(arrays)}; give both x and y for {role or 'the images'}")
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.ndim != 1 or labels.shape != images.shape[:1]:
        raise ValueError(
            f"labels of shape {labels.shape} do not fit images of shape {images.shape}; "
            "give one label for each image, not one-hot rows"
        )
    if labels.dtype.kind == "f":
        if not np.isfinite(labels).all() or (labels % 1).any():
            raise ValueError("labels must be whole numbers or text")
        labels = labels.astype(np.int64)
    return images, np.char.decode(labels, "utf-8") if labels.dtype.kind == "S" else labels
