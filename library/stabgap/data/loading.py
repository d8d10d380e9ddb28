"""A split to the `Images` that serve it: held in memory, or streamed."""

import numpy as np
import torch

from stabgap import seeds
from stabgap.data.arrays import content_of
from stabgap.data.augment import Pipeline
from stabgap.data.cache import Frame, decode_files
from stabgap.data.corrupt import corrupt
from stabgap.data.images import Corrupt, HeldImages, Images, StreamedImages
from stabgap.data.source import Dataset, Indices, Pixels, Split
from stabgap.errors import DataError
from stabgap.spec.sections import DataConfig, RunSpec

HOLD_BYTES = 4 << 30
"""Sets that decode to more than this are streamed."""


def frame_of(config: DataConfig, dataset: type[Dataset] | Dataset) -> Frame:
    """What an image file is decoded to, before the batch pipeline."""
    return dataset.side or config.resize or config.size or 224


def load_images(
    spec: RunSpec,
    dataset: Dataset,
    role: str,
    split: Split,
    position: Indices,
    sizes: list[int],
    device: torch.device,
) -> tuple[Images, list[str], str]:
    """The images, why each unreadable file is so, and a hash of the readable images."""
    config, frame = spec.data, frame_of(spec.data, dataset)
    stored = (frame, frame) if isinstance(frame, int) else frame
    # ImageNet's protocol crops the whole photograph, which a held square cannot stand in for.
    crops_originals = (
        role == "train"
        and config.augment == "resized_crop"
        and isinstance(config.resize, int)
        and dataset.side is None
    )
    pixels: Pixels | None
    problems: dict[int, str] = {}
    if isinstance(split.images, np.ndarray):
        pixels = np.require(split.images, requirements=["C", "W"])
        if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[3] not in (1, 3):
            raise DataError(f"{config.name} must give uint8 images shaped (N, H, W, 1 or 3).")
        content = content_of(pixels)
    else:
        small = len(split.labels) * stored[0] * stored[1] * 3 <= HOLD_BYTES
        hold = config.loading == "hold" or (config.loading == "auto" and small)
        held = frame if hold and not crops_originals else None
        decoded = decode_files(split, held, torch.get_num_threads())
        pixels, problems, content = decoded.pixels, decoded.problems, decoded.content
        split = split.take(np.delete(np.arange(len(split.labels)), list(problems)))

    labels = position[split.labels]
    damage = _corruption(config, role, labels, sizes)
    if pixels is None:
        pipeline = Pipeline(config, stored, 3, device)
        streamed = StreamedImages(
            split, labels, pipeline, frame, damage, decoded.digests, crops_originals=crops_originals
        )
        return streamed, list(problems.values()), content
    if damage:
        pixels = np.stack([damage(image, i) for i, image in enumerate(pixels)])
    pipeline = Pipeline(config, (pixels.shape[1], pixels.shape[2]), pixels.shape[3], device)
    return HeldImages(pixels, labels, pipeline), list(problems.values()), content


def _corruption(config: DataConfig, role: str, labels: Indices, sizes: list[int]) -> Corrupt | None:
    if not config.corruptions:
        return None
    kinds = ["none", *config.corruptions, "none"]
    tasks = np.searchsorted(np.cumsum(sizes), labels, side="right")

    def damage(pixels: Pixels, index: int) -> Pixels:
        rng = seeds.generator(config.split_seed, "corruption", role, index)
        return corrupt(pixels, kinds[tasks[index]], config.severity, rng)

    return damage
