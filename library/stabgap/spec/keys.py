"""A spec's keys: spelt as people type them, dotted or nested, and one set over another."""

import json
from collections.abc import Mapping
from typing import Any

from stabgap.errors import SpecError, suggest
from stabgap.spec.parse import Document
from stabgap.spec.sections import SECTIONS, RunSpec

_BARE_NAME = {"data": "name", "scenario": "name", "method": "name", "model": "backbone"}
Settings = dict[str, Any]
"""Dotted keys, such as `training.lr`, to their values."""


def without_tuning(document: Document) -> tuple[Document, Document]:
    """The rest, and what it states of `tuning`, which is the experiment's and no run's."""
    top = tidy_keys(document, "")
    stated = tidy_keys(as_mapping(top.pop("tuning", None), "tuning"), "tuning")
    dotted = [key for key in top if key.startswith("tuning.")]
    return top, stated | {key.removeprefix("tuning."): top.pop(key) for key in dotted}


def nest(settings: Settings) -> Document:
    document: Document = {}
    for key, value in settings.items():
        section, dot, name = key.partition(".")
        if dot:
            document.setdefault(section, {})[name] = value
        else:
            document[key] = value
    return document


def flatten(document: Document) -> Settings:
    return overridden({}, document)


def as_text(value: Any) -> str:
    """A value as labels and `run_params` show it."""
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def overridden(base: Settings, changes: Mapping[str, Any]) -> Settings:
    replaced = tuple(f"{key}." for key in changes if key in SECTIONS)
    settings = {key: value for key, value in base.items() if not key.startswith(replaced)}
    # Sections first, so that a dotted key beside its section wins.
    for key, value in sorted(changes.items(), key=lambda change: "." in change[0]):
        section, dot, _ = key.partition(".")
        if section not in RunSpec.model_fields or (dot and section not in SECTIONS):
            raise SpecError(key, f"unknown key; {_nearest(key)}")
        if key not in SECTIONS:
            settings[key] = value
            continue
        if isinstance(value, str) and key in _BARE_NAME:
            value = {_BARE_NAME[key]: value}
        settings |= {f"{key}.{k}": v for k, v in tidy_keys(as_mapping(value, key), key).items()}
    return settings


def _nearest(key: str) -> str:
    for section, model in SECTIONS.items():
        if key in model.model_fields:
            return f"did you mean {section}.{key}?"
    return suggest(key.partition(".")[0], [*RunSpec.model_fields, "variants", "sweep", "tuning"])


def tidy_keys(mapping: Mapping[str, Any], field: str) -> dict[str, Any]:
    """The keys as fields are spelt. `field` says where the mapping stands."""
    tidy: dict[str, Any] = {}
    for typed, value in mapping.items():
        key = str(typed).strip().lower().replace("-", "_").replace(" ", "_")
        has_own_seed = field.partition(".")[0] in (*SECTIONS, "tuning")
        key = "seeds" if key == "seed" and not has_own_seed else key
        if key in tidy:
            raise SpecError(f"{field}.{key}".lstrip("."), "this key is repeated; keep one.")
        tidy[key] = value
    return tidy


def as_mapping(value: Any, field: str) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise SpecError(field, f"{as_text(value)[:60]} is not a mapping; write {{key: value}}.")
    return value or {}
