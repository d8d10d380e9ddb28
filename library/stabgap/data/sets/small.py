"""Sets of small images: digits, MNIST, Fashion-MNIST and CIFAR."""

import gzip
import pickle
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torchvision import datasets

from stabgap.data.cache import kept_warm
from stabgap.data.images.decoding import as_pixels
from stabgap.data.readers.tables import plain
from stabgap.data.sets.download import Remote
from stabgap.data.sets.published import Published, holding
from stabgap.data.source import Dataset, Source, Split
from stabgap.errors import DataError
from stabgap.registry import register

_IDX = [f"{s}-{k}-ubyte" for s in ("train", "t10k") for k in ("images-idx3", "labels-idx1")]


@register("digits")
class Digits(Dataset):
    """1,797 handwritten 8×8 digits that come with scikit-learn; needs no files."""

    classes, side, published = 10, 8, True
    defaults: ClassVar[Mapping[str, Any]] = {
        "data.mean": [0.305],
        "data.std": [0.376],
        "model.backbone": "small",
        "training.epochs": 10,
        "training.batch_size": 32,
    }

    def load(self, path: Path) -> Source:
        from sklearn.datasets import load_digits  # slow to import, and the service never loads

        digits = load_digits()
        pixels = as_pixels(digits.images / 16)
        return Source(list("0123456789"), Split(pixels, digits.target.astype(np.int64)))


@register("mnist")
class Mnist(Published):
    """70,000 handwritten 28×28 digits, as four IDX files."""

    classes, side = 10, 28
    defaults: ClassVar[Mapping[str, Any]] = {
        "data.mean": [0.1307],
        "data.std": [0.3081],
        "data.grey": True,
        "model.backbone": "lenet",
    }
    archive: ClassVar[Any] = datasets.MNIST
    names: ClassVar[list[str]] = list("0123456789")
    debian_folder: ClassVar[Path | None] = None

    def find(self, path: Path) -> Path | None:
        found = holding(path, f"{_IDX[-1]}*", f"{self.archive.__name__}/raw", "raw")
        if found is None and self.config.path is None and self.debian_folder:
            return holding(self.debian_folder, f"{_IDX[-1]}*")
        return found

    def wanted(self) -> str:
        return ", ".join(f"{name}.gz" for name in _IDX)

    def remotes(self) -> Sequence[Remote]:
        # In this order, since the last file is the one that shows the set to be there.
        sums, mirrors = dict(self.archive.resources), self.archive.mirrors
        files = [f"{name}.gz" for name in _IDX]
        return [Remote(file, [mirror + file for mirror in mirrors], sums[file]) for file in files]

    def order(self, folders: Collection[str]) -> list[str]:
        """Follow the published order, in which a folder may lack the `/top` of `T-shirt/top`."""
        numbers = {plain(name): n for n, name in enumerate(self.names)}
        numbers |= {plain(name.partition("/")[0]): n for n, name in enumerate(self.names)}
        if all(plain(name) in numbers for name in folders):
            return sorted(folders, key=lambda name: numbers[plain(name)])
        return super().order(folders)

    def read(self, root: Path) -> Source:
        arrays = []
        for name in _IDX:
            file = root / name if (root / name).is_file() else root / f"{name}.gz"
            try:
                arrays.append(_read_idx(file))
            except (OSError, ValueError, EOFError, zlib.error) as error:
                raise DataError(f"cannot read {file} ({error}); fetch it again.") from None
        train, test = (Split(as_pixels(x), y.astype(np.int64)) for x, y in (arrays[:2], arrays[2:]))
        return Source(self.names, train, test)


@register("fashion_mnist")
class FashionMnist(Mnist):
    """70,000 28×28 pictures of clothing in 10 classes, as four IDX files."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "data.mean": [0.2860],
        "data.std": [0.3530],
        "data.grey": True,
        "model.backbone": "lenet",
    }
    archive = datasets.FashionMNIST
    names = datasets.FashionMNIST.classes
    debian_folder = Path("/usr/share/datasets/fashion-mnist")


@register("cifar10")
class Cifar10(Published):
    """60,000 32×32 photographs in 10 classes: the Python archive, or class folders."""

    classes, side = 10, 32
    defaults: ClassVar[Mapping[str, Any]] = {
        "data.augment": "crop_flip",
        "data.pad": 4,
        "data.mean": [0.4914, 0.4822, 0.4465],
        "data.std": [0.2470, 0.2435, 0.2616],
    }
    archive: ClassVar[Any] = datasets.CIFAR10
    archives: ClassVar[Sequence[str]] = (archive.filename,)
    label_key = "labels"

    def find(self, path: Path) -> Path | None:
        return holding(path, self.archive.meta["filename"], self.archive.base_folder)

    def wanted(self) -> str:
        return (
            f"{self.archive.filename}, its folder {self.archive.base_folder}, "
            "or train/<class>/ and test/<class>/ folders"
        )

    def remotes(self) -> Sequence[Remote]:
        return [Remote(self.archive.filename, [self.archive.url], self.archive.tgz_md5)]

    def order(self, folders: Collection[str]) -> list[str]:
        """Sort as CIFAR does: alphabetically, in lower case."""
        places = {name: n for n, name in enumerate(super().order({f.lower() for f in folders}))}
        return sorted(sorted(folders), key=lambda name: places[name.lower()])

    def read(self, root: Path) -> Source:
        archive, meta = self.archive, self.archive.meta
        try:
            names = _read_batch(root / meta["filename"])[meta["key"]]
            train, test = (
                self._split(root, files) for files in (archive.train_list, archive.test_list)
            )
        except (OSError, KeyError, ValueError, EOFError, pickle.UnpicklingError) as error:
            raise DataError(f"cannot read {root} ({error}); unpack the archive again.") from None
        return Source(list(names), train, test)

    def _split(self, folder: Path, files: list[list[str]]) -> Split:
        batches = [_read_batch(folder / name) for name, _ in files]
        pixels = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32)
        labels = np.concatenate([batch[self.label_key] for batch in batches])
        return Split(as_pixels(pixels), labels.astype(np.int64))


@register("cifar100")
class Cifar100(Cifar10):
    """60,000 32×32 photographs in 100 classes: the Python archive, or class folders."""

    classes = 100
    defaults: ClassVar[Mapping[str, Any]] = {
        **Cifar10.defaults,
        "data.mean": [0.5071, 0.4866, 0.4409],
        "data.std": [0.2009, 0.1984, 0.2023],
        "scenario.class_order": "icarl",
    }
    archive = datasets.CIFAR100
    archives = (archive.filename,)
    label_key = "fine_labels"


@kept_warm
def _read_idx(file: Path) -> np.ndarray:
    """Read an IDX file. torchvision's reader cannot read gzipped ones in a read-only folder."""
    raw = file.read_bytes()
    raw = gzip.decompress(raw) if raw[:2] == b"\x1f\x8b" else raw
    if len(raw) < 4 or raw[:3] != b"\0\0\x08":
        raise ValueError("not an IDX file of bytes")
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3]).reshape(shape).copy()


class _ArraysOnly(pickle.Unpickler):
    """CIFAR is published as pickles. This one can build arrays, and can run nothing else.

    torchvision's reader takes only the published checksums, and so no subset or relabelled copy.
    """

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        allowed = ("numpy._core.multiarray._reconstruct", "numpy.ndarray", "numpy.dtype")
        if f"{module}.{name}" not in (*allowed, "_codecs.encode"):
            raise pickle.UnpicklingError(f"it holds code, {module}.{name}")
        return super().find_class(module, name)


@kept_warm
def _read_batch(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        return dict(_ArraysOnly(stream, encoding="latin1").load())
