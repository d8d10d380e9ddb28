"""Deterministic runs and their analyses repeat exactly."""

import pytest

from support.pretend_cuda import has_shim
from support.tiny_runs import METHODS, events, rows, tables

SETTINGS = {
    "training.deterministic": True,
    "data.augment": "resized_crop",
    "scenario.stop_after_task": 2,
    "data.train_per_class": 10,
    "data.test_per_class": 2,
    "training.epochs": 1,
}


# A pretended card has no kernels that could differ, and tests/methods repeats each on the CPU.
@pytest.mark.parametrize("method", ["podnet", "l2p", "derpp"] if has_shim() else METHODS)
def test_a_method_repeats(device, method):
    first, second = (tables(events(method, SETTINGS, device=device)) for _ in range(2))
    assert first["metrics" if method == "simplecil" else "losses"] and first == second


@pytest.mark.parametrize("method", ["finetune"] if has_shim() else ["finetune", "aanet", "der"])
@pytest.mark.parametrize("recipe", ["cached", "paper"])
def test_the_analyses_repeat(device, method, recipe):
    options = {"analysis_options.probe_recipe": recipe, "analysis_options.probe_epochs": 2}
    settings = SETTINGS | options | {"analysis": ["probe", "cka"]}
    first, second = (events(method, settings, device=device) for _ in range(2))
    for table in ("probes", "cka"):
        assert rows(first, table) and rows(first, table) == rows(second, table)
