"""Tensors and a JSON header in one safetensors file, anywhere that fsspec reaches."""

import glob
import hashlib
import json
import os
import posixpath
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

FORMAT = 2
"""That of a file which lacks its run's frozen weights. A whole file is still of format 1."""
FROZEN, FROZEN_FILE = "frozen", "frozen_file"
"""In a header: the key of each tensor that is in another file, and the way to that file."""
Tensors = dict[str, Tensor]
Header = dict[str, Any]
Saved = tuple[Tensors, Header]
_HASHED = re.compile(r"-([0-9a-f]{16})\.safetensors$")


class DamagedError(DataError):
    """A stored file is missing or is not what was written. Reading again will not help."""


def pack(tensors: Tensors, header: Header) -> bytes:
    plain, storages = {}, set()
    for name, tensor in tensors.items():
        own = tensor.detach().cpu().contiguous()
        # safetensors refuses shared memory. Loading copies in place, so what was tied stays tied.
        storage = own.untyped_storage().data_ptr()
        plain[name] = own.clone() if storage in storages else own
        storages.add(storage)
    stamped = header | {"format": FORMAT if FROZEN in header else 1}
    return safetensors.torch.save(plain, {"stabgap": json.dumps(stamped)})


def unpack(content: bytes, name: str) -> Saved:
    try:
        tensors = safetensors.torch.load(content)
        length = int.from_bytes(content[:8], "little")
        header = json.loads(json.loads(content[8 : 8 + length])["__metadata__"]["stabgap"])
    except (SafetensorError, ValueError, KeyError) as error:
        raise DamagedError(f"{name} is damaged or was not written by stabgap ({error}).") from None
    if header["format"] > FORMAT:
        raise DataError(f"{name} was written by a newer stabgap; upgrade to read it.")
    return tensors, header


def read_file(file: Path) -> Saved:
    """A file on this machine, whatever it has been renamed to."""
    saved = unpack(file.read_bytes(), str(file))
    return Files(str(file.parent)).completed(file.name, saved) if FROZEN in saved[1] else saved


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def within(prefix: str, tensors: Tensors) -> Tensors:
    start = f"{prefix}/"
    return {name.removeprefix(start): t for name, t in tensors.items() if name.startswith(start)}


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

    def read(self, path: str) -> Saved:
        """With all its tensors, also those that are in its run's file of frozen weights."""
        return self.completed(path, self._read(path))

    def read_whole(self, path: str) -> bytes:
        """The content of a file that has the same tensors, and needs no other."""
        tensors, header = self.read(path)
        return pack(tensors, {k: v for k, v in header.items() if k not in (FROZEN, FROZEN_FILE)})

    def completed(self, path: str, saved: Saved) -> Saved:
        tensors, header = saved
        if FROZEN not in header:
            return saved
        try:
            frozen = self._read(self._frozen_path(path, header[FROZEN_FILE]))[0]
            return tensors | {k: frozen[key].clone() for k, key in header[FROZEN].items()}, header
        except DamagedError as error:
            raise DamagedError(
                f"{path} needs its run's frozen weights, but {error} Keep the two files together."
            ) from None
        except (KeyError, TypeError, AttributeError):
            raise DamagedError(f"{path} is damaged: it misnames its frozen weights.") from None

    def _frozen_path(self, path: str, stated: str) -> str:
        """Run folders and imports have it beside the file, whichever attempt wrote it."""
        folder, name = posixpath.dirname(path), posixpath.basename(stated)
        if not _HASHED.search(name):
            raise KeyError(name)
        beside, elsewhere = (posixpath.normpath(posixpath.join(folder, p)) for p in (name, stated))
        return beside if self.fs.exists(f"{self.root}/{beside}") else elsewhere

    def _read(self, path: str) -> Saved:
        try:
            content = self.fs.cat_file(f"{self.root}/{path}")
        except FileNotFoundError as error:
            # Without its bucket no file is lost yet, and a run must not start again.
            reply = getattr(error.__cause__, "response", None)
            if isinstance(reply, dict) and reply["Error"]["Code"] == "NoSuchBucket":
                raise
            raise DamagedError(f"{path} is missing from {self.root}.") from None
        named = _HASHED.search(path)
        if named and named[1] != _digest(content):
            raise DamagedError(f"{path} is damaged: its content does not match its hash.")
        return unpack(content, path)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
