"""A plug-in that is edited while the process that loaded it lives on."""

import os
import sys
import time

import pytest

import stabgap
from stabgap import registry
from stabgap.resolve import plugins
from stabgap.resolve.catalog import load_plugins
from stabgap.resolve.plugins import Sources
from stabgap.training.first_task_cache import first_task_key
from support.inputs import QUICK, refusal, tables
from support.tiny_runs import Run

PLUGIN = """
import numpy
import stabgap
{top}

@stabgap.register("{name}")
class Scaled(stabgap.Method):
    @staticmethod
    def factor():
        {inside}
        return {value}

    def loss(self, batch, out):
        return super().loss(batch, out) | {{"factor": out.logits.new_tensor(self.factor())}}
"""
WAYS = {
    "import": ("import lab_values", "", "lab_values.FACTOR"),
    "from": ("from lab_values import FACTOR", "", "FACTOR"),
    "in a function": ("", "import lab_values", "lab_values.FACTOR"),
    "through another": ("from lab_between import FACTOR", "", "FACTOR"),
    "from a package": ("from lab import values", "", "values.FACTOR"),
    "relative": ("from lab.relative import values", "", "values.FACTOR"),
}


@pytest.fixture(autouse=True)
def lab(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_entries", {k: dict(v) for k, v in registry._entries.items()})
    monkeypatch.setattr(plugins, "_sources", Sources())
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "lab").mkdir()
    save(tmp_path / "lab/__init__.py", "")
    save(tmp_path / "lab/relative.py", "from . import values")
    save(tmp_path / "lab_between.py", "from lab_values import FACTOR")
    set_factor(tmp_path, 1)
    yield tmp_path
    for name in [name for name in sys.modules if name == "lab" or name[:4] in ("lab_", "lab.")]:
        del sys.modules[name]


def save(file, text):
    """With one time for every version, which is the worst case for Python's bytecode cache."""
    file.write_text(text)
    os.utime(file, (1e9, 1e9))
    return str(file)


def set_factor(lab, factor):
    for name in ("lab_values.py", "lab/values.py"):
        save(lab / name, f"FACTOR = {factor}")


def plugin(lab, way="import", name="scaled"):
    top, inside, value = WAYS[way]
    return save(lab / f"lab_{name}.py", PLUGIN.format(**locals()))


def loaded(*files, name="scaled"):
    assert load_plugins(files) == []
    entry = registry.find("method", name)
    return entry.component.factor(), entry.digest


@pytest.mark.parametrize("as_module", [False, True], ids=["file", "module"])
@pytest.mark.parametrize("way", WAYS)
def test_an_edited_helper_gives_new_code_and_a_new_hash(lab, way, as_module):
    file = plugin(lab, way)
    name = "lab_scaled" if as_module else file
    first = loaded(name)
    set_factor(lab, 2)
    second = loaded(name)
    assert (first[0], second[0]) == (1, 2)
    assert first[1] != second[1]
    set_factor(lab, 1)
    assert loaded(name) == first


@pytest.mark.parametrize("where", ["top", "inside"])
def test_a_module_that_importlib_loaded_follows_its_edits(lab, where):
    lines = {"top": "", "inside": ""}
    lines[where] = "import importlib; values = importlib.import_module('lab_values')"
    file = save(lab / "lab_scaled.py", PLUGIN.format(name="scaled", value="values.FACTOR", **lines))
    assert loaded(file)[0] == 1
    (lab / "lab_values.py").write_text("FACTOR = 2")
    os.utime(lab / "lab_values.py", (time.time(), time.time()))  # finer than the kernel's stamp
    assert loaded(file)[0] == 2
    current = registry.find("method", "scaled").component
    loaded(file)
    assert registry.find("method", "scaled").component is current


def test_the_next_run_trains_with_the_new_code(lab, monkeypatch):
    monkeypatch.setenv("STABGAP_PLUGINS", plugin(lab))
    spec = QUICK | {"data": {"name": "digits", "train_per_class": 4}, "method": "scaled"}
    hashes = set()
    for factor in (1, 2):
        set_factor(lab, factor)
        events = list(stabgap.train(spec | {"scenario.tasks": 1}, device="cpu"))
        assert {r["value"] for r in tables(events)["losses"] if r["term"] == "factor"} == {factor}
        hashes.add(events[0].data["plugins"]["method scaled"])
    assert len(hashes) == 2


def test_a_first_task_is_not_shared_across_an_edit(lab):
    file = plugin(lab)
    shares = "    first_task_depends_on = classmethod(lambda cls, spec: {})\n"
    save(lab / "lab_scaled.py", (lab / "lab_scaled.py").read_text() + shares)

    def key():
        loaded(file)
        run = Run("scaled")
        return first_task_key(run)

    first = key()
    assert first is not None and key() == first
    set_factor(lab, 2)
    assert key() not in (first, None)


def test_only_what_was_edited_or_imports_it_is_loaded_again(lab):
    files = plugin(lab), plugin(lab, "from a package", "other")
    loaded(*files)
    kept = [sys.modules["numpy"], sys.modules["lab"], registry.find("method", "other")]
    save(lab / "lab_values.py", "FACTOR = 2")
    assert loaded(*files)[0] == 2
    assert kept == [sys.modules["numpy"], sys.modules["lab"], registry.find("method", "other")]


def test_a_library_installed_beside_the_users_files_is_never_loaded_again(lab):
    (lab / "lab-1.0.dist-info").mkdir()
    save(lab / "lab-1.0.dist-info/RECORD", "lab/__init__.py,,\nlab/values.py,,\n")
    files = plugin(lab), plugin(lab, "from a package", "other")
    loaded(*files)
    library = sys.modules["lab.values"]
    set_factor(lab, 2)
    assert loaded(*files)[0] == 2
    assert sys.modules["lab.values"] is library


def test_plug_ins_that_share_a_helper_both_follow_it(lab):
    files = plugin(lab), plugin(lab, "from", "other")
    first = loaded(*files, name="other")
    set_factor(lab, 2)
    second = loaded(*files, name="other")
    assert (loaded(*files)[0], second[0]) == (2, 2)
    assert first[1] != second[1]


def test_a_class_may_be_renamed_and_a_dropped_name_goes(lab):
    file = plugin(lab)
    loaded(file)
    source = (lab / "lab_scaled.py").read_text()
    save(lab / "lab_scaled.py", source.replace("Scaled", "Renamed"))
    loaded(file)
    assert registry.find("method", "scaled").component.__name__ == "Renamed"
    save(lab / "lab_scaled.py", source.replace('"scaled"', '"other"'))
    assert loaded(file, name="other")[0] == 1
    assert "no method named 'scaled'" in refusal("{data: digits, method: scaled}")[1]


@pytest.mark.parametrize("broken", ["def (", "FACTRO = 2"])
def test_a_broken_edit_never_leaves_the_old_code_running_and_its_mend_loads(lab, broken):
    file = plugin(lab, "from")
    loaded(file)
    save(lab / "lab_values.py", broken)
    for _ in range(2):
        (failure,) = load_plugins([file])
        assert "lab_scaled.py failed to load" in failure
        assert "no method named 'scaled'" in refusal("{data: digits, method: scaled}")[1]
    save(lab / "lab_values.py", "FACTOR = 33")
    assert loaded(file)[0] == 33


def test_a_helper_that_was_missing_at_first_is_followed_too(lab):
    file = plugin(lab)
    (lab / "lab_values.py").unlink()
    assert "No module named 'lab_values'" in load_plugins([file])[0]
    for factor in (2, 3):
        set_factor(lab, factor)
        assert loaded(file)[0] == factor


def test_a_helper_that_is_saved_during_the_load_is_loaded_again(lab):
    edits_itself = (
        "import pathlib, time\nFACTOR = 1\ntime.sleep(0.02)\n"
        "pathlib.Path(__file__).write_text('FACTOR = 2')"
    )
    save(lab / "lab_values.py", edits_itself)
    file = plugin(lab)
    assert [loaded(file)[0], loaded(file)[0]] == [1, 2]
