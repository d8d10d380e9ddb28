"""A run stores the weights that never change once, and its other files refer to them."""

import posixpath

from stabgap.learning.identity import digest
from stabgap.nets.net import Net
from stabgap.training.files import FROZEN, FROZEN_FILE, Header, Saved, Tensors, pack


class FrozenFile:
    """It names each tensor by a hash, so one that has changed after all is simply not found."""

    def __init__(self, folder: str) -> None:
        """`folder` is where the files that refer to it are written."""
        self._folder = folder
        self._keys: set[str] = set()
        self.path: str | None = None
        """Set it once the file is stored."""

    def due(self, net: Net) -> bytes | None:
        """The file's content, if it is to be stored now."""
        if self.path or not (tensors := {digest(own): own for own in net.frozen_weights()}):
            return None
        self._keys = set(tensors)
        return pack(tensors, {})

    def resume(self, checkpoint: str, header: Header) -> None:
        """Go on with the file that this checkpoint refers to."""
        if FROZEN in header:
            self._keys = set(header[FROZEN].values())
            self.path = posixpath.join(posixpath.dirname(checkpoint), header[FROZEN_FILE])

    def without(self, tensors: Tensors, header: Header) -> Saved:
        """The same, with a reference in place of each tensor that the file has."""
        if self.path is None:
            return tensors, header
        there = {name: key for name, t in tensors.items() if (key := digest(t)) in self._keys}
        file = posixpath.relpath(f"/{self.path}", f"/{self._folder}")
        rest = {name: tensor for name, tensor in tensors.items() if name not in there}
        return rest, header | {FROZEN: there, FROZEN_FILE: file}
