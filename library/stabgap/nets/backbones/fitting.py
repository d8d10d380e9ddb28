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
_VARIANTS = {"register_tokens", "reg_token", "storage_tokens", "dist_token", "norm_pre"}
"""Parts that only some transformers have. Without them, the other weights give other features."""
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


def load_weights(
    model: nn.Module,
    source: str,
    key: str | None,
    classifiers: Iterable[str],
    *,
    strict: bool = True,
) -> str:
    """Load a checkpoint into a model, or refuse it. Returns what was used, for the log.

    Args:
        model: The backbone, without its classifier.
        source: A file, a downloaded model's folder, or a model on the hub.
        key: The spec's `model.weights_key`.
        classifiers: The layers that the checkpoint may have and the model lacks.
        strict: Refuse weights with parts, such as register tokens, that the model lacks.
    """
    left_out = tuple(f"{name}." for name in classifiers)
    sets = list(_sets(model, read_tensors(source), left_out, strict=strict))
    fitting = [found for found in sets if not found.unfit]
    if not fitting:
        nearest = min(sets, key=lambda found: len(found.unfit))
        where = f"under {nearest.name}, " if nearest.prefix else ""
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
    if others := [found.name for found in fitting if found is not chosen]:
        note += f" Also fitting, for model.weights_key to choose: {some(others)}."
    return note


def _choose(fitting: list[_Set], source: str, key: str | None) -> _Set:
    if key is None:
        plain = [found for found in fitting if _PLAIN.fullmatch(found.prefix)]
        if plain:
            return max(
                plain, key=lambda found: [*map(found.prefix.startswith, ("state_", "model"))]
            )
        named = fitting
    else:
        part = "".join(f"{word}." for word in key.strip(".").split(".") if word != "_orig_mod")
        named = [found for found in fitting if found.prefix == part]
        named = named or [found for found in fitting if f".{part}" in f".{found.prefix}"]
        if not named:
            raise DataError(
                f"model.weights_key: nothing under {key!r} in {source} fits this backbone; what "
                f"fits is under {some(found.name for found in fitting)}. Name that, or remove this."
            )
    if not all(named[0].equals(found) for found in named[1:]):
        raise DataError(
            f"model.pretrained: {source} holds {len(named)} sets of weights that fit this "
            f"backbone: {some(found.name for found in named)}. Choose one with model.weights_key, "
            f"as in `weights_key: {named[0].name}`."
        )
    return named[0]


def _sets(
    model: nn.Module, stored: dict[str, Tensor], classifiers: tuple[str, ...], *, strict: bool
) -> Iterator[_Set]:
    """Yield a set for each prefix that has half of the model's names, or else the top level's."""
    shapes = {k: t.shape for k, t in model.state_dict().items() if "num_batches" not in k}
    for number, spelt in enumerate(_spellings(model)):
        known = set(spelt.values())
        hits = Counter(
            name[:start]
            for name in stored
            for start in (0, *(dot.end() for dot in re.finditer(r"\.", name)))
            if _unwrapped(name[start:]) in known
        )
        prefixes = [prefix for prefix, count in hits.items() if 2 * count >= len(known)]
        if not prefixes and number == 0:
            prefixes = [""]
        for prefix in prefixes:
            names = (name for name in stored if name.startswith(prefix))
            under = {_unwrapped(name.removeprefix(prefix)): stored[name] for name in names}
            if "reg_token" in shapes:
                _move_registers(under)
            found = {name: under[spelt[name]] for name in shapes if spelt[name] in under}
            if "pos_embed" in found:
                found["pos_embed"] = _positions_for(model, found["pos_embed"])
            weights = {name: t for name, t in found.items() if t.shape == shapes[name]}
            rest = [name for name in under if name not in known]
            # ResNet-34's weights hold all of ResNet-18's, so further layers must be refused too.
            parts = {name.partition(".")[0] for name in known} | (_VARIANTS if strict else set())
            further = [
                n for n in rest if n.partition(".")[0] in parts and not n.startswith(classifiers)
            ]
            unfit = [name for name in shapes if name not in weights] + further
            unused = dict.fromkeys(name.partition(".")[0] for name in rest)
            yield _Set(prefix, weights, unfit, list(unused))


def _unwrapped(name: str) -> str:
    """Drop what `DataParallel` adds to a name when it wraps only a part of a network."""
    return re.sub(r"(\.module)+\.", ".", name)


def _move_registers(stored: dict[str, Tensor]) -> None:
    """Arrange DINOv2's weights as timm does, which gives positions to the patches alone."""
    if {"register_tokens", "cls_token", "pos_embed"} <= stored.keys():
        stored["reg_token"] = stored.pop("register_tokens")
        stored["cls_token"] = stored["cls_token"] + stored["pos_embed"][:, 0]
        stored["pos_embed"] = stored["pos_embed"][:, 1:]


def _spellings(model: nn.Module) -> list[dict[str, str]]:
    """Return the model's names as its own library has them, and then as other code does."""
    usual = {name: _unwrapped(name) for name in model.state_dict()}
    # Self-supervised code often drops the classifier by `nn.Sequential(*model.children())[:-1]`.
    children = enumerate(name for name, _ in model.named_children())
    spellings = [usual]
    for changes in ({rf"^{name}\.": f"{number}." for number, name in children}, _MMPRETRAIN_VIT):
        spelt = usual
        for pattern, new in changes.items():
            spelt = {name: re.sub(pattern, new, so_far) for name, so_far in spelt.items()}
        if spelt not in spellings:
            spellings.append(spelt)
    return spellings


def _positions_for(transformer: Any, stored: Tensor) -> Tensor:
    """Rescale a position embedding to this model's grid of patches where it can be."""
    from timm.layers.pos_embed import resample_abs_pos_embed

    with suppress(AttributeError, TypeError, RuntimeError):  # the caller then reports the misfit
        rows, columns = transformer.patch_embed.grid_size
        others = transformer.pos_embed.shape[1] - rows * columns
        stored = resample_abs_pos_embed(stored, [rows, columns], num_prefix_tokens=others)
    return stored
