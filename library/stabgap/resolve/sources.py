"""The user's files behind each plug-in, as they were when it was loaded."""

import ast
import importlib.util
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from stabgap.registry import file_digest

# These may run from a checkout too, and cannot be imported twice.
_NEVER_THE_USERS = {"__main__", "stabgap", "torch"}
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


@dataclass(frozen=True)
class _Source:
    file: Path
    digest: str | None
    imports: frozenset[str]
    settled: bool
    """False if the load failed, or if it was saved meanwhile and either version may be in use."""


class Sources:
    """Modules by name. Their imports are read from the text and not watched as they happen, so the
    answer is the same whatever was imported earlier, and covers an import inside a function.
    """

    def __init__(self) -> None:
        self._known: dict[str, _Source] = {}

    def record(self, plugin: str, file: Path | None, started: float, *, loaded: bool) -> None:
        """Note a plug-in's module and its helpers, after a load that began at `started`."""
        waiting = [(plugin, file or _file_of(plugin))]
        while waiting:
            module, source = waiting.pop()
            if source is None or module in self._known or not source.is_file():
                continue
            files = {name: _file_of(name) for name in _imports(module, source)}
            own = {name: f for name, f in files.items() if f and _is_users(name, f, plugin)}
            settled = loaded and not started <= source.stat().st_mtime <= time.time()
            self._known[module] = _Source(source, file_digest(source), frozenset(own), settled)
            waiting += own.items()

    def helper_digests(self, module: str) -> tuple[str, ...]:
        helpers = self._reached([module]) - {module}
        return tuple(sorted(self._known[name].digest or "" for name in helpers))

    def unload_edited(self, plugins: Iterable[str]) -> set[str]:
        """Make Python forget their edited modules, and whatever imports those. Returns them all."""
        edited = {name for name in self._reached(plugins) if self._edited(name)}
        if not edited:
            return set()
        stale = {name for name in self._known if self._reached([name]) & edited}
        for name in stale:
            # Bytecode is matched by size and second, so it can outlive a quick edit.
            with suppress(OSError):
                Path(importlib.util.cache_from_source(str(self._known.pop(name).file))).unlink()
            module, (package, _, attribute) = sys.modules.pop(name, None), name.rpartition(".")
            if module and getattr(sys.modules.get(package), attribute, None) is module:
                delattr(sys.modules[package], attribute)  # or `from package import it` finds it
        return stale

    def _edited(self, module: str) -> bool:
        source = self._known[module]
        return not source.settled or file_digest(source.file) != source.digest

    def _reached(self, modules: Iterable[str]) -> set[str]:
        reached: set[str] = set()
        waiting = list(modules)
        while waiting:
            if (name := waiting.pop()) in self._known and name not in reached:
                reached.add(name)
                waiting += self._known[name].imports
        return reached


def _imports(module: str, file: Path) -> set[str]:
    """Every name that may be a module that it needs, with the packages above each."""
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    names = [module]
    with suppress(SyntaxError, ValueError, OSError):  # importing it has reported these
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    base = "." * node.level + (node.module or "")
                    base = importlib.util.resolve_name(base, package)
                    names += [f"{base}.{alias.name}" for alias in node.names]
    return {prefix for name in names for prefix in _prefixes(name)} - {module}


def _prefixes(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]


def _file_of(module: str) -> Path | None:
    """Its Python source, found without importing anything."""
    top, *below = module.split(".")
    try:
        found = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    if found is None:
        return None
    if not below:
        return Path(found.origin) if found.origin and found.origin.endswith(".py") else None
    places = [Path(folder, *below) for folder in found.submodule_search_locations or ()]
    files = (file for at in places for file in (at / "__init__.py", at.with_suffix(".py")))
    return next((file for file in files if file.is_file()), None)


def _is_users(module: str, file: Path, plugin: str) -> bool:
    """Anything but an installed library, unless that is the plug-in's own package."""
    top = module.partition(".")[0]
    own_package = top == plugin.partition(".")[0]
    return top not in _NEVER_THE_USERS and (own_package or not _is_installed(module, file))


def _is_installed(module: str, file: Path) -> bool:
    top = module.partition(".")[0]
    if top in sys.stdlib_module_names or not _LIBRARY_FOLDERS.isdisjoint(file.parts):
        return True
    return top in _installed_in(file.parents[module.count(".") + (file.name == "__init__.py")])


@cache
def _installed_in(folder: Path) -> set[str]:
    """The top-level names that `pip install --target` has put here."""
    records = (own.read_text("RECORD") or "" for own in distributions(path=[str(folder)]))
    return {re.split("[/.]", line)[0] for record in records for line in record.splitlines()}
