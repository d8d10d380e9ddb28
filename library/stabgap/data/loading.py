"""A split to the `Images` that serve it: held in memory, or streamed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from stabgap.data.arrays import content_of
from stabgap.data.augment import Pipeline
from stabgap.data.damage import Damage
from stabgap.data.decoded import Decoded, decode_files, describe_arrays
from stabgap.data.framing import Frame, Framing
from stabgap.data.images import HeldImages, Images, StreamedImages
from stabgap.data.prescaled import prescaled
from stabgap.data.source import Dataset, Indices, Split
from stabgap.errors import DataError, SpecError
from stabgap.spec.sections import DataConfig, RunSpec

HOLD_BYTES = 4 << 30
"""Sets that decode to more than this are streamed."""


class Loaded(NamedTuple):
    images: Images
    unreadable: list[str]
    """Why each such file is so."""
    content: str
    """A hash of the readable images."""
    kept: Indices
    """Their positions in the split."""
    digests: np.ndarray
    """A hash of each of them."""
    levels: np.ndarray
    """`decode.levels` of each of them."""


def frame_of(config: DataConfig, dataset: type[Dataset] | Dataset) -> Frame:
    """What an image file is decoded to, before the batch pipeline."""
    return dataset.side or config.resize or config.size or 224


def load_split(
    spec: RunSpec,
    dataset: Dataset,
    role: str,
    split: Split,
    position: Indices,
    corruptions: Sequence[str] | None,
    device: torch.device,
) -> Loaded:
    """`position` gives each of the source's classes its label; `corruptions` each image a kind."""
    config, threads = spec.data, torch.get_num_threads()
    framing = Framing.of(config, frame_of(config, dataset))
    # ImageNet's protocol crops the whole photograph, which a held square cannot stand in for.
    crops_originals = (
        role == "train"
        and config.augment == "resized_crop"
        and isinstance(config.resize, int)
        and dataset.side is None
    )
    copied = role == "train" and config.loading == "prescaled"
    if copied and (dataset.side or isinstance(split.images, np.ndarray)):
        raise SpecError(
            "data.loading", f"prescaled is for photographs, which {config.name} has not; use auto."
        )
    if isinstance(split.images, np.ndarray):
        decoded, content = _checked(config, split.images)
    else:
        small = len(split.labels) * np.prod(framing.shape) * 3 <= HOLD_BYTES
        hold = config.loading == "hold" or (config.loading != "stream" and small)
        held = hold and not crops_originals and not copied
        decoded = decode_files(split, framing if held else None, threads)
        content = decoded.content

    kept = np.delete(np.arange(len(split.labels)), list(decoded.problems))
    split, pixels, damage = split.take(kept), decoded.pixels, None
    labels = position[split.labels]
    if corruptions is not None:
        damage = Damage(np.asarray(corruptions)[kept], config.severity, config.split_seed, role)
    images: Images
    if pixels is None:
        images = StreamedImages(
            split,
            labels,
            Pipeline(config, framing.shape, 3, device),
            digests=decoded.digests,
            framing=framing,
            damage=damage,
            copy=prescaled(split, content, framing.frame, threads) if copied else None,
            crops_originals=crops_originals,
        )
    else:
        if damage:
            pixels = np.stack([damage(image, i) for i, image in enumerate(pixels)])
        pipeline = Pipeline(config, (pixels.shape[1], pixels.shape[2]), pixels.shape[3], device)
        images = HeldImages(pixels, labels, pipeline)
    unreadable = list(decoded.problems.values())
    return Loaded(images, unreadable, content, kept, decoded.digests, decoded.levels)


def _checked(config: DataConfig, images: np.ndarray) -> tuple[Decoded, str]:
    pixels = np.require(images, requirements=["C", "W"])
    if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[3] not in (1, 3):
        raise DataError(f"{config.name} must give uint8 images shaped (N, H, W, 1 or 3).")
    return describe_arrays(pixels), content_of(pixels)
