"""What a recording cannot see: the Python state that a step changes, or that changes under it."""

import logging
import pickle
import random
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from numbers import Number
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from stabgap.training.recording import place_of

_LIBRARIES = sys.stdlib_module_names | {
    *("stabgap", "torch", "torchvision", "numpy", "scipy", "pydantic", "timm", "transformers"),
}
"""Their objects are searched, but not their classes and global variables."""
_PLAIN = (type(None), Number, str, bytes, np.generic)
_PICKLED = (np.ndarray, np.random.Generator, np.random.RandomState, random.Random, bytearray)
_UNSEARCHED = (*_PLAIN, *_PICKLED, ModuleType, logging.Logger)
"""Of a module, only the variables that a function names are searched."""
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget", "fset"),
    partial: ("func", "args", "keywords"),
}
_Named = list[tuple[str, Any]]


def python_state(roots: Mapping[str, Any], skipped: Iterable[Any]) -> dict[str, Any]:
    """Describe, by name, all that can be reached from `roots` without passing through `skipped`.

    That includes closures, a plug-in's classes, and the global variables that its code names. A
    tensor counts by where it lies, and not by its values.
    """
    state = {}
    seen = {id(value): value for value in skipped}  # held, so that no id is used twice
    waiting = deque(roots.items())
    while waiting:
        name, value = waiting.popleft()
        state[name] = _description(value)
        if not isinstance(value, _UNSEARCHED) and id(value) not in seen:
            seen[id(value)] = value
            waiting += _parts(name, value)
    return state


def global_generators() -> dict[str, Any]:
    """Describe the random state that no root reaches, in the form of `python_state`."""
    return {
        "the global generator of random": random.getstate(),
        "the global generator of numpy.random": pickle.dumps(np.random.get_state()),
    }


def first_change(before: Mapping[str, Any], after: Mapping[str, Any]) -> str | None:
    """Return the name of something that differs between two results of `python_state`."""
    for name in {**before, **after}:
        if name not in before or name not in after or before[name] != after[name]:
            return re.sub(r"\._(?:modules|parameters|buffers)\['(.*?)'\]", r".\1", name)
    return None


def _description(value: Any) -> Any:
    """Return what can change about an object itself, apart from what it holds."""
    if isinstance(value, _PLAIN):
        return repr(value)  # since NaN does not equal itself
    if isinstance(value, Tensor):
        gradient = value.grad if value.is_leaf else None
        return (
            place_of(value),
            value.requires_grad,
            None if gradient is None else place_of(gradient),
        )
    if isinstance(value, _PICKLED):
        return pickle.dumps(value)
    if isinstance(value, Iterator):
        return object()  # how far it has come cannot be read, so it counts as changed
    return value if isinstance(value, FunctionType | type) else None


def _parts(name: str, value: Any) -> _Named:
    """List what an object holds."""
    if isinstance(value, dict):
        return [(f"{name}[{_key(key, n)}]", item) for n, (key, item) in enumerate(value.items())]
    if isinstance(value, list | tuple | set | frozenset | deque):
        return [(f"{name}[{n}]", item) for n, item in enumerate(value)]
    if isinstance(value, FunctionType):
        return _parts_of_function(name, value)
    if isinstance(value, type):
        bases = [base for base in value.__mro__ if not _is_library(base.__module__)]
        return [
            (f"{base.__name__}.{key}", item)
            for base in bases
            for key, item in vars(base).items()
            if callable(item) or not key.startswith("__")
        ]
    if type(value) in _WRAPPERS:
        return [(f"{name}.{key}", getattr(value, key)) for key in _WRAPPERS[type(value)]]
    attributes: Any = object.__getstate__(value) or {}
    if isinstance(attributes, tuple):  # those in its dictionary, and those in slots
        attributes = (attributes[0] or {}) | attributes[1]
    if isinstance(value, Tensor):
        hooks = value._backward_hooks, value._post_accumulate_grad_hooks
        attributes = attributes | {"hooks": hooks}
    # Most of a module's attributes are empty dictionaries of hooks.
    parts = [(f"{name}.{key}", item) for key, item in attributes.items() if not _is_empty(item)]
    return [*parts, (f"type({name})", type(value))]


def _parts_of_function(name: str, function: FunctionType) -> _Named:
    parts: _Named = [(f"{name}'s defaults", (function.__defaults__, vars(function)))]
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    for variable, cell in cells:
        with suppress(ValueError):  # it has no value yet
            parts.append((f"{variable} in {name}", cell.cell_contents))
    module = function.__globals__.get("__name__")  # a decorator's wrapper has another `__module__`
    if _is_library(module):
        return parts
    used = _names_in(function.__code__)
    for variable in used & function.__globals__.keys():
        value = function.__globals__[variable]
        parts.append((f"{module}.{variable}", value))
        if isinstance(value, ModuleType) and not _is_library(value.__name__):
            held = vars(value)
            parts += [(f"{value.__name__}.{key}", held[key]) for key in used & held.keys()]
    return parts


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _is_empty(value: Any) -> bool:
    return isinstance(value, dict | set) and not value


def _key(key: Any, position: int) -> str:
    """An optimiser's state is keyed by tensors, which must not be printed."""
    return repr(key) if isinstance(key, str | int) else f"#{position}"


@contextmanager
def noting_reads(name: str, owner: Any, attribute: str, reads: list[str]) -> Iterator[None]:
    """Add to `reads` whenever the block reads the present value of an attribute of `owner`."""
    kind: Any = type(owner)
    present = getattr(owner, attribute)

    def get(self: Any, asked: str) -> Any:
        value = kind.__getattribute__(self, asked)
        if asked == attribute and value is present:
            reads.append(f"{name}.{attribute}")
        return value

    owner.__class__ = type(kind.__name__, (kind,), {"__getattribute__": get})
    try:
        yield
    finally:
        owner.__class__ = kind
