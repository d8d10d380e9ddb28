"""Images and labels as arrays: one .npz file, or a folder of .npy files."""

import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stabgap.data.arrays import as_pixels, kept_warm
from stabgap.data.columns import plain
from stabgap.data.decode import BLACK, DIM, SET_SCALE, white_of
from stabgap.data.roles import ROLES, unlabelled, with_test
from stabgap.data.source import Source, Split
from stabgap.data.tree import files_in
from stabgap.errors import DataError, some

_IMAGES = ("x", "images", "data", "image", "imgs")
_LABELS = ("y", "labels", "targets", "label", "target")


class _Pair(NamedTuple):
    name: str
    images: np.ndarray
    labels: np.ndarray


def read_arrays(path: Path, layout: str, pixel_max: float | None) -> Source:
    if not path.exists() or (path.is_file() and path.suffix.lower() == ".npy"):
        raise DataError(
            f"data.path: {path} is not a file of images with labels; point it at an .npz file, "
            "or at the folder of the .npy files."
        )
    try:
        if path.is_dir():
            arrays = {file.stem: _read_npy(file) for file in files_in(path, "npy")}
        else:
            arrays = _read_npz(path)
        return _source(arrays, layout, pixel_max)
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{path}: {error}.") from None


def _source(arrays: dict[str, np.ndarray], layout: str, pixel_max: float | None) -> Source:
    notes: list[str] = []
    pairs = _pairs(arrays, notes)
    whites = dict.fromkeys(pairs, pixel_max) if pixel_max else _whites(pairs, notes)
    names = np.unique(pairs["train"].labels)
    splits = {}
    for role, (_, images, labels) in pairs.items():
        if unknown := sorted({str(x) for x in np.unique(labels)} - {str(x) for x in names}):
            raise ValueError(f"the classes {some(unknown)} are in {role} but not in train")
        positions = np.searchsorted(names, labels.astype(names.dtype))
        splits[role] = Split(as_pixels(images, layout, whites[role]), positions)
    classes = [str(name) for name in names]
    return Source(classes, splits["train"], splits.get("test"), splits.get("val"), notes)


def _pairs(arrays: dict[str, np.ndarray], notes: list[str]) -> dict[str, _Pair]:
    unused = {plain(name): name for name in arrays}

    def take(words: tuple[str, ...], split: str) -> str | None:
        keys = (key for word in words for key in (word + split, split + word))
        return next((unused.pop(key) for key in keys if key in unused), None)

    used, pairs = set[str | None](), {}
    for split, role in (ROLES | {"dev": "val", "eval": "val", "": "train"}).items():
        if role in pairs:
            continue
        images, labels = take(_IMAGES, split), take(_LABELS, split)
        used |= {images, labels}
        if images and labels:
            pairs[role] = _pair(images, arrays[images], arrays[labels], notes)
        elif images and role != "train":
            notes.append(unlabelled(images))
        elif images or labels:
            raise ValueError(
                f"it holds {some(arrays)}; give both x and y for {split or 'the images'}"
            )
    if "train" not in pairs:
        held = some(arrays) or "no arrays"
        raise ValueError(f"it holds {held}; name them x_train and y_train, or x and y")
    if others := [name for name in arrays if name not in used]:
        notes.append(
            f"Ignored arrays that are not the images or labels of a split: {some(others)}."
        )
    return with_test(pairs)


def _pair(name: str, images: np.ndarray, labels: np.ndarray, notes: list[str]) -> _Pair:
    labels = labels.reshape(-1) if labels.ndim == 2 and 1 in labels.shape else labels
    marks = labels.ndim == 2 and labels.dtype.kind in "buif" and np.isin(labels, (0, 1)).all()
    if marks and len(labels) in images.shape and (several := (labels.sum(1) > 1).sum()):
        raise ValueError(
            f"the labels are multi-label: {several} images of {name} have several classes; "
            "give each image one"
        )
    axes = [axis for axis, size in enumerate(images.shape) if labels.shape == (size,)]
    if not axes or (axes[0] and len(axes) > 1):
        raise ValueError(
            f"labels of shape {labels.shape} do not fit images of shape {images.shape}; "
            "give one label for each image along axis 0, not one-hot rows"
        )
    if axes[0]:  # as MATLAB stores them
        notes.append(f"{name} has the shape {images.shape}, so axis {axes[0]} counts its images.")
        images = np.moveaxis(images, axes[0], 0)
    if labels.dtype.kind == "f":
        if not np.isfinite(labels).all() or (labels % 1).any():
            raise ValueError("labels must be whole numbers or text")
        labels = labels.astype(np.int64)
    if images.dtype.kind not in "buif" or not images.size:
        raise ValueError(
            f"{name}, {images.dtype} of shape {images.shape}, is not a stack of images"
        )
    return _Pair(
        name, images, np.char.decode(labels, "utf-8") if labels.dtype.kind == "S" else labels
    )


def _whites(pairs: dict[str, _Pair], notes: list[str]) -> dict[str, float]:
    """The value that means white in each split. Only 8 and 16 bits state it."""
    unscaled = {role: own for role, own in pairs.items() if own.images.dtype != np.uint8}
    tops = {role: float(own.images.max()) for role, own in unscaled.items()}
    ranges = ", ".join(f"{pairs[role].name} reaches {top:g}" for role, top in tops.items())
    whites = {role: white_of(top) for role, top in tops.items()}
    sixteen = all(own.images.dtype.str[1:] == "u2" for own in unscaled.values())
    if sixteen and max(tops.values(), default=0) > 255:
        whites = dict.fromkeys(tops, 65535)
    mixed = len(set(whites.values())) > 1
    # A split that is dim as 0 to 255 may as well be one that overshoots 0 to 1.
    least = DIM if mixed or 65535 in whites.values() else BLACK
    if any(white > 1 and 255 * tops[role] / white < least for role, white in whites.items()):
        raise ValueError(
            f"{ranges}, so images would come out nearly black as 0 to {max(whites.values())}; "
            f"{SET_SCALE}"
        )
    if mixed:
        notes.append(f"The splits are stored in 0 to 1 and in 0 to 255, and are read so: {ranges}.")
    return dict.fromkeys(pairs, 255.0) | whites


@kept_warm
def _read_npz(path: Path) -> dict[str, np.ndarray]:
    if not zipfile.is_zipfile(path):
        raise ValueError("not an .npz archive; write it with numpy.savez")
    arrays = {}
    with np.load(path, allow_pickle=False) as archive:
        for name in archive.files:
            try:
                arrays[name] = np.asarray(archive[name])
            except ValueError:
                raise ValueError(
                    f"{name} holds Python objects, which are never unpickled; "
                    "save it with .astype(str) or a numeric type"
                ) from None
    return arrays


@kept_warm
def _read_npy(file: Path) -> np.ndarray:
    try:
        return np.asarray(np.load(file, allow_pickle=False))
    except ValueError:
        raise ValueError(
            f"{file.name} is cut short or holds Python objects, which are never unpickled; "
            "save it again with numpy.save, as text or a numeric type"
        ) from None
