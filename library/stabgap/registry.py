"""What a spec can name, by kind and name. Built-ins and plug-ins register alike."""

import hashlib
import inspect
import logging
import re
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from stabgap.errors import SpecError, StabgapError, suggest

NAME_FIELDS = {
    "dataset": "data.name",
    "backbone": "model.backbone",
    "method": "method.name",
    "scenario": "scenario.name",
}
LIST_FIELDS = {"classifier": "evaluation.classifiers", "metric": "evaluation.metrics"}
_FIELDS = NAME_FIELDS | LIST_FIELDS | {"optimizer": "training.optimizer"}

log = logging.getLogger(__name__)


class Component:
    """What a spec can name. Each kind nests a `Config` with its own options."""

    kind: ClassVar[str]
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Dotted spec keys that this component fills in where the spec is silent."""

    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the defaults. Override this if they depend on `stated`, the keys set so far."""
        return cls.defaults


@dataclass(frozen=True)
class Entry:
    """A registered component, and where its code came from."""

    name: str
    component: Any
    file: Path | None
    """A plug-in's source file; None for a built-in."""
    file_digest: str | None
    helper_digests: tuple[str, ...] = ()
    """Of the user's other files that it imports."""
    outdated: bool = False
    """Its code is being loaded again."""

    @property
    def digest(self) -> str | None:
        """A hash of a plug-in's code, as it was loaded."""
        if self.file_digest and self.helper_digests:
            return _hash(" ".join([self.file_digest, *self.helper_digests]).encode())
        return self.file_digest


_entries: dict[str, dict[str, Entry]] = {kind: {} for kind in _FIELDS}
_built_ins: dict[tuple[str, str], Entry] = {}
"""Also those that a plug-in hides, which come back if it gives up the name."""
C = TypeVar("C", bound=type[Component])


def register(name: str) -> Callable[[C], C]:
    """Return a class decorator that lets specs name a component, such as a method.

    Args:
        name: What a spec calls it. A plug-in that takes a built-in's name replaces that built-in.
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+-]*/?", name):
        raise StabgapError(
            f"{name!r} cannot be registered; give a name of letters, digits, _ and -, "
            'as in @register("my_method").'
        )

    def add(component: C) -> C:
        _check_shape(component)
        known, file = _entries[component.kind], _plugin_file(component)
        # A file in a zip archive cannot be read, yet must not pass for a built-in's code.
        digest = (file_digest(file) or _hash(bytes(file))) if file else None
        entry = Entry(name, component, file, digest)
        if _is_built_in(component):
            _built_ins[component.kind, _loose(name)] = entry
        taken = known.get(_loose(name))
        # The same class may come again: from a notebook's cell, or a file loaded under two names.
        free = not taken or taken.outdated or _origin(taken.component) == _origin(component)
        if free or _wins(name, component, known[_loose(name)].component):
            known[_loose(name)] = entry
        return component

    return add


def find(kind: str, name: str) -> Entry:
    """Look a name up as people type it: `CIFAR-100` finds `cifar100`, `timm/x` finds `timm/`."""
    family, slash, _ = name.partition("/")
    if entry := _entries[kind].get(_loose(family) + slash):
        return entry
    fix = suggest(name.lower(), [entry.name for entry in entries(kind)])
    raise SpecError(_FIELDS[kind], f"no {kind} named {name!r} is installed; {fix}")


def entries(kind: str) -> list[Entry]:
    """Return all that is registered of a kind, by name."""
    return sorted(_entries[kind].values(), key=lambda entry: entry.name)


def name_of(kind: str, component: type[Component]) -> str:
    """Return the name under which a class is registered."""
    for entry in entries(kind):
        if entry.component is component:
            return entry.name
    raise StabgapError(
        f"{component!r} is not a registered {kind}; decorate it with stabgap.register."
    )


@contextmanager
def reloading(modules: Container[str]) -> Iterator[None]:
    """Let what these modules registered be replaced within the block, and drop what was not."""
    # Not removed at once, since another thread may be resolving a spec.
    for known, key, entry in _all():
        if entry.component.__module__ in modules:
            known[key] = replace(entry, outdated=True)
    try:
        yield
    finally:
        for known, key, entry in _all():
            if entry.outdated and (hidden := _built_ins.get((entry.component.kind, key))):
                known[key] = hidden
            elif entry.outdated:
                del known[key]


def note_helpers(digests_of: Callable[[str], tuple[str, ...]]) -> None:
    """Complete each plug-in's digest, from those of the helpers of its module."""
    for known, key, entry in _all():
        if entry.file and not entry.helper_digests:
            known[key] = replace(entry, helper_digests=digests_of(entry.component.__module__))


def _is_built_in(component: type) -> bool:
    return component.__module__.startswith("stabgap.")


def file_digest(file: Path) -> str | None:
    """Return a short hash of a file's content, or None if it cannot be read."""
    try:
        return _hash(file.read_bytes())
    except OSError:
        return None


def _all() -> list[tuple[dict[str, Entry], str, Entry]]:
    return [(known, key, entry) for known in _entries.values() for key, entry in known.items()]


def _wins(name: str, second: type[Component], first: type[Component]) -> bool:
    """Tell whether the second class takes the name. A built-in may be imported first or second."""
    if _is_built_in(first) == _is_built_in(second):
        raise StabgapError(
            f"the {first.kind} name {name!r} is taken by {first.__module__}.{first.__name__}; "
            "register it under another name."
        )
    plugin = second if _is_built_in(first) else first
    log.warning(
        "the %s %s is the plug-in %s, which hides the built-in of that name",
        *(plugin.kind, name, plugin.__name__),
    )
    return plugin is second


def _check_shape(component: Any) -> None:
    config: Any = getattr(component, "Config", object)
    bases = [base for base in getattr(component, "__mro__", ()) if "kind" in vars(base)]
    if not bases or not issubclass(component, Component):
        raise StabgapError(
            f"{component!r} must subclass stabgap.Method, Dataset, Backbone, Classifier, Metric, "
            "Optimizer or Scenario."
        )
    if not issubclass(config, bases[-1].Config):
        raise StabgapError(
            f"{config.__qualname__} must subclass {bases[-1].__name__}.Config; add that base."
        )


def _origin(component: type) -> tuple[Path | str, str]:
    file = _plugin_file(component)
    return file.resolve() if file else component.__module__, component.__qualname__


@lru_cache(maxsize=1024)
def _loose(name: str) -> str:
    return re.sub(r"[-_\s]", "", name.lower().replace("++", "pp"))


def _plugin_file(component: type) -> Path | None:
    if _is_built_in(component):
        return None
    try:
        return Path(inspect.getfile(component))
    except (TypeError, OSError):  # defined in a notebook
        return None


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
