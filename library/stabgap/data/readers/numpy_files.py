"""Images or vectors, and their labels, as arrays: one .npz file, or a folder of .npy files."""

import zipfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from stabgap.data.cache import kept_warm
from stabgap.data.images.decoding import BLACK, DIM, SET_SCALE, as_pixels, white_of
from stabgap.data.readers.files import files_in
from stabgap.data.readers.split_names import PLAIN_NAMES, unlabelled, with_test
from stabgap.data.readers.tables import MINUS_ONE, Record, as_rows, plain, source_of
from stabgap.data.source import AnySplit, Rows, Source, Split
from stabgap.data.vectors import as_float32, first_not_finite
from stabgap.errors import DataError, some

_IMAGES = ("x", "images", "data", "image", "imgs", "features", "embeddings", "vectors")
_LABELS = ("y", "labels", "targets", "label", "target")
_UNREADABLE = (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error)
_SAMPLED_IMAGES = 2048
_FEWEST_LEVELS = 4
"""A pixel that takes fewer of the 256 levels than this, in all images, is lost by rounding."""


class _Pair(NamedTuple):
    name: str
    images: np.ndarray
    labels: np.ndarray


def read_arrays(path: Path, config: Any) -> Source:
    """Read the images at `path`, as the spec's `data` section says."""
    return _read(path, lambda arrays: _source(arrays, config), "images")


def read_vector_arrays(path: Path, config: Any) -> Source[Rows]:
    """Read the vectors at `path`, as the spec's `data` section says."""
    return _read(path, lambda arrays: _vectors(arrays, config), "examples")


def holds_vectors(path: Path) -> bool:
    """Tell whether no array at `path` has more than two axes. Only their headers are read."""

    def axes(stream: IO[bytes]) -> int:
        first = np.lib.format.read_magic(stream) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
        return len(read(stream)[0])

    found = []
    with suppress(*_UNREADABLE), ExitStack() as stack:
        if path.is_dir() or path.suffix.lower() == ".npy":
            files = files_in(path, "npy") if path.is_dir() else [path]
            found = [axes(stack.enter_context(file.open("rb"))) for file in files]
        else:
            archive = stack.enter_context(zipfile.ZipFile(path))
            found = [axes(stack.enter_context(archive.open(name))) for name in archive.namelist()]
    return max(found, default=0) == 2


def _read(
    path: Path, source_in: Callable[[dict[str, np.ndarray]], Source[AnySplit]], noun: str
) -> Source[AnySplit]:
    if not path.exists() or (path.is_file() and path.suffix.lower() == ".npy"):
        raise DataError(
            f"data.path: {path} is not a file of {noun} with labels; point it at an .npz file, "
            "or at the folder of the .npy files."
        )
    try:
        files = files_in(path, "npy") if path.is_dir() else [path]
        return source_in({k: array for file in files for k, array in _load(file).items()})
    except _UNREADABLE as error:
        raise DataError(f"{path}: {error}.") from None


def _labelled(
    arrays: dict[str, np.ndarray], config: Any, notes: list[str], noun: str
) -> dict[str, _Pair]:
    pairs = _pairs(arrays, notes, noun)
    for split, (name, images, labels) in list(pairs.items()):
        marked = labels.astype(str) == "-1"
        if config.legacy_reading or config.minus_one == "class" or not marked.any():
            continue
        if split != "train" and marked.all():
            notes.append(unlabelled(pairs.pop(split).name))
        elif config.minus_one == "unlabelled":
            pairs[split] = _Pair(name, images[~marked], labels[~marked])
        else:
            raise ValueError(MINUS_ONE)
    return with_test(pairs)


def _vectors(arrays: dict[str, np.ndarray], config: Any) -> Source[Rows]:
    notes: list[str] = []
    tables, records = dict[str, np.ndarray](), {}
    for split, (name, values, labels) in _labelled(arrays, config, notes, "examples").items():
        if values.ndim != 2 or values.shape[1] != tables.get("train", values).shape[1]:
            raise ValueError(
                f"{name} has the shape {values.shape}; give N × d, with one d for all splits"
            )
        tables[split] = as_float32(values)
        if problem := first_not_finite(tables[split]):
            raise ValueError(f"in {name}, {problem}")
        records[split] = [Record(row, str(label)) for row, label in enumerate(labels.tolist())]
    return as_rows(source_of(records, notes, noun="examples"), tables)


def _source(arrays: dict[str, np.ndarray], config: Any) -> Source:
    notes: list[str] = []
    pairs = _labelled(arrays, config, notes, "images")
    pixel_max, layout = config.pixel_max, config.layout
    whites = dict.fromkeys(pairs, pixel_max) if pixel_max else _whites(pairs, notes)
    names = np.unique(pairs["train"].labels)
    splits = {}
    for split, (_, images, labels) in pairs.items():
        if unknown := sorted({str(x) for x in np.unique(labels)} - {str(x) for x in names}):
            raise ValueError(f"the classes {some(unknown)} are in {split} but not in train")
        positions = np.searchsorted(names, labels.astype(names.dtype))
        splits[split] = Split(as_pixels(images, layout, whites[split]), positions)
    if not config.legacy_reading:
        notes += _check_rounding(pairs["train"], whites["train"], stated=bool(pixel_max))
    classes = [str(name) for name in names]
    return Source(classes, splits["train"], splits.get("test"), splits.get("val"), notes)


def _check_rounding(pair: _Pair, white: float, *, stated: bool) -> list[str]:
    """Refuse floats that 8 bits would ruin, as they do features, and tell of any other rounding."""
    if pair.images.dtype.kind != "f":
        return []
    sample = pair.images[:: len(pair.images) // _SAMPLED_IMAGES + 1]
    levels = sample.reshape(len(sample), -1).astype(np.float32) * (255 / white)
    if np.abs(levels - np.rint(levels)).max() < 0.1:  # they were 8-bit pixels before
        return []
    fix = "If they are not pixels, store them as N × d, which is read as vectors"
    spans = np.ptp(levels, axis=0)
    lost = np.mean(spans[spans > 0] < _FEWEST_LEVELS) > 0.5 if spans.any() else False
    is_line = sum(side > 1 for side in sample.shape[1:]) < 2
    if (lost or is_line) and not stated:
        raise ValueError(
            f"{pair.name} holds floats that do not look like pixels, and that rounding to 8 bits "
            f"could ruin. {fix}; if they are, {SET_SCALE}"
        )
    return [f"The floats of {pair.name} are rounded to 256 levels, as pixels. {fix}."]


def _pairs(arrays: dict[str, np.ndarray], notes: list[str], noun: str) -> dict[str, _Pair]:
    unused = {plain(name): name for name in arrays}

    def take(words: tuple[str, ...], name: str) -> str | None:
        keys = (key for word in words for key in (word + name, name + word))
        return next((unused.pop(key) for key in keys if key in unused), None)

    used, pairs = set[str | None](), {}
    for word, split in (PLAIN_NAMES | {"dev": "val", "eval": "val", "": "train"}).items():
        if split in pairs:
            continue
        images, labels = take(_IMAGES, word), take(_LABELS, word)
        used |= {images, labels}
        if images and labels:
            pairs[split] = _pair(images, arrays[images], arrays[labels], notes, noun)
        elif images and split != "train":
            notes.append(unlabelled(images))
        elif images or labels:
            raise ValueError(f"it holds {some(arrays)}; give both x and y for {word or split}")
    if "train" not in pairs:
        held = some(arrays) or "no arrays"
        raise ValueError(f"it holds {held}; name them x_train and y_train, or x and y")
    if others := [name for name in arrays if name not in used]:
        notes.append(f"Ignored arrays that are no split's {noun} or labels: {some(others)}.")
    return pairs


def _pair(name: str, images: np.ndarray, labels: np.ndarray, notes: list[str], noun: str) -> _Pair:
    labels = labels.reshape(-1) if labels.ndim == 2 and 1 in labels.shape else labels
    marks = labels.ndim == 2 and labels.dtype.kind in "buif" and np.isin(labels, (0, 1)).all()
    if marks and len(labels) in images.shape and (several := (labels.sum(1) > 1).sum()):
        raise ValueError(
            f"the labels are multi-label: {several} {noun} of {name} have several classes; "
            f"give each {noun[:-1]} one"
        )
    axes = [axis for axis, size in enumerate(images.shape) if labels.shape == (size,)]
    if not axes or (axes[0] and len(axes) > 1):
        raise ValueError(
            f"labels of shape {labels.shape} do not fit {noun} of shape {images.shape}; "
            f"give one label for each {noun[:-1]} along axis 0, not one-hot rows"
        )
    if axes[0]:  # as MATLAB stores them
        notes.append(f"{name} has the shape {images.shape}, so axis {axes[0]} counts its {noun}.")
        images = np.moveaxis(images, axes[0], 0)
    if labels.dtype.kind == "f":
        if not np.isfinite(labels).all() or (labels % 1).any():
            raise ValueError("labels must be whole numbers or text")
        labels = labels.astype(np.int64)
    if images.dtype.kind not in "buif" or not images.size:
        raise ValueError(f"{name}, {images.dtype} of {images.shape}, is not a stack of {noun}")
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8")
    return _Pair(name, images, labels)


def _whites(pairs: dict[str, _Pair], notes: list[str]) -> dict[str, float]:
    """Return the value that means white in each split. Only 8 and 16 bits state it."""
    unscaled = {split: pair for split, pair in pairs.items() if pair.images.dtype != np.uint8}
    tops = {split: float(pair.images.max()) for split, pair in unscaled.items()}
    ranges = ", ".join(f"{pairs[split].name} reaches {top:g}" for split, top in tops.items())
    whites = {split: white_of(top) for split, top in tops.items()}
    sixteen = all(pair.images.dtype.str[1:] == "u2" for pair in unscaled.values())
    if sixteen and max(tops.values(), default=0) > 255:
        whites = dict.fromkeys(tops, 65535)
    mixed = len(set(whites.values())) > 1
    # A split that is dim as 0 to 255 may as well be one that overshoots 0 to 1.
    least = DIM if mixed or 65535 in whites.values() else BLACK
    if any(white > 1 and 255 * tops[split] / white < least for split, white in whites.items()):
        raise ValueError(
            f"{ranges}, so images would come out nearly black as 0 to {max(whites.values())}; "
            f"{SET_SCALE}"
        )
    if mixed:
        notes.append(f"The splits are stored in 0 to 1 and in 0 to 255, and are read so: {ranges}.")
    return dict.fromkeys(pairs, 255.0) | whites


@kept_warm
def _load(file: Path) -> dict[str, np.ndarray]:
    """Read the arrays of an .npz file, or the one of an .npy file, by their names."""
    is_single, name, arrays = file.suffix.lower() == ".npy", file.name, {}
    if not (is_single or zipfile.is_zipfile(file)):
        raise ValueError("not an .npz archive; write it with numpy.savez")
    try:
        if is_single:
            return {file.stem: np.asarray(np.load(file, allow_pickle=False))}
        with np.load(file, allow_pickle=False) as archive:
            for name in archive.files:
                arrays[name] = np.asarray(archive[name])
    except ValueError:
        raise ValueError(
            f"{name} holds Python objects, which are never unpickled, or is cut short; "
            "save it again, with .astype(str) or a numeric type"
        ) from None
    return arrays
