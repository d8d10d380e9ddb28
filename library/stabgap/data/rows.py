"""What vectors and texts share: their settings, and how one of them is told from another."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import (
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_validator,
    model_serializer,
)

from stabgap import heartbeat
from stabgap.data.source import Dataset, Rows
from stabgap.spec.schema import DataConfig

_FOR_ANY_INPUTS = {
    *("name", "path", "download", "train_per_class", "test_per_class"),
    *("validation", "test_fraction", "split_seed", "keep_overlap"),
}
IMAGE_SETTINGS: Mapping[str, Any] = {
    name: field.default
    for name, field in DataConfig.model_fields.items()
    if name not in _FOR_ANY_INPUTS
}
"""The keys of `data` that are about images, with their defaults."""
UNCHANGED_IMAGE_SETTINGS = {f"data.{name}": value for name, value in IMAGE_SETTINGS.items()}
"""As first defaults, these keep a method's published augmentation from being filled in."""
_HASH_BYTES = 16
IDENTITY = f"V{_HASH_BYTES}"
_ROWS_PER_BEAT = 4096


class RowsConfig(Dataset.Config):
    """A `data` section that refuses the settings of images, and is stored without them."""

    @field_validator(*IMAGE_SETTINGS)
    @classmethod
    def _not_for_images(cls, value: Any, info: ValidationInfo) -> Any:
        if value != IMAGE_SETTINGS[str(info.field_name)]:
            inputs = cls.model_fields["inputs"].default
            raise ValueError(f"this setting is for images, and the data is {inputs}; remove it")
        return value

    @model_serializer(mode="wrap")
    def _without_image_settings(self, handler: SerializerFunctionWrapHandler) -> Any:
        return {key: value for key, value in handler(self).items() if key not in IMAGE_SETTINGS}


def identities_of(rows: Rows) -> np.ndarray:
    """Return a hash of each vector or text, which is equal for two that are copies."""
    hashes = bytearray()
    for start in range(0, len(rows.positions), _ROWS_PER_BEAT):
        heartbeat.beat()
        for row in rows.table[rows.positions[start : start + _ROWS_PER_BEAT]]:
            content = row.encode() if isinstance(row, str) else row.data
            hashes += hashlib.sha256(content).digest()[:_HASH_BYTES]
    return np.frombuffer(hashes, IDENTITY)
