"""The defaults for size and augmentation that sets of photographs share."""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from stabgap.spec.schema import IMAGENET_STATISTICS, Side

_SIDE: TypeAdapter[int] = TypeAdapter(Side)


def stated_size(stated: Mapping[str, Any], default: int) -> int:
    """Return the stated `data.size` if it is usable. Validation reports it otherwise."""
    try:
        return _SIDE.validate_python(stated.get("data.size"))
    except ValidationError:
        return default


def photograph_defaults(size: int, *, squash: bool = False) -> dict[str, Any]:
    """Return ImageNet's recipe at any size, with the same share of the image as 224 of 256."""
    resize = min(round(size * 256 / 224), 4096)
    return IMAGENET_STATISTICS | {
        "data.size": size,
        "data.resize": [resize, resize] if squash else resize,
        "data.augment": "resized_crop",
    }
