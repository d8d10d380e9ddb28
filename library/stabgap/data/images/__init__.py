"""Images, as one kind of `Inputs`: from files or arrays to normalised batches on the device."""

from typing import Any


def __getattr__(name: str) -> Any:
    if name != "Images":
        raise AttributeError(name)
    from stabgap.data.images.batches import Images

    return Images
