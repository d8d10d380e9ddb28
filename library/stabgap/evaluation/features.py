"""From examples to features, computing each as seldom as possible.

`embed` makes one pass for all layers, and keeps a frozen extractor's features on disk for every
run on the machine. An `Embedder` keeps features on the device while the weights do not change.
"""

import hashlib
import inspect
import math
import platform
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from stabgap import __version__
from stabgap.data.cache import Arrays, FeatureCache
from stabgap.data.inputs import Indices, Inputs
from stabgap.evaluation.scoring import ByLayer, Layer
from stabgap.nets.inference import for_inference
from stabgap.nets.net import Extractor, Net, evaluating
from stabgap.registry import file_digest
from stabgap.runtime import HALF_TYPES, fetched, sent

_PIECE_SIZE, _GPU_PIECE_SIZE = 32, 128
"""Examples in one file of the feature cache."""
_GPU_PIECES_AT_ONCE = 16
"""The host waits once for so many."""
_MOST_HELD_NUMBERS = 1 << 26
"""256 MiB of float32. Inputs that are larger than this are made again for each evaluation."""


def embed(net: Net, inputs: Inputs, indices: Indices, layers: Sequence[Layer]) -> ByLayer:
    """Return the features of some examples, in eval mode and without augmentation or gradient."""
    # Without weights, features take less time to compute than to read.
    if not net.frozen or next(net.extractor.parameters(), None) is None:
        plain = _plain(net, inputs, indices)
        with for_inference(net):
            return _forward(net, inputs.in_order(indices), layers, plain)
    pieces = _pieces(inputs, indices)
    with _same_kernels():
        cached = _cached(net, inputs, pieces, [str(layer) for layer in layers])
    row_of = np.empty(len(inputs.labels), np.int64)
    row_of[np.concatenate(pieces)] = np.arange(sum(map(len, pieces)))
    joined = {layer: np.concatenate([piece[str(layer)] for piece in cached]) for layer in layers}
    return {layer: sent(rows[row_of[indices]], net.device) for layer, rows in joined.items()}


def pooled(output: Tensor) -> Tensor:
    """Average a layer's output over positions: maps are N × d × h × w, and tokens N × n × d."""
    output = output.float()
    if output.ndim == 3:
        return output.mean(1)
    return output.flatten(2).mean(2) if output.ndim > 3 else output


def _forward(
    net: Net, batches: Iterable[Tensor], layers: Sequence[Layer], plain: Tensor | None
) -> ByLayer:
    parts: dict[Layer, list[Tensor]] = defaultdict(list)
    start = 0
    for x in batches:
        final, maps = net.embed(x) if plain is None else net.embed(x, plain[start:][: len(x)])
        start += len(x)
        for layer in layers:
            if layer is None:
                parts[layer].append(final)
            else:  # a stage ends in a ReLU if the final features do
                stage = maps[layer - 1]
                parts[layer].append(pooled(stage.relu() if net.extractor.final_relu else stage))
    return {layer: torch.cat(parts[layer]) for layer in layers}


def _plain(net: Net, inputs: Inputs, indices: Indices) -> Tensor | None:
    """Return the features of the frozen network that the extractor also runs, if it has one."""
    if (extractor := net.extractor.plain()) is None:
        return None
    plain = copy(net)
    plain._modules, plain.frozen = {"extractor": extractor}, True
    return embed(plain, inputs, indices, [None])[None]


class Embedder:
    """Embeds the examples of one split, each only once until it is told to `forget`."""

    def __init__(self, inputs: Inputs, layers: Sequence[Layer]) -> None:
        self._inputs, self._layers = inputs, layers
        self._held: tuple[Indices, list[Tensor]] | None = None
        self.forget()

    def forget(self, passes: Tensor | None = None) -> None:
        """Drop the features. With a checkpoint's `passes`, they are made again in those batches."""
        count = len(self._inputs.labels)
        self.passes = np.zeros(count, np.int32) if passes is None else passes.numpy().copy()
        """The pass that embeds each example, from 1, or 0 if none has been asked to."""
        self._passes_done, self._rows = 0, 0
        self._row_of = np.zeros(count, np.int64)
        self._features: ByLayer = {}

    def features(self, net: Net, indices: Indices) -> ByLayer:
        """Return features that the caller must not change, embedding those not yet known."""
        self.passes[indices[self.passes[indices] == 0]] = self.passes.max() + 1
        # A feature's last bits can depend on its batch, so a resumed run repeats the same passes.
        for number in range(self._passes_done + 1, self.passes.max() + 1):
            new = np.flatnonzero(self.passes == number)
            self._features = {
                layer: torch.cat([self._features[layer], h]) if self._features else h
                for layer, h in embed(net, self._inputs, new, self._layers).items()
            }
            self._row_of[new] = self._rows + np.arange(len(new))
            self._passes_done, self._rows = number, self._rows + len(new)
        rows = self._row_of[indices]
        if np.array_equal(rows, np.arange(self._rows)):
            return self._features
        chosen = sent(rows, self._inputs.device)
        return {layer: h[chosen] for layer, h in self._features.items()}

    def fresh_features(self, net: Net, indices: Indices) -> ByLayer:
        """Embed examples that are asked for after every update. Their inputs are kept instead."""
        inputs = self._inputs
        if net.frozen:
            return embed(net, inputs, indices, self._layers)
        plain = _plain(net, inputs, indices)
        # Less than one whole batch would not repay the preparation of the weights. But in half
        # precision folding can change answers, so every evaluation of a series must do it.
        folds = len(indices) >= inputs.inference_batch_size or net.precision in HALF_TYPES
        with for_inference(net) if folds else evaluating(net), torch.no_grad():
            return _forward(net, self._held_batches(indices), self._layers, plain)

    def _held_batches(self, indices: Indices) -> Iterator[Tensor]:
        inputs = self._inputs
        if len(indices) * math.prod(inputs.shape) > _MOST_HELD_NUMBERS:
            return inputs.in_order(indices)
        if self._held is None or not np.array_equal(self._held[0], indices):
            self._held = indices, list(inputs.in_order(indices))
        # Copies, since a backbone may change its input in place.
        return (batch.clone() for batch in self._held[1])


# The cache of a frozen extractor's features


def _pieces(inputs: Inputs, indices: Indices) -> list[Indices]:
    """Cut each class into pieces of a fixed size, and return those that hold these examples.

    A feature's last bits can depend on its batch. So an example is always embedded in the same
    piece, whatever the class order, whatever else is asked for, and whether or not it is cached.
    """
    size = _GPU_PIECE_SIZE if inputs.device.type == "cuda" else _PIECE_SIZE
    wanted, pieces = np.zeros(len(inputs.labels), bool), []
    wanted[indices] = True
    for label in np.unique(inputs.labels[indices]):
        of_class = np.flatnonzero(inputs.labels == label)
        starts = np.unique(np.flatnonzero(wanted[of_class]) // size) * size
        pieces += [of_class[start : start + size] for start in starts]
    return pieces


def _cached(net: Net, inputs: Inputs, pieces: list[Indices], names: list[str]) -> list[Arrays]:
    """Read each piece's features from the cache, computing those that it lacks."""
    # A small share of a GPU cuts a piece into batches, which can change its last bits.
    batch_size = min(inputs.inference_batch_size, _GPU_PIECE_SIZE)
    store, made_by = FeatureCache(), extractor_digest(net) + bytes([batch_size])
    keys = [hashlib.sha256(made_by + inputs.content_of(p)).hexdigest()[:32] for p in pieces]
    found = {n: arrays for n, key in enumerate(keys) if (arrays := store.read(key, names))}
    missing = {n: piece for n, piece in enumerate(pieces) if n not in found}
    if not missing:
        return list(found.values())
    # This comes before any claim, since it may wait for claims of its own.
    plain = _plain(net, inputs, np.concatenate([*missing.values()]))
    sizes = [len(piece) for piece in missing.values()]
    plains = {} if plain is None else dict(zip(missing, plain.split(sizes), strict=True))
    every_layer = [None, *range(1, net.backbone.layers + 1)]  # another variant may ask for any
    at_once = _GPU_PIECES_AT_ONCE if net.device.type == "cuda" else 1
    unclaimed = {n: keys[n] for n in missing}
    with for_inference(net):
        while unclaimed:
            with _claiming(store, unclaimed, at_once) as claimed:
                made = {}
                for n in claimed:
                    if arrays := store.read(unclaimed.pop(n), names):
                        found[n] = arrays  # another process was quicker
                    else:
                        batches = inputs.in_order(pieces[n])
                        made[n] = _forward(net, batches, every_layer, plains.get(n))
                on_host = iter(fetched(h for by_layer in made.values() for h in by_layer.values()))
                for n, by_layer in made.items():
                    arrays = {str(layer): next(on_host).numpy() for layer in by_layer}
                    store.write(keys[n], arrays)
                    # The copies leave the pinned memory free.
                    found[n] = {name: arrays[name].copy() for name in names}
    return [found[n] for n in range(len(pieces))]


@contextmanager
def _claiming(store: FeatureCache, keys: Mapping[int, str], most: int) -> Iterator[list[int]]:
    """Claim some pieces. Free ones come first, so that several processes share the work."""
    with ExitStack() as claims:
        free = (n for n, key in keys.items() if claims.enter_context(store.claim(key, wait=False)))
        if not (claimed := list(islice(free, most))):
            claimed = [next(iter(keys))]
            claims.enter_context(store.claim(keys[claimed[0]], wait=True))
        yield claimed


_digests: WeakKeyDictionary[Extractor, tuple[list[Any], bytes]] = WeakKeyDictionary()


@torch.no_grad()
def extractor_digest(net: Net) -> bytes:
    """Hash all that a network's features depend on, apart from its input.

    That is its weights, its arithmetic and its layers' code. Its output for one fixed input stands
    for what those miss, such as an option or a hook.
    """
    extractor, rounding = net.extractor, _numerics(net)
    tensors = [*extractor.parameters(), *extractor.buffers()]
    # Hashing takes long, so it is done again only when these cheap signs change.
    sums = torch.stack([torch.zeros((), device=net.device), *(t.sum().float() for t in tensors)])
    signs = [rounding, sums.tolist(), [(t.data_ptr(), t._version) for t in tensors]]
    if extractor not in _digests or _digests[extractor][0] != signs:
        noise = torch.randn(net.example().shape, generator=torch.Generator().manual_seed(0))
        with for_inference(net), _same_kernels():
            final, maps = net.embed(noise.to(net.device))
        values = fetched([*tensors, final, *maps])
        parts = [rounding, _code_of(extractor), *map(tensor_digest, values)]
        _digests[extractor] = signs, hashlib.sha256(repr(parts).encode()).digest()
    return _digests[extractor][1]


def tensor_digest(tensor: Tensor) -> str:
    """Hash a tensor's type, shape and values."""
    found = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    # `contiguous` would leave an empty tensor's stride of 0, which has no view as bytes.
    flat = tensor.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    found.update(flat.view(torch.uint8).numpy().data)
    return found.hexdigest()[:32]


@contextmanager
def _same_kernels() -> Iterator[None]:
    """Stop cuDNN choosing kernels by timing them, which lets two processes round differently."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


@cache
def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line for line in lines if line.startswith("model name")), platform.processor())
    return f"{name} {torch.backends.cpu.get_cpu_capability()}"


def _numerics(net: Net) -> list[Any]:
    """List all that decides how the network's arithmetic rounds."""
    if net.device.type == "cuda":
        backends: Any = torch.backends
        hardware = [torch.cuda.get_device_name(net.device), backends.cuda.matmul.fp32_precision]
    else:
        hardware = [net.device.type, _processor(), torch.get_num_threads()]
    modes = [net.precision, net.speedups, torch.are_deterministic_algorithms_enabled()]
    return [*hardware, *modes, __version__, str(torch.__version__)]


def _code_of(network: nn.Module) -> list[str]:
    """Describe a network's layers, and hash the files that define them, however they were loaded.

    A file's path is included: stored code lies in a folder named by the hash of all its files.
    """
    forwards = {inspect.unwrap(type(layer).forward) for layer in network.modules()}
    files = {Path(inspect.getfile(f)) for f in forwards if inspect.isfunction(f)}
    layers = [f"{type(layer).__name__}({layer.extra_repr()})" for layer in network.modules()]
    return [*layers, *(f"{file} {file_digest(file)}" for file in sorted(files))]
