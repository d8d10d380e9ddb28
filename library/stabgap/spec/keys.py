"""A spec's keys: spelt as people type them, dotted or nested, and one set over another."""

import json
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

from stabgap import registry
from stabgap.errors import SpecError, suggest
from stabgap.spec.command import COMMAND_KEYS, TRAINING_KEYS, is_command
from stabgap.spec.parse import Document
from stabgap.spec.schema import SECTIONS, RunSpec

KIND_OF = {field.partition(".")[0]: kind for kind, field in registry.NAME_FIELDS.items()}
"""The sections that name a component, each with that component's kind."""
MEMORY_SIZES = ("memory.total", "memory.per_class")
_RIVALS = {
    "data.path": ("data.name",),  # a path alone names the data, as it does at the top level
    "memory.total": ("memory.per_class",),
    "memory.per_class": ("memory.total",),
    "scenario.sizes": ("scenario.tasks", "scenario.first_task_classes"),
    "scenario.tasks": ("scenario.sizes",),
    "scenario.first_task_classes": ("scenario.sizes",),
    "training.milestones": ("training.schedule",),  # they select `step`; any other ignores them
}
"""Other ways to say what a key says. A section that states the key drops them."""
_NOT_FOR_EVERY_COMPONENT = {
    "data.path",
    "scenario.tasks",
    "scenario.sizes",
    "scenario.first_task_classes",
}
_TOP_KEYS = (*RunSpec.model_fields, *COMMAND_KEYS)
FlatSpec = dict[str, Any]
"""Dotted keys, such as `training.lr`, to their values."""


def without_tuning(document: Document) -> tuple[Document, Document]:
    """Split a spec into its runs' part and its `tuning`, which belongs to the experiment."""
    top = tidy_keys(document, "")
    stated = tidy_keys(as_mapping(top.pop("tuning", None), "tuning"), "tuning")
    dotted = [key for key in top if key.startswith("tuning.")]
    return top, stated | {key.removeprefix("tuning."): top.pop(key) for key in dotted}


def states_command(document: Document) -> bool:
    """Tell whether a posted spec, one of its variants or a sweep has a command."""
    top = tidy_keys(document, "")
    variants = as_mapping(top.get("variants"), "variants").values()
    inner = [part for part in (top.get("sweep"), *variants) if isinstance(part, dict)]
    return is_command(top) or any(map(states_command, inner))


def nest(settings: FlatSpec) -> Document:
    document: Document = {}
    for key, value in settings.items():
        section, dot, name = key.partition(".")
        if dot:
            document.setdefault(section, {})[name] = value
        else:
            document[key] = value
    return document


def flatten(document: Document) -> FlatSpec:
    return overridden({}, document)


def as_text(value: Any) -> str:
    """Write a value as labels and `run_params` show it."""
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def overridden(base: FlatSpec, changes: Mapping[str, Any]) -> FlatSpec:
    """Return the settings that result when `changes`, dotted or nested, are laid over `base`."""
    stated: FlatSpec = {}
    displaced: set[str] = set()
    # Sections go first, so that a dotted key beside its section wins.
    for key, value in sorted(changes.items(), key=lambda change: "." in change[0]):
        section, dot, _ = key.partition(".")
        has_fields = section in SECTIONS or section == "arguments"
        if section not in _TOP_KEYS or (dot and not has_fields):
            raise SpecError(key, f"unknown key; {_nearest(key, {**base, **changes})}")
        if key == "command":  # it stands in place of the loop's settings, and null undoes that
            rivals = COMMAND_KEYS if value is None else TRAINING_KEYS
            displaced |= {earlier for earlier in base if earlier.partition(".")[0] in rivals}
        if has_fields and not dot:
            fields = _section_settings(key, value)
            stated |= fields
            displaced |= _displaced(base, key, fields)
        else:
            stated[key] = value
            if key in MEMORY_SIZES and value is not None:
                displaced.update(_RIVALS[key])
    return {key: value for key, value in base.items() if key not in displaced} | stated


def _section_settings(section: str, value: Any) -> FlatSpec:
    if isinstance(value, str) and section in KIND_OF:
        return {registry.NAME_FIELDS[KIND_OF[section]]: value}
    fields = tidy_keys(as_mapping(value, section), section)
    return {f"{section}.{name}": item for name, item in fields.items()}


def _displaced(before: FlatSpec, section: str, stated: FlatSpec) -> set[str]:
    """Return the earlier keys of a section that do not outlast what is now stated in it."""
    earlier = {key for key in before if key.startswith(f"{section}.")}
    if not stated:
        return earlier
    given = [key for key, value in stated.items() if value not in (None, [])]
    displaced = {rival for key in given for rival in _RIVALS.get(key, ())}
    if section in KIND_OF and earlier:
        displaced |= _former_options(before, section, stated, earlier)
    return displaced


def _former_options(before: FlatSpec, section: str, stated: FlatSpec, keys: set[str]) -> set[str]:
    """Return those of `keys` that belong to a component which `stated` replaces by another."""
    kind = KIND_OF[section]
    name_key = registry.NAME_FIELDS[kind]
    old_name, new_name = before.get(name_key), stated.get(name_key)
    if not isinstance(new_name, str) or new_name == old_name:
        return set()
    # Options that were stated for no method in particular are meant for each.
    if kind == "method" and old_name is None:
        return set()
    shared = {f"{section}.{name}" for name in SECTIONS[section].model_fields}
    options = keys - (shared - _NOT_FOR_EVERY_COMPONENT) - stated.keys()
    if not options:
        return set()
    old, new = _component(kind, old_name), _component(kind, new_name)
    if new and new is old:
        return set()
    # Two methods may both have a `strength`, but a value for one says nothing of the other.
    if kind == "method":
        return options
    former = options & {"data.path"}
    if new is None:  # nothing else is dropped, and what the plug-in lacks is refused later
        return former
    known = {f"{section}.{name.lower()}" for name in new.Config.model_fields}
    known -= _NOT_FOR_EVERY_COMPONENT.difference(getattr(new, "reads", ()))
    return former | (options - known)


def _component(kind: str, name: Any) -> Any:
    """Look a component up, or return None if this process does not have it."""
    import_module("stabgap.resolve.catalog")  # this loads torch, which few specs need here
    with suppress(SpecError):
        return registry.find(kind, str(name)).component
    return None


def _nearest(key: str, settings: FlatSpec) -> str:
    if f"{{{key}}}" in str(settings.get("command")):
        return f"did you mean arguments.{key}?"
    for section, model in SECTIONS.items():
        if key in model.model_fields:
            return f"did you mean {section}.{key}?"
    if key == "extends":
        return "`extends` stands only at the top of a spec's text."
    known = [*_TOP_KEYS, "variants", "sweep", "tuning", "extends"]
    return suggest(key.partition(".")[0], known)


def tidy_keys(mapping: Mapping[str, Any], field: str) -> dict[str, Any]:
    """Respell a mapping's keys as fields are spelt. `field` says where the mapping stands."""
    tidy: dict[str, Any] = {}
    for typed, value in mapping.items():
        key = str(typed).strip().lower().replace("-", "_").replace(" ", "_")
        has_seed_field = field.partition(".")[0] in (*SECTIONS, "tuning", "arguments")
        key = "seeds" if key == "seed" and not has_seed_field else key
        if key in tidy:
            raise SpecError(f"{field}.{key}".lstrip("."), "this key is repeated; keep one.")
        tidy[key] = value
    return tidy


def as_mapping(value: Any, field: str) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise SpecError(field, f"{as_text(value)[:60]} is not a mapping; write {{key: value}}.")
    return value or {}
