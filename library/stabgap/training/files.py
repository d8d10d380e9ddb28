"""Tensors and a JSON header in one safetensors file, anywhere that fsspec reaches."""

import glob
import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import fsspec
import safetensors.torch
from fsspec.implementations.local import LocalFileSystem
from safetensors import SafetensorError
from torch import Tensor

from stabgap.errors import DataError

FORMAT = 1
Tensors = dict[str, Tensor]


class DamagedError(DataError):
    """A stored file is missing or is not what was written. Reading again will not help."""


def pack(tensors: Tensors, header: dict[str, Any]) -> bytes:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(plain, {"stabgap": json.dumps(header | {"format": FORMAT})})


def unpack(content: bytes, name: str) -> tuple[Tensors, dict[str, Any]]:
    try:
        tensors = safetensors.torch.load(content)
        length = int.from_bytes(content[:8], "little")
        header = json.loads(json.loads(content[8 : 8 + length])["__metadata__"]["stabgap"])
    except (SafetensorError, ValueError, KeyError) as error:
        raise DamagedError(f"{name} is damaged or was not written by stabgap ({error}).") from None
    if header["format"] > FORMAT:
        raise DataError(f"{name} was written by a newer stabgap; upgrade to read it.")
    return tensors, header


class Files:
    """Paths are relative to the root, so that a home folder can be moved."""

    def __init__(self, url: str) -> None:
        self.fs, self.root = fsspec.url_to_fs(url, use_listings_cache=False)

    def write(self, stem: str, content: bytes) -> str:
        """Store under a name that ends in the content's hash, and return that name."""
        path = f"{stem}-{_digest(content)}.safetensors"
        target = f"{self.root}/{path}"
        if not isinstance(self.fs, LocalFileSystem):
            self.fs.pipe_file(target, content)  # an object appears whole or not at all
            return path
        final = Path(target)
        partial = final.with_suffix(f".{os.getpid()}.partial")
        try:
            final.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(final)
        finally:
            with suppress(OSError):
                partial.unlink()
        return path

    def starting_with(self, stem: str) -> list[str]:
        found = self.fs.glob(f"{glob.escape(self.root)}/{stem}-*.safetensors")
        return sorted(path.removeprefix(f"{self.root}/") for path in found)

    def read(self, path: str) -> tuple[Tensors, dict[str, Any]]:
        try:
            content = self.fs.cat_file(f"{self.root}/{path}")
        except FileNotFoundError:
            raise DamagedError(f"{path} is missing from {self.root}.") from None
        named = re.search(r"-([0-9a-f]{16})\.safetensors$", path)
        if named and named[1] != _digest(content):
            raise DamagedError(f"{path} is damaged: its content does not match its hash.")
        return unpack(content, path)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
