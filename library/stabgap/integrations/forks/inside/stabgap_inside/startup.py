"""Waiting for a code base to import a function that an adapter watches."""

from __future__ import annotations

import functools
import importlib
import json
import os
import runpy
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import wire
from .hooks import after_import

folder = os.environ.get(wire.FOLDER_VARIABLE, "")
plan: dict[str, Any] = {}
"""The adapters, and what is to be measured when. `Plan` in stabgap's `plan.py` has its keys."""


def start() -> None:
    try:
        plan.update(json.loads(Path(folder, wire.PLAN).read_bytes()))
    except OSError:  # stabgap's process has ended, and this one outlived it
        return
    after_import("torch", _watch_optimizers)
    for entry in plan["adapters"]:
        after_import(entry["module"], functools.partial(_install, entry))


def tell_unrecognised(reason: str) -> None:
    """Tell stabgap's process, outside any run, why nothing is being measured."""
    with suppress(OSError), wire.connect(folder) as connection:
        wire.send(connection, {"kind": "unrecognised", "reason": reason})


def _watch_optimizers(_: Any) -> None:
    try:
        importlib.import_module(".updates", __package__).watch_optimizers()
    except Exception:
        tell_unrecognised(f"torch's optimisers cannot be watched: {traceback.format_exc()}")


def _install(entry: dict[str, Any], module: Any) -> None:
    *path, name = entry["function"].split(".")
    try:
        owner = functools.reduce(getattr, path, module)
        getattr(owner, name)
    except AttributeError:  # another code base has a module of the same name
        return
    try:
        if entry["built_in"]:
            names = vars(importlib.import_module("." + Path(entry["file"]).stem, __package__))
        else:
            names = runpy.run_path(entry["file"])
        adapter = names[entry["name"]]()
        adapter.wrap(owner, name, adapter.watch)
    except Exception:
        tell_unrecognised(f"its adapter could not be loaded: {traceback.format_exc()}")
