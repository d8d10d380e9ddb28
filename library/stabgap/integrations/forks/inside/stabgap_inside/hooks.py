"""Ways to watch code that is not edited: when a module is imported, and around a call."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from contextlib import contextmanager, suppress
from typing import Any, Callable, Generator, Iterator

Hook = Callable[..., Generator[None, Any, None]]
"""A generator function of a call's arguments. `result = yield` makes the call."""


class _ImportWatcher:
    """A finder that finds nothing by itself, but hears when some modules have been run."""

    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[Any], None]]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.callbacks:
            return None
        for finder in sys.meta_path:
            if finder is self or not hasattr(finder, "find_spec"):
                continue
            spec: Any = finder.find_spec(name, path, target)
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader.exec_module = functools.partial(self._run, spec.loader.exec_module)
                return spec
        return None

    def _run(self, exec_module: Callable[[Any], None], module: Any) -> None:
        exec_module(module)
        for callback in self.callbacks.pop(module.__name__, ()):
            callback(module)


_imports = _ImportWatcher()
_running: set[tuple[Hook, int]] = set()
"""The hooks that surround a call at this moment, each with its thread."""


def after_import(name: str, callback: Callable[[Any], None]) -> None:
    """Call back with a module as soon as it has been imported, before any importer uses it."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    _imports.callbacks.setdefault(name, []).append(callback)
    if _imports not in sys.meta_path:
        sys.meta_path.insert(0, _imports)


def wrap(owner: Any, name: str, hook: Hook, on_fault: Callable[[Exception], None]) -> None:
    """Run `hook` around each call of a module's function or a class's method.

    The hook can change neither the arguments nor the result, and its errors go to `on_fault`.
    Wrapping again with the same hook does nothing. A hook is not run for a call made within its
    own, as when a method calls its base class's, or one optimiser steps another.
    """
    original = getattr(owner, name)
    hooks = getattr(original, "stabgap_hooks", ())
    if hook in hooks:
        return

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        key = hook, threading.get_ident()
        if key in _running:
            return original(*args, **kwargs)
        _running.add(key)
        watcher = None
        try:
            try:
                watcher = hook(*args, **kwargs)
                next(watcher, None)
            except Exception as error:
                on_fault(error)
            result = original(*args, **kwargs)
            try:
                if watcher is not None:
                    watcher.send(result)
            except StopIteration:
                pass
            except Exception as error:
                on_fault(error)
            return result
        finally:
            _running.discard(key)
            if watcher is not None:
                with suppress(Exception):
                    watcher.close()

    watched.stabgap_hooks = (*hooks, hook)  # type: ignore[attr-defined]
    _replace(owner, name, watched)


@contextmanager
def recording(owner: Any, name: str) -> Iterator[list[tuple[tuple[Any, ...], Any]]]:
    """List the positional arguments and the result of each call made within the block."""
    calls: list[tuple[tuple[Any, ...], Any]] = []
    if not hasattr(owner, name):
        yield calls
        return
    original, defined_here = getattr(owner, name), vars(owner).get(name)

    def recorded(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        calls.append((args, result))
        return result

    _replace(owner, name, recorded)
    try:
        yield calls
    finally:
        if defined_here is None:
            delattr(owner, name)
        else:
            setattr(owner, name, defined_here)


def _replace(owner: Any, name: str, function: Callable[..., Any]) -> None:
    is_static = isinstance(inspect.getattr_static(owner, name), (staticmethod, classmethod))
    setattr(owner, name, staticmethod(function) if is_static else function)
