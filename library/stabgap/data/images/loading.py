"""Loading one split of images: reading it once, and choosing to hold it in memory or stream it."""

import hashlib
from collections.abc import Collection, Sequence

import numpy as np
import torch
from PIL import Image

from stabgap import heartbeat
from stabgap.data.images.augment import Pipeline
from stabgap.data.images.batches import HeldImages, Images, StreamedImages
from stabgap.data.images.cached import (
    Decoded,
    Prescaled,
    content_of_files,
    decode_files,
    describe_arrays,
)
from stabgap.data.images.corruptions import Corruptions
from stabgap.data.images.decoding import Framing, Pixels
from stabgap.data.inputs import Loaded
from stabgap.data.source import Dataset, Source, Split
from stabgap.errors import DataError, SpecError
from stabgap.spec.schema import DataConfig

HOLD_BYTES = 4 << 30
"""Splits that decode to more than this are streamed."""
_IMAGES_PER_BEAT = 1024
_SAMPLED_FILES = 256


def identities_of(config: DataConfig, split: Split) -> set[bytes]:
    """Return the identities of a split's readable images, for a split that is not loaded."""
    return set(_read(config, split, None).facts["identity"].tolist())


def content_of_source(source: Source, *, published: bool) -> str:
    """Return a hash of a whole data set as it was read, which no seed or scenario changes.

    A `published` set may have millions of files, of which a run may use few. Its labels and an even
    sample of its files stand for it.
    """

    def content_of(split: Split) -> bytes:
        if isinstance(split.images, np.ndarray):
            return _content_of(np.ascontiguousarray(split.images)).encode()
        step = len(split.labels) // _SAMPLED_FILES + 1 if published else 1
        files = split.take(np.arange(0, len(split.labels), step))
        return content_of_files(files, torch.get_num_threads())

    return source.content(content_of)


def load_split(
    dataset: Dataset,
    role: str,
    split: Split,
    device: torch.device,
    *,
    exclude: Collection[bytes],
    corruptions: Sequence[str] | None = None,
) -> Loaded:
    """Read a split, and return the images that serve it.

    Args:
        dataset: The data set, whose config says how images are prepared.
        role: "train", "validation" or "test".
        split: The images, with the labels that the run gives them.
        device: Where batches go.
        exclude: The identities of images to leave out.
        corruptions: The name of each image's corruption, if any has one.
    """
    config: DataConfig = dataset.config
    from_files = not isinstance(split.images, np.ndarray)
    framing = Framing.of(config, dataset.side or config.resize or config.size or 224)
    # ImageNet's protocol crops the whole photograph, which a held square cannot stand in for.
    crops_originals = (
        role == "train"
        and config.augment == "resized_crop"
        and isinstance(config.resize, int)
        and dataset.side is None
    )
    prescaled = role == "train" and config.loading == "prescaled"
    if prescaled and (dataset.side or not from_files):
        raise SpecError(
            "data.loading", f"prescaled is for photographs, and {config.name} has none; use auto."
        )
    small = len(split.labels) * np.prod(framing.shape) * 3 <= HOLD_BYTES
    hold = config.loading == "hold" or (config.loading != "stream" and small)
    hold = hold and not crops_originals and not prescaled
    pixels, facts, problems = _read(config, split, framing if hold else None)

    kept = np.delete(np.arange(len(split.labels)), list(problems))
    unwanted = np.array([identity in exclude for identity in facts["identity"].tolist()], bool)
    excluded = kept[unwanted]
    if len(excluded):
        kept, facts = kept[~unwanted], facts[~unwanted]
        pixels = None if pixels is None else pixels[~unwanted]
    if from_files or pixels is None:
        content = hashlib.sha256(facts["digest"].tobytes()).hexdigest()
    else:
        content = _content_of(pixels)

    labels, corrupted = split.labels[kept], None
    if corruptions is not None:
        kinds = np.asarray(corruptions)[kept]
        corrupted = Corruptions(kinds, config.severity, config.split_seed, role)
    frame = framing.frame if from_files else None
    images: Images
    if pixels is None:
        split, threads = split.take(kept), torch.get_num_threads()
        images = StreamedImages(
            split,
            labels,
            Pipeline(config, framing.shape, 3, device, frame),
            digests=facts["digest"],
            framing=framing,
            corruptions=corrupted,
            copy=Prescaled(split, content, framing.frame, threads) if prescaled else None,
            crops_originals=crops_originals,
        )
    else:
        if corrupted and len(pixels):
            pixels = np.stack([corrupted(image, i) for i, image in enumerate(pixels)])
        if config.grey and pixels.shape[3] == 3 and len(pixels):  # once, and not in every batch
            strip = Image.fromarray(pixels.reshape(len(pixels), -1, 3)).convert("L")
            pixels = np.array(strip).reshape(*pixels.shape[:3], 1)
        _, height, width, channels = pixels.shape
        pipeline = Pipeline(config, (height, width), channels, device, frame)
        images = HeldImages(pixels, labels, pipeline)
    return Loaded(images, kept, facts, content, list(problems.values()), excluded)


def _read(config: DataConfig, split: Split, framing: Framing | None) -> Decoded:
    if not isinstance(split.images, np.ndarray):
        threads = torch.get_num_threads()
        return decode_files(split, framing, threads, by_pixels=not config.keep_overlap)
    pixels = np.require(split.images, requirements=["C", "W"])
    if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[3] not in (1, 3):
        raise DataError(f"{config.name} must give uint8 images shaped (N, H, W, 1 or 3).")
    return describe_arrays(pixels)


def _content_of(pixels: Pixels) -> str:
    """Hash a contiguous array's shape and values."""
    digest = hashlib.sha256(repr(pixels.shape).encode())
    for start in range(0, len(pixels), _IMAGES_PER_BEAT):
        digest.update(pixels[start : start + _IMAGES_PER_BEAT].data)
        heartbeat.beat()
    return digest.hexdigest()
