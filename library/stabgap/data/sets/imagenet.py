"""ImageNet-1K, its 100-class subsets, ImageNet-R, ImageNet-A and Tiny ImageNet."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from stabgap.data.readers.files import image_files, subfolders
from stabgap.data.readers.folders import read_folders, read_splits, split_folders
from stabgap.data.sets.published import Photographs, Published, holding, table
from stabgap.data.source import Dataset, Source, Split
from stabgap.errors import DataError
from stabgap.registry import register
from stabgap.spec.split import ICARL_SEED

CMC_CLASSES = Path(__file__).with_name("imagenet100.txt")
"""The subset of HobbitLong/CMC, in the task order of the stability-gap paper."""


@register("imagenet")
class ImageNet(Photographs):
    """ImageNet-1K, as train/<wnid>/ and val/<wnid>/ folders."""

    classes = 1000
    defaults: ClassVar[Mapping[str, Any]] = {"scenario.class_order": "icarl"}

    def find(self, path: Path) -> Path | None:
        return path if len(split_folders(path)) > 1 else None

    def sorted_copy(self, path: Path) -> None:
        """Look for no sorted copy, since the published layout is class folders already."""

    def wanted(self) -> str:
        return (
            "train/<wnid>/ and val/<wnid>/ folders, unpacked from ILSVRC2012_img_train.tar and "
            "ILSVRC2012_img_val.tar with the validation images sorted by class,"
        )

    def read(self, root: Path) -> Source:
        splits = split_folders(root)
        # ImageNet's own test images have no labels; the field scores on val.
        scored = splits.get("val") or splits["test"]
        return read_splits(splits["train"], scored, self.subset(splits["train"]))

    def subset(self, train: Path) -> list[str] | None:
        return None


@register("imagenet100")
class ImageNet100(ImageNet):
    """100 ImageNet classes, read from ImageNet's folders."""

    classes = 100
    defaults: ClassVar[Mapping[str, Any]] = {}

    class Config(Dataset.Config):
        subset: Literal["cmc", "podnet", "lucir", "icarl"] = Field(
            "cmc",
            description="Whose 100 classes to use, and in whose order: `cmc` (the stability-gap "
            "paper's), `podnet`, `lucir`, or `icarl` for LUCIR's classes in iCaRL's order.",
        )

    def subset(self, train: Path) -> list[str]:
        if self.config.subset == "cmc":
            return CMC_CLASSES.read_text().split()
        wnids = sorted(folder.name for folder in train.glob("n*") if folder.is_dir())
        if len(wnids) != 1000:
            raise DataError(
                f"data.subset: {self.config.subset} is chosen among all 1,000 class folders, and "
                f"{train} has {len(wnids)}; for a ready-made subset use image_folder."
            )
        if self.config.subset == "podnet":
            return _shuffled(wnids[:100])
        drawn = _shuffled(wnids)[:100]
        # LUCIR's code copies its draw into folders, reads those in name order and shuffles again.
        return _shuffled(sorted(drawn)) if self.config.subset == "lucir" else drawn


def _shuffled(wnids: list[str]) -> list[str]:
    return [wnids[i] for i in np.random.RandomState(ICARL_SEED).permutation(len(wnids))]


@register("imagenet_r")
class ImageNetR(Photographs):
    """ImageNet-R: 30,000 paintings, cartoons and other renditions of 200 ImageNet classes."""

    classes = 200
    homes: ClassVar[Sequence[str]] = ("imagenet-r",)
    archives: ClassVar[Sequence[str]] = ("imagenet-r.tar",)
    defaults = ImageNet.defaults

    def find(self, path: Path) -> Path | None:
        return holding(path, "n" + "[0-9]" * 8, *self.homes)

    def read(self, root: Path) -> Source:
        source = read_folders(root)
        source.notes.append(
            f"{self.config.name} has no official split, so data.test_fraction of it is held out. "
            "To compare with a paper, use that paper's train and test folders."
        )
        return source


@register("imagenet_a")
class ImageNetA(ImageNetR):
    """ImageNet-A: 7,500 photographs of 200 ImageNet classes that a ResNet-50 gets wrong."""

    homes = ("imagenet-a",)
    archives = ("imagenet-a.tar",)


@register("tiny_imagenet")
class TinyImageNet(Published):
    """Tiny ImageNet: 200 classes at 64×64, scored on its labelled val images."""

    classes, side = 200, 64
    defaults: ClassVar[Mapping[str, Any]] = {
        "data.augment": "crop_flip",
        "data.pad": 4,
        "data.mean": [0.4802, 0.4481, 0.3975],
        "data.std": [0.2770, 0.2691, 0.2821],
    }
    homes = ("tiny-imagenet-200",)
    archives = ("tiny-imagenet-200.zip",)

    def find(self, path: Path) -> Path | None:
        return holding(path, "val/val_annotations.txt", *self.homes)

    def sorted_copy(self, path: Path) -> Path | None:
        return None if self.find(path) else super().sorted_copy(path)

    def read(self, root: Path) -> Source:
        if not (root / "val" / "images").is_dir():
            return read_splits(root / "train", root / "val")
        wnids = sorted(folder.name for folder in subfolders(root / "train"))
        files = [list(image_files(root / "train" / wnid)) for wnid in wnids]
        labels = np.repeat(np.arange(len(wnids)), [len(paths) for paths in files])
        rows = table(root / "val" / "val_annotations.txt", 3)
        if unknown := {wnid for _, wnid, _ in rows} - set(wnids):
            raise DataError(f"{root}/val names {min(unknown)}, which train lacks; unpack again.")
        # Scripts move or copy these into class folders of many shapes, and some change the suffix.
        found = {Path(file).stem.lower(): file for file in image_files(root / "val")}
        test = Split(
            [
                found.get(Path(name).stem.lower(), f"{root}/val/images/{name}")
                for name, _, _ in rows
            ],
            np.searchsorted(wnids, [wnid for _, wnid, _ in rows]),
        )
        return Source(wnids, Split([file for paths in files for file in paths], labels), test)
