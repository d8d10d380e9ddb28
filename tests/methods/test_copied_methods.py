"""A built-in method that is copied into a user's file behaves exactly as the built-in does."""

import inspect
import runpy
from pathlib import Path

import pytest

from stabgap import registry
from stabgap.resolve.runs import resolve_one
from support.tiny_runs import METHODS, Run, changed, history, tables, tiny, weights


def copy_of(method, folder):
    """The same source, as a plug-in, which takes the built-in's place."""
    source = Path(inspect.getfile(registry.find("method", method).component))
    (file := folder / "mine.py").write_text(source.read_text())
    runpy.run_path(str(file), run_name="mine")
    assert registry.find("method", method).file == file
    return registry.find("method", method).component


@pytest.mark.parametrize("method", METHODS)
def test_a_copy_has_the_same_spec_rows_weights_and_pauses(method, own_registry, tmp_path):
    spec, (built_in, states) = resolve_one(tiny(method)), history(method)
    copy = copy_of(method, tmp_path)
    assert resolve_one(tiny(method)).model_dump() == spec.model_dump()
    assert copy.first_task_depends_on(spec) == type(built_in.method).first_task_depends_on(spec)

    run, asked = Run(method), []
    run.wants_pause = lambda: asked.append(run.place.step)
    run.through(3)
    assert type(run.method) is copy
    assert tables(run.events) == tables(built_in.events)
    assert weights(run.method).keys() == states[3, "end"].keys()
    assert not changed(weights(run.method), states[3, "end"])
    # It is offered a pause inside its epochs, if it trains at all.
    assert bool(asked) == bool(run.place.step)


@pytest.mark.parametrize(("method", "reads"), [("finetune", False), ("podnet", True)])
def test_a_copy_that_saves_memory_keeps_the_same_maps(method, reads, own_registry, tmp_path):
    kept = set()
    copy = copy_of(method, tmp_path)
    copy.after_backward = lambda self, batch, out: kept.add(bool(out.maps))
    Run(method, {"training.activation_checkpointing": True}).through(1)
    assert kept == {reads}
