"""Features for evaluation: every layer from one pass, kept while the backbone does not change."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stabgap.any_device import sent
from stabgap.data.images import Images
from stabgap.data.prepare import RunData
from stabgap.data.source import Indices
from stabgap.learning.features import embed
from stabgap.learning.method import Method
from stabgap.measurement.observation import ByLayer, Layer
from stabgap.nets.net import Net


class _Embedded:
    """What one set of weights has made of one split so far."""

    def __init__(self, images: Images) -> None:
        self.images = images
        self.passes = np.zeros(len(images.labels), np.int32)
        """Which pass takes each image, from 1; 0 if none has."""
        self._done = 0
        self._features: ByLayer = {}
        self._row_of = np.zeros(len(images.labels), np.int64)
        self._rows = 0

    def include(self, net: Net, indices: Indices, layers: Sequence[Layer]) -> None:
        self.passes[indices[self.passes[indices] == 0]] = self.passes.max() + 1
        # A feature's last bits can depend on its batch, so a resumed run repeats the same passes.
        for number in range(self._done + 1, self.passes.max() + 1):
            own = np.flatnonzero(self.passes == number)
            self._features = {
                layer: torch.cat([self._features[layer], new]) if self._features else new
                for layer, new in embed(net, self.images, own, layers).items()
            }
            self._row_of[own] = self._rows + np.arange(len(own))
            self._done, self._rows = number, self._rows + len(own)

    def features(self, indices: Indices) -> ByLayer:
        rows = self._row_of[indices]
        if np.array_equal(rows, np.arange(self._rows)):
            return self._features
        chosen = sent(rows, self.images.device)
        return {layer: own[chosen] for layer, own in self._features.items()}


class Embedder:
    """Embeds an image once for as long as all that shapes the features keeps its values."""

    def __init__(self, net: Net, method: Method, data: RunData, layers: Sequence[Layer]) -> None:
        self.net, self.layers = net, layers
        self._method, self._data = method, data
        self.forget()

    def include(self, split: str, indices: Indices) -> None:
        """Embed, in one pass, those of these "train" or "test" images that are not yet."""
        self._splits[split].include(self.net, indices, self.layers)

    def features(self, split: str, indices: Indices) -> ByLayer:
        """The caller must not change them."""
        self.include(split, indices)
        return self._splits[split].features(indices)

    def forget(self) -> None:
        self._splits = {"train": _Embedded(self._data.train), "test": _Embedded(self._data.test)}
        self._kept: list[Tensor] | None = None
        self._frozen = False

    def keep(self) -> None:
        """Note the present weights as those that the features came from."""
        if self._kept is None:
            self._kept = [tensor.detach().clone() for tensor in self._shaping(self.net)]
            self._frozen = self.net.frozen

    def is_current(self) -> bool:
        # Frozen, the same weights embed in other batches, and a resume could not repeat a mixture.
        if self._kept is None or self._frozen != self.net.frozen:
            return False
        now = self._shaping(self.net)
        return len(now) == len(self._kept) and all(map(torch.equal, now, self._kept))

    def is_training(self) -> bool:
        """Whether an update will change the features. It does not wait for the device."""
        return any(tensor.requires_grad for tensor in self._shaping(self._method.net))

    def after_step(self) -> None:
        """Free the memory at once where the features are sure to be stale."""
        if self._kept is not None and self.is_training():
            self.forget()

    def state_dict(self) -> dict[str, Tensor]:
        splits = self._splits if self.is_current() else {}
        return {name: torch.from_numpy(own.passes.copy()) for name, own in splits.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.forget()
        for name, passes in state.items():
            self._splits[name].passes = passes.numpy().copy()
            self.keep()

    def _shaping(self, net: Net) -> list[Tensor]:
        # A method's own parameters, such as prompts, can reach the backbone through a hook.
        own = self._method.all_but(self._method.net.parameters())
        return [*net.extractor.parameters(), *net.extractor.buffers(), *own]
