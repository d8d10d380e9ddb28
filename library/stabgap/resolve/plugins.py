"""Importing plug-ins, hashing the user's files behind each, and importing them again once edited.

A plug-in's files are found by reading its `import` statements, not by watching imports happen. So
its hash is the same in every process, whatever that imported earlier, and covers an import inside
a function. Resuming a run, sharing a first task and comparing seeds all rely on that hash.
"""

import ast
import hashlib
import importlib
import importlib.util
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distributions, entry_points
from pathlib import Path
from types import ModuleType

from stabgap import registry
from stabgap.errors import StabgapError

# These may run from a checkout too, and cannot be imported twice.
_NEVER_THE_USERS = {"__main__", "stabgap", "torch"}
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


def load_plugins(names: Iterable[str] = ()) -> list[str]:
    """Import the plug-ins that are new or edited, and return a message for each failure.

    They are `names`, those in STABGAP_PLUGINS, and the installed entry points.
    """
    return list(_load(names))


def require_plugins(names: Iterable[str] = ()) -> None:
    """Load plug-ins as `load_plugins` does, but raise a failure, from the plug-in's own error."""
    if failures := _load(names):
        raise StabgapError("; ".join(failures)) from next(iter(failures.values()))


def _load(names: Iterable[str]) -> dict[str, BaseException]:
    listed = [name.strip() for name in os.environ.get("STABGAP_PLUGINS", "").split(",")]
    wanted = {name: _locate(name) for name in (*_entry_points(), *listed, *names) if name}
    failures: dict[str, BaseException] = {}
    with registry.reloading(_sources.unload_edited(module for module, _ in wanted.values())):
        for name, (module, file) in wanted.items():
            started = time.time()
            try:
                _import(module, file)
            except (Exception, SystemExit) as error:  # a plug-in can raise anything
                cause = f"{type(error).__name__}: {error}"
                failures[f"the plug-in {name} failed to load: {cause}"] = error
            # After a failure too, since the mend may be in a helper that did load.
            _sources.record(module, file, started, loaded=module in sys.modules)
        registry.note_helpers(_sources.helper_digests)
    return failures


@cache
def _entry_points() -> list[str]:
    return [point.module for point in entry_points(group="stabgap.plugins")]


def _locate(name: str) -> tuple[str, Path | None]:
    """Return a plug-in's module name, and its file if it was given as one."""
    if not name.endswith(".py"):
        return name, None
    # Unlike Path's, these raise nothing, so a bad name fails as a missing file.
    file = Path(os.path.realpath(os.path.expanduser(name)))  # noqa: PTH111
    stem = file.stem.replace(".", "_")
    return f"stabgap_plugin_{stem}_{hashlib.sha256(bytes(file)).hexdigest()[:8]}", file


def _import(module_name: str, file: Path | None) -> None:
    if module_name in sys.modules:
        return
    importlib.invalidate_caches()  # a helper may be newer than Python's list of its folder
    if file is None:
        importlib.import_module(module_name)
        return
    found = importlib.util.spec_from_file_location(module_name, file)
    if found is None or not file.is_file():
        raise StabgapError("there is no such file")
    module = sys.modules[module_name] = importlib.util.module_from_spec(found)
    try:
        # Compiled from source: cached bytecode can outlive a quick edit, and the hash would lie.
        exec(compile(file.read_bytes(), file, "exec"), module.__dict__)
    except BaseException:
        del sys.modules[module_name]
        raise


@dataclass(frozen=True)
class _UserModule:
    file: Path
    digest: str | None
    imports: frozenset[str]
    settled: bool
    """False if the load failed, or if it was saved meanwhile and either version may be in use."""


class Sources:
    """The user's modules behind the plug-ins, as they were when loaded."""

    def __init__(self) -> None:
        self._known: dict[str, _UserModule] = {}
        self._checked = time.time()
        """When the files were last looked at for edits."""

    def record(self, plugin: str, file: Path | None, started: float, *, loaded: bool) -> None:
        """Note a plug-in's module and its helpers, after a load that began at `started`."""
        waiting = [(plugin, file or _file_of(plugin))]
        while waiting:
            module, source = waiting.pop()
            if source is None or module in self._known or not source.is_file():
                continue
            files = {name: _file_of(name) for name in _imports(module, source)}
            helpers = {name: f for name, f in files.items() if f and _is_users(name, f, plugin)}
            settled = loaded and not started <= source.stat().st_mtime <= time.time()
            self._known[module] = _UserModule(
                source, registry.file_digest(source), frozenset(helpers), settled
            )
            waiting += helpers.items()

    def helper_digests(self, module: str) -> tuple[str, ...]:
        helpers = self._reached([module]) - {module}
        return tuple(sorted(self._known[name].digest or "" for name in helpers))

    def unload_edited(self, plugins: Iterable[str]) -> set[str]:
        """Make Python forget the plug-ins' edited modules and their importers, and return those."""
        edited: set[str] = set()
        files = {name: source.file for name, source in self._known.items()}
        since, self._checked = self._checked, time.time()
        for plugin in self._known.keys() & set(plugins):
            reached = self._reached([plugin])
            edited |= {name for name in reached if self._edited(name)}
            if unlisted := self._edited_beside(plugin, since):
                files |= unlisted
                edited |= reached | unlisted.keys()  # any of its modules may hold one of them
        stale = edited | {name for name in self._known if self._reached([name]) & edited}
        for name in stale:
            self._known.pop(name, None)
            # Bytecode is matched by size and second, so it can outlive a quick edit.
            with suppress(OSError):
                Path(importlib.util.cache_from_source(str(files[name]))).unlink()
            module, (package, _, attribute) = sys.modules.pop(name, None), name.rpartition(".")
            if module and getattr(sys.modules.get(package), attribute, None) is module:
                delattr(sys.modules[package], attribute)  # or `from package import it` finds it
        return stale

    def _edited(self, module: str) -> bool:
        source = self._known[module]
        return not source.settled or registry.file_digest(source.file) != source.digest

    def _edited_beside(self, plugin: str, since: float) -> dict[str, Path]:
        """Find edited modules in a plug-in's folder that no statement names: `importlib`'s."""
        folder, found = f"{self._known[plugin].file.parent}{os.sep}", {}
        for name, module in sys.modules.copy().items():
            # Read from its dictionary, since a lazy module imports on any other access.
            path = str(vars(module).get("__file__")) if isinstance(module, ModuleType) else ""
            ours = name in self._known or name.startswith("stabgap")
            if not ours and path.startswith(folder) and path.endswith(".py"):
                with suppress(OSError):
                    if Path(path).stat().st_mtime > since and _is_users(name, Path(path), plugin):
                        found[name] = Path(path)
        return found

    def _reached(self, modules: Iterable[str]) -> set[str]:
        reached: set[str] = set()
        waiting = list(modules)
        while waiting:
            if (name := waiting.pop()) in self._known and name not in reached:
                reached.add(name)
                waiting += self._known[name].imports
        return reached


_sources = Sources()


def _imports(module: str, file: Path) -> set[str]:
    """Return every name that may be a module that this one imports, and their packages."""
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
    """Find a module's Python source without importing anything."""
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
    """Tell whether a module is the user's: not installed, or else in the plug-in's package."""
    top = module.partition(".")[0]
    same_package = top == plugin.partition(".")[0]
    return top not in _NEVER_THE_USERS and (same_package or not _is_installed(module, file))


def _is_installed(module: str, file: Path) -> bool:
    top = module.partition(".")[0]
    if top in sys.stdlib_module_names or not _LIBRARY_FOLDERS.isdisjoint(file.parts):
        return True
    return top in _installed_in(file.parents[module.count(".") + (file.name == "__init__.py")])


@cache
def _installed_in(folder: Path) -> set[str]:
    """Return the top-level names that `pip install --target` has put in a folder."""
    records = (package.read_text("RECORD") or "" for package in distributions(path=[str(folder)]))
    return {re.split("[/.]", line)[0] for record in records for line in record.splitlines()}
