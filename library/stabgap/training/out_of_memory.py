"""Saying what a run was doing when the GPU's memory ran out, and which setting would help."""

import traceback
from collections.abc import Mapping
from typing import Any

_OUTSIDE_UPDATES = {
    "stabgap.evaluation.classifiers": (
        "while it fitted a classifier",
        "leave out the classifiers with fit_on: seen or stored",
    ),
    "stabgap.evaluation.explainer": (
        "while it explained a fall",
        "set training.micro_batch_size, which also sizes that pass",
    ),
    "stabgap.training.analyses": ("in an analysis", "use smaller inputs or a smaller backbone"),
    "stabgap.evaluation": ("in an evaluation", "score fewer examples or layers"),
}
"""For modules in a traceback, what was being done and the advice. The first that matches counts."""


def cause_and_advice(error: BaseException, training: Mapping[str, Any]) -> tuple[str, str]:
    """Return two clauses on an out-of-memory error. `training` is that section of the spec."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for module, clauses in _OUTSIDE_UPDATES.items():
        if any(frame.f_globals.get("__name__", "").startswith(module) for frame in frames):
            return clauses
    if any(frame.f_code.co_name == "_train_epoch" for frame in frames):
        return (
            f"in an update with training.batch_size={training['batch_size']}",
            "lower that, or set training.micro_batch_size or training.activation_checkpointing",
        )
    return "before or between tasks", "use smaller inputs or a smaller backbone"
