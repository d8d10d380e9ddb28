"""CUB-200-2011, FGVC-Aircraft and Stanford Cars, in the layouts that their archives unpack to."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from pydantic import Field
from torchvision import datasets

from stabgap.data.readers.folders import split_folders
from stabgap.data.sets.download import Remote
from stabgap.data.sets.published import Photographs, holding, table
from stabgap.data.source import Dataset, Source, Split
from stabgap.errors import DataError
from stabgap.registry import register


class _FineGrained(Photographs):
    squash = True
    defaults: ClassVar[Mapping[str, Any]] = {"scenario.class_order": "shuffled"}

    class Config(Dataset.Config):
        crop_to_box: bool = Field(False, description="Keep only each image's bounding box.")

    def read_sorted(self, root: Path) -> Source:
        if self.config.crop_to_box:
            raise DataError(f"data.crop_to_box: the class folders in {root} have no boxes.")
        return super().read_sorted(root)


@register("cub200")
class Cub200(_FineGrained):
    """CUB-200-2011: 11,788 photographs of 200 bird species."""

    classes = 200
    homes = ("CUB_200_2011",)
    archives = ("CUB_200_2011.tgz",)

    def find(self, path: Path) -> Path | None:
        return holding(path, "train_test_split.txt", *self.homes)

    def sorted_copy(self, path: Path) -> Path | None:
        # Scripts sort a copy into the unpacked folder, where the lists remain the authority.
        return path if split_folders(path) else None

    def read(self, root: Path) -> Source:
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
    homes = ("fgvc-aircraft-2013b",)
    archives = ("fgvc-aircraft-2013b.tar.gz",)

    def find(self, path: Path) -> Path | None:
        return holding(path, "variants.txt", "data", "fgvc-aircraft-2013b/data")

    def remotes(self) -> Sequence[Remote]:
        return [Remote(self.archives[0], [datasets.FGVCAircraft._URL])]

    def read(self, root: Path) -> Source:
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


@register("cars")
class Cars(_FineGrained):
    """Stanford Cars: 16,185 photographs of 196 models."""

    classes = 196
    homes = ("stanford_cars", "cars", "car_data", "car_data/car_data")
    squash = False
    defaults: ClassVar[Mapping[str, Any]] = {"scenario.class_order": "icarl"}

    def find(self, path: Path) -> Path | None:
        places = (path, path / "stanford_cars")
        marked = (p for p in places if (p / "car_ims").is_dir() or (p / "cars_train").is_dir())
        return next(marked, None)

    def sorted_copy(self, path: Path) -> Path | None:
        # `cars_train` and `cars_test` are splits too, but their images lie in no class folders.
        copy = super().sorted_copy(path)
        return copy if copy and split_folders(copy, any_name=False) else None

    def wanted(self) -> str:
        return (
            "train/<class>/ and test/<class>/ folders; or cars_train/, cars_test/, devkit/ and "
            "cars_test_annos_withlabels.mat; or car_ims/ and cars_annos.mat"
        )

    def read(self, root: Path) -> Source:
        if (root / "car_ims").is_dir():
            stored = _matlab(root, "cars_annos.mat")
            rows, tested = stored["annotations"], stored["annotations"]["test"] == 1
            train, test = (
                self._split(root, rows[chosen], "relative_im_path") for chosen in (~tested, tested)
            )
        else:
            stored = _matlab(root, "cars_meta.mat")
            train, test = (
                self._split(_inside(root / folder), _matlab(root, name)["annotations"], "fname")
                for folder, name in (
                    ("cars_train", "cars_train_annos.mat"),
                    ("cars_test", "cars_test_annos_withlabels.mat"),
                )
            )
        # Papers read this set from class folders, and so number its classes in name order.
        names = stored["class_names"].tolist()
        position = np.argsort(np.argsort(names))
        source = Source(sorted(names), train, test)
        return source.with_splits(lambda split: replace(split, labels=position[split.labels]))

    def _split(self, folder: Path, rows: np.ndarray, column: str) -> Split:
        edges = [rows[f"bbox_{edge}"].astype(np.int64) for edge in ("x1", "y1", "x2", "y2")]
        boxes = np.stack(edges, 1) - np.array([1, 1, 0, 0])  # published from 1, inclusive
        return Split(
            [str(folder / name) for name in rows[column]],
            rows["class"].astype(np.int64) - 1,
            boxes if self.config.crop_to_box else None,
        )


def _inside(folder: Path) -> Path:
    """Skip the second level of `cars_train/cars_train/`, which Kaggle's copy has."""
    return folder / folder.name if (folder / folder.name).is_dir() else folder


def _matlab(root: Path, name: str) -> dict[str, Any]:
    from scipy.io import loadmat, matlab  # slow to import, and the service never loads

    if not (folder := holding(root, name, "devkit", "car_devkit/devkit")):
        raise DataError(f"data.path: {name} is missing; put it in {root} or in its devkit/.")
    try:
        return dict(loadmat(folder / name, squeeze_me=True))
    except (OSError, ValueError, matlab.MatReadError) as error:
        raise DataError(f"cannot read {folder / name} ({error}); fetch it again.") from None
