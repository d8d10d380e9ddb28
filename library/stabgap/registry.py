"""Methods, data sets and backbones by name. Built-ins and plug-ins register alike."""

import hashlib
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from stabgap.errors import SpecError, StabgapError, suggest

NAME_FIELDS = {"method": "method.name", "dataset": "data.name", "backbone": "model.backbone"}


class Component:
    """What a spec can name. Each kind nests a `Config` with its own options."""

    kind: ClassVar[str]
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Dotted spec keys that this component fills in where the spec is silent."""

    @classmethod
    def defaults_for(cls, stated: Mapping[str, Any]) -> Mapping[str, Any]:
        """Override when a default depends on the dotted keys settled so far."""
        return cls.defaults


@dataclass(frozen=True)
class Entry:
    name: str
    component: Any
    file: Path | None
    """A plug-in's source file; None for a built-in."""
    digest: str | None

    def edited(self) -> bool:
        return self.file is not None and _digest(self.file) != self.digest


_entries: dict[str, dict[str, Entry]] = {kind: {} for kind in NAME_FIELDS}
C = TypeVar("C", bound=type[Component])


def register(name: str) -> Callable[[C], C]:
    """Class decorator that makes a `Method`, `Dataset` or `Backbone` available to specs."""

    def add(component: C) -> C:
        known = _entries[component.kind]
        taken = known.get(_loose(name))
        if taken and taken.component.__module__ != component.__module__:
            raise StabgapError(
                f"the {component.kind} name {name!r} is taken by {taken.component.__module__}; "
                "register it under another name."
            )
        file = _plugin_file(component)
        known[_loose(name)] = Entry(name, component, file, _digest(file) if file else None)
        return component

    return add


def find(kind: str, name: str) -> Entry:
    """Look a name up as people type it: `CIFAR-100` finds `cifar100`, `timm/x` finds `timm/`."""
    family, slash, _ = name.partition("/")
    if entry := _entries[kind].get(_loose(family) + slash):
        return entry
    fix = suggest(name.lower(), [entry.name for entry in entries(kind)])
    raise SpecError(NAME_FIELDS[kind], f"no {kind} named {name!r} is installed; {fix}")


def entries(kind: str) -> list[Entry]:
    return sorted(_entries[kind].values(), key=lambda entry: entry.name)


def _loose(name: str) -> str:
    return re.sub(r"[-_\s]", "", name.lower().replace("++", "pp"))


def _plugin_file(component: type) -> Path | None:
    if component.__module__.startswith("stabgap."):
        return None
    try:
        return Path(inspect.getfile(component))
    except (TypeError, OSError):  # defined in a notebook
        return None


def _digest(file: Path) -> str | None:
    try:
        return hashlib.sha256(file.read_bytes()).hexdigest()[:16]
    except OSError:
        return None
