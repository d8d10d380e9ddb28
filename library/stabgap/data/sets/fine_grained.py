"""CUB-200-2011 and FGVC-Aircraft, in the layouts that their archives unpack to."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field
from torchvision import datasets

from stabgap.data.folders import read_folders, split_folders
from stabgap.data.sets.common import holding, obtain, photograph_defaults, side_of, table
from stabgap.data.source import Dataset, Source, Split
from stabgap.errors import DataError
from stabgap.registry import register


class _FineGrained(Dataset):
    class Config(Dataset.Config):
        crop_to_box: bool = Field(False, description="Keep only each image's bounding box.")

    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        order = {"scenario.class_order": "shuffled"}
        return photograph_defaults(side_of(stated, 224), squash=True) | order

    def load(self, path: Path) -> Source:
        if split_folders(path):
            if self.config.crop_to_box:
                raise DataError(f"data.crop_to_box: the class folders in {path} have no boxes.")
            return read_folders(path)
        try:
            return self.published(path)
        except (KeyError, ValueError) as error:
            raise DataError(f"the lists in {path} disagree at {error}; unpack it again.") from None

    def published(self, path: Path) -> Source:
        raise NotImplementedError


@register("cub200")
class Cub200(_FineGrained):
    """CUB-200-2011: 11,788 photographs of 200 bird species."""

    classes = 200

    def published(self, path: Path) -> Source:
        def find() -> Path | None:
            return holding(path, "train_test_split.txt", "CUB_200_2011")

        archive = "CUB_200_2011.tgz"
        root = obtain(path, find, f"{archive} or its folder CUB_200_2011", archive=archive)
        files, labels, is_train = (
            dict(table(root / f"{name}.txt", 2))
            for name in ("images", "image_class_labels", "train_test_split")
        )
        names = {int(labels[key]): file.partition("/")[0] for key, file in files.items()}
        numbers = sorted(names)
        boxes = {}
        if self.config.crop_to_box:
            for key, *box in table(root / "bounding_boxes.txt", 5):
                x, y, width, height = map(float, box)
                boxes[key] = [round(edge) for edge in (x, y, x + width, y + height)]

        def split(flag: str) -> Split:
            keys = [key for key in files if is_train[key] == flag]
            return Split(
                [str(root / "images" / files[key]) for key in keys],
                np.searchsorted(numbers, [int(labels[key]) for key in keys]),
                np.array([boxes[key] for key in keys]) if boxes else None,
            )

        return Source([names[number] for number in numbers], split("1"), split("0"))


@register("aircraft")
class Aircraft(_FineGrained):
    """FGVC-Aircraft: 10,000 photographs of 100 variants; trains on trainval."""

    classes = 100

    def published(self, path: Path) -> Source:
        archive = "fgvc-aircraft-2013b.tar.gz"
        root = obtain(
            path,
            lambda: holding(path, "variants.txt", "data", "fgvc-aircraft-2013b/data"),
            f"{archive} or its folder fgvc-aircraft-2013b",
            archive=archive,
            download=partial(datasets.FGVCAircraft, download=True)
            if self.config.download
            else None,
        )
        numbers = {name: n for n, (name,) in enumerate(table(root / "variants.txt", 1))}
        boxes = {}
        if self.config.crop_to_box:
            for key, *box in table(root / "images_box.txt", 5):
                left, top, right, bottom = map(int, box)
                boxes[key] = [left - 1, top - 1, right, bottom]  # published from 1, inclusive

        def split(name: str) -> Split:
            rows = table(root / f"images_variant_{name}.txt", 2)
            return Split(
                [str(root / "images" / f"{key}.jpg") for key, _ in rows],
                np.array([numbers[variant] for _, variant in rows]),
                np.array([boxes[key] for key, _ in rows]) if boxes else None,
            )

        return Source(list(numbers), split("trainval"), split("test"))
