"""Finding a model's weights among a checkpoint's tensors. timm's own loader lets a misfit pass."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stabgap.errors import DataError, some
from stabgap.nets.backbones.checkpoint_file import read_tensors

_PLAIN = re.compile(r"((state_dict|model)\.)?(module\.)*(stage1\.)?")
"""A set here is the checkpoint's own model, and not its average or a copy."""
_MMPRETRAIN_VIT = {
    r"^blocks\.": "layers.",
    r"^norm\.": "ln1.",
    r"^patch_embed\.proj\.": "patch_embed.projection.",
    r"\.norm([12])\.": r".ln\1.",
    r"\.mlp\.fc1\.": ".ffn.layers.0.0.",
    r"\.mlp\.fc2\.": ".ffn.layers.1.",
}


@dataclass(frozen=True)
class _Set:
    """The tensors under one prefix, by the model's names."""

    prefix: str
    weights: dict[str, Tensor]
    unfit: list[str]
    unused: list[str]

    @property
    def name(self) -> str:
        return self.prefix.removesuffix(".") or "the top level"

    def equals(self, other: "_Set") -> bool:
        return all(torch.equal(t, other.weights[name]) for name, t in self.weights.items())


def load_weights(model: nn.Module, source: str, key: str | None, classifiers: Iterable[str]) -> str:
    """Load all but the named layers, or refuse. Returns what was used, for the log."""
    sets = list(_sets(model, read_tensors(source), tuple(f"{name}." for name in classifiers)))
    fitting = [own for own in sets if not own.unfit]
    if not fitting:
        nearest = min(sets, key=lambda own: len(own.unfit))
        where = f"under {nearest.name}, " * bool(nearest.prefix)
        raise DataError(
            f"model.pretrained: {source} does not fit this backbone; {where}they differ in "
            f"{some(nearest.unfit, 4)}. Choose the backbone that the weights were made for."
        )
    chosen = _choose(fitting, source, key)
    model.load_state_dict(chosen.weights, strict=False)
    note = f"Loaded {len(chosen.weights)} pretrained tensors from {source}"
    note += f", under the prefix {chosen.prefix!r}." if chosen.prefix else "."
    if chosen.unused:
        note += f" Left out: {some(chosen.unused)}."
    if others := [own.name for own in fitting if own is not chosen]:
        note += f" Also fitting, for model.weights_key to choose: {some(others)}."
    return note


def _choose(fitting: list[_Set], source: str, key: str | None) -> _Set:
    if key is None:
        plain = [own for own in fitting if _PLAIN.fullmatch(own.prefix)]
        if plain:
            return max(plain, key=lambda own: [*map(own.prefix.startswith, ("state_", "model"))])
        named = fitting
    else:
        part = "".join(f"{own}." for own in key.strip(".").split(".") if own != "_orig_mod")
        named = [own for own in fitting if own.prefix == part]
        named = named or [own for own in fitting if f".{part}" in f".{own.prefix}"]
        if not named:
            raise DataError(
                f"model.weights_key: nothing under {key!r} in {source} fits this backbone; what "
                f"fits is under {some(own.name for own in fitting)}. Name that, or remove this."
            )
    if not all(named[0].equals(own) for own in named[1:]):
        raise DataError(
            f"model.pretrained: {source} holds {len(named)} sets of weights that fit this "
            f"backbone: {some(own.name for own in named)}. Choose one with model.weights_key, "
            f"as in `weights_key: {named[0].name}`."
        )
    return named[0]


def _sets(model: nn.Module, stored: dict[str, Tensor], left_out: tuple[str, ...]) -> Iterator[_Set]:
    """One for each prefix under which half of the model's names are found, and the top level's."""
    own = model.state_dict()
    for number, spelt in enumerate(_spellings(model)):
        known = set(spelt.values())
        hits = Counter(
            name[:start]
            for name in stored
            for start in (0, *(dot.end() for dot in re.finditer(r"\.", name)))
            if name[start:] in known
        )
        prefixes = [prefix for prefix, count in hits.items() if 2 * count >= len(known)]
        for prefix in prefixes or [""] * (number == 0):
            under = {k.removeprefix(prefix): t for k, t in stored.items() if k.startswith(prefix)}
            found = {name: under[spelt[name]] for name in own if spelt[name] in under}
            if "pos_embed" in found:
                found["pos_embed"] = _positions_for(model, found["pos_embed"])
            wanted = [name for name in own if "num_batches" not in name]
            weights = {n: found[n] for n in wanted if n in found and found[n].shape == own[n].shape}
            rest = [name for name in under if name not in known]
            # ResNet-34's weights hold all of ResNet-18's, so further layers must be refused too.
            parts = {name.partition(".")[0] for name in known}
            further = [
                n for n in rest if n.partition(".")[0] in parts and not n.startswith(left_out)
            ]
            unfit = [name for name in wanted if name not in weights] + further
            unused = dict.fromkeys(name.partition(".")[0] for name in rest)
            yield _Set(prefix, weights, unfit, list(unused))


def _spellings(model: nn.Module) -> list[dict[str, str]]:
    """The model's names as its own library has them, and then as other code does."""
    own = {name: name for name in model.state_dict()}
    # Self-supervised code often drops the classifier by `nn.Sequential(*model.children())[:-1]`.
    children = enumerate(name for name, _ in model.named_children())
    spellings = [own]
    for changes in ({rf"^{name}\.": f"{number}." for number, name in children}, _MMPRETRAIN_VIT):
        spelt = own
        for pattern, new in changes.items():
            spelt = {name: re.sub(pattern, new, so_far) for name, so_far in spelt.items()}
        spellings += [spelt] * (spelt not in spellings)
    return spellings


def _positions_for(transformer: Any, stored: Tensor) -> Tensor:
    """A position embedding, rescaled to this model's grid of patches where it can be."""
    from timm.layers.pos_embed import resample_abs_pos_embed

    with suppress(AttributeError, TypeError, RuntimeError):  # the caller then reports the misfit
        rows, columns = transformer.patch_embed.grid_size
        others = transformer.pos_embed.shape[1] - rows * columns
        stored = resample_abs_pos_embed(stored, [rows, columns], num_prefix_tokens=others)
    return stored
