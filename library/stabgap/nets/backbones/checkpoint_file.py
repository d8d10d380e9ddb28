"""Every tensor in a checkpoint, as any training tool saved it. No code from the file runs."""

import pickle
import tarfile
import warnings
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any
from zipfile import ZipFile, is_zipfile

import torch
from safetensors import safe_open
from torch import Tensor

from stabgap.errors import DataError
from stabgap.spec.sections import names_file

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
    """Of a file, or of a hub model's `model.safetensors`. Nested keys are joined by dots."""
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
    """Imports nothing. Each answer is a new class, so a file can change nothing of ours."""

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
    """A pickle could set a bare function's attributes, and torch acts on some of them."""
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
    """`seen` ends the cycles that configuration objects have."""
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
