"""Ways to watch code that is not edited: when a module is imported, and around a call."""

from __future__ import annotations

import functools
import inspect
import sys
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
    Wrapping again with the same hook does nothing.
    """
    original = getattr(owner, name)
    hooks = getattr(original, "stabgap_hooks", ())
    if hook in hooks:
        return

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        watcher = None
        try:
            watcher = hook(*args, **kwargs)
            next(watcher, None)
        except Exception as error:
            on_fault(error)
        try:
            result = original(*args, **kwargs)
        except BaseException:
            if watcher is not None:
                with suppress(Exception):
                    watcher.close()
            raise
        try:
            if watcher is not None:
                watcher.send(result)
        except StopIteration:
            pass
        except Exception as error:
            on_fault(error)
        return result

    watched.stabgap_hooks = (*hooks, hook)  # type: ignore[attr-defined]
    is_static = isinstance(inspect.getattr_static(owner, name), (staticmethod, classmethod))
    setattr(owner, name, staticmethod(watched) if is_static else watched)


@contextmanager
def recording(owner: Any, name: str) -> Iterator[list[tuple[tuple[Any, ...], Any]]]:
    """List the positional arguments and the result of each call made within the block."""
    calls: list[tuple[tuple[Any, ...], Any]] = []
    if not hasattr(owner, name):
        yield calls
        return
    original, was_defined_here = getattr(owner, name), name in vars(owner)

    def recorded(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        calls.append((args, result))
        return result

    setattr(owner, name, recorded)
    try:
        yield calls
    finally:
        if was_defined_here:
            setattr(owner, name, original)
        else:
            delattr(owner, name)
