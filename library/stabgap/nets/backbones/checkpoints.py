"""Finding a backbone's weights in a checkpoint, as any training tool saved it.

timm's loader is not used, since it lets a misfit pass. No code from the file runs.
"""

import pickle
import re
import tarfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any
from zipfile import ZipFile, is_zipfile

import torch
from safetensors import safe_open
from torch import Tensor, nn

from stabgap.errors import DataError, some
from stabgap.spec.schema import WEIGHT_FILES, names_file

_PLAIN = re.compile(r"((state_dict|model)\.)?(module\.)*(stage1\.)?")
"""A set here is the checkpoint's own model, and not its average or a copy."""
_VARIANTS = {"register_tokens", "reg_token", "storage_tokens", "dist_token", "norm_pre"}
"""Parts that only some transformers have. Without them, the other weights give other features."""
_TRANSFORMERS = re.compile(r"(^|\.)(embeddings\.\w+_embeddings?|embedder\.embedder)\.")
"""The first layer's name in a model of the library transformers."""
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
    stored = read_tensors(source)
    sets = list(_sets(model, stored, left_out, strict=strict))
    fitting = [found for found in sets if not found.unfit]
    if not fitting and any(map(_TRANSFORMERS.search, stored)):
        model_of = Path(source).parent if source.lower().endswith(WEIGHT_FILES) else source
        raise DataError(
            f"model.pretrained: {source} holds weights in the format of transformers; remove "
            f"this, and set model.backbone to hf/{model_of}."
        )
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


# Reading the file

MAX_TENSORS = 1_000_000
_WRAPPERS = {
    *("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"),
    *("_modules", "_parameters", "_buffers"),
}
"""Parts of a name that `torch.compile`, FSDP or the pickling of a whole model put in."""
_NOT_WEIGHTS = {
    b"version https://git-lfs": "a Git LFS pointer, not the weights; run `git lfs pull` there",
    b"<!doctype html": "a web page, not the weights; download the file itself",
    b"<html": "a web page, not the weights; download the file itself",
    b"\x1f\x8b": "compressed; unpack it, and name the checkpoint in it",
}


def read_tensors(source: str) -> dict[str, Tensor]:
    """Read the tensors of a file or a hub model. Nested keys are joined by dots."""
    try:
        if names_file(source):
            file = weights_file_in(Path(source))
        else:
            from huggingface_hub import hf_hub_download

            file = Path(hf_hub_download(source, "model.safetensors"))
        found = _flattened(_load(file), {})
    except DataError as error:
        raise DataError(f"model.pretrained: {source} {error}.") from None
    except Exception as error:  # the hub client and each file format have errors of their own
        cause = " ".join(str(error).split())[:300] or "it is empty or cut short"
        raise DataError(f"model.pretrained: cannot load {source}: {cause}") from None
    named = {".".join(part for part in path if part not in _WRAPPERS): t for path, t in found}
    if not any(named):
        raise DataError(f"model.pretrained: cannot load {source}: it holds no named tensors.")
    return named


def weights_file_in(path: Path) -> Path:
    """Return the weights in a downloaded model's folder, and any other path as it is."""
    inside = (path / name for name in ("model.safetensors", "pytorch_model.bin"))
    return next((file for file in inside if file.is_file()), path)


def _load(file: Path) -> Any:
    if file.is_dir():
        raise DataError("is a folder without model.safetensors; name the file of weights")
    with file.open("rb") as opened:
        start = opened.read(512)
        for sign, problem in _NOT_WEIGHTS.items():
            # A safetensors file starts with a length, which may be any bytes.
            if start.lower().startswith(sign) and start[8:9] != b"{":
                raise DataError(f"is {problem}")
        if start[257:265] in (tarfile.POSIX_MAGIC, tarfile.GNU_MAGIC):
            raise DataError("is a tar archive; unpack it, and name the checkpoint in it")
        if file.suffix.lower() == ".safetensors":
            return _from_safetensors(file)
        if is_zipfile(opened) and any(
            n.endswith("/constants.pkl") for n in ZipFile(opened).namelist()
        ):
            raise DataError("is TorchScript, which runs as it loads; save its `state_dict()`")
    with warnings.catch_warnings(action="ignore"):  # they are about code, and we load none
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:  # it holds objects besides tensors
            return torch.load(file, map_location="cpu", weights_only=False, pickle_module=_INERT)


def _from_safetensors(file: Path) -> dict[str, Tensor]:
    with safe_open(file, "pt") as stored:
        if '"frozen_file":' in (stored.metadata() or {}).get("stabgap", ""):
            raise DataError("lacks its run's frozen weights; get a whole file by `stabgap export`")
        return {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118 (no dict)


class _Inert(dict[Any, Any]):
    """Stands for any class or function that a pickle names, and only keeps what it is given."""

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()

    def __call__(self, *_: object, **__: object) -> "_Inert":
        return _Inert()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.update(state)

    def append(self, _: object) -> None:
        pass

    def extend(self, _: object) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    """Reads the tensors of a pickle that also holds objects, and imports nothing.

    torch's `weights_only` reader cannot do this even with `safe_globals`: it refuses to fill a
    subclass of dict, such as Lightning's, and knows no pickle protocol after 2. Each class here is
    a new one, so that a file can change nothing of ours.
    """

    def find_class(self, module: str, name: str) -> Any:
        rebuilders: dict[str, Callable[..., Any]] = {
            "_rebuild_tensor": lambda *layout: _tensor(*layout),
            "_rebuild_tensor_v2": lambda *layout: _tensor(*layout[:4]),
            "_rebuild_parameter": lambda data, *_: data,
            "_rebuild_parameter_with_state": lambda data, *_: data,
            "_rebuild_from_type_v2": lambda *parts: parts[0](*parts[2]),
        }
        if module in ("torch._utils", "torch._tensor") and name in rebuilders:
            return _calling(rebuilders[name])
        if (module, name) == ("collections", "OrderedDict"):  # Python 2 gave it its items
            return _calling(_filled)
        return type("Inert", (_Inert,), {})


def _calling(function: Callable[..., Any]) -> type:
    """Wrap a function in a class, since a pickle could set a bare function's attributes."""
    return type("Inert", (_Inert,), {"__new__": lambda _, *given: function(*given)})


def _tensor(storage: Any, offset: int, size: tuple[int, ...], stride: tuple[int, ...]) -> Tensor:
    rebuild: Callable[..., Tensor] = torch._utils._rebuild_tensor
    return rebuild(storage, offset, size, stride)


def _filled(items: Any = ()) -> _Inert:
    made = _Inert()
    made.update(items)
    return made


def _load_inertly(file: IO[bytes], **options: Any) -> Any:
    return _Unpickler(file, **options).load()


_INERT = SimpleNamespace(__name__="inert", Unpickler=_Unpickler, load=_load_inertly)
_Found = list[tuple[tuple[str, ...], Tensor]]


def _flattened(saved: object, seen: dict[int, _Found]) -> _Found:
    """List each tensor with its path. `seen` ends the cycles that configurations have."""
    if isinstance(saved, Tensor):
        return [((), saved)]
    if not isinstance(saved, dict | list | tuple):
        return []
    if id(saved) not in seen:
        seen[id(saved)], found = [], []
        for key, value in saved.items() if isinstance(saved, dict) else enumerate(saved):
            if inside := _flattened(value, seen):
                found += [((*str(key).split("."), *path), t) for path, t in inside]
            if len(found) > MAX_TENSORS:
                raise DataError(f"holds over {MAX_TENSORS:,} tensors; save the model's alone")
        seen[id(saved)] = found
    return seen[id(saved)]
