"""What an output folder's earlier runs bind, when a plug-in is edited between two commands."""

import json
import uuid

import pytest

import stabgap
from run_folders.commands import command, write_spec
from support.runs import tiny
from support.tiny_runs import messages

PLUGIN = """
import stabgap
from stabgap.methods.finetune import Finetune

@stabgap.register("{name}")
class Edited(Finetune):
    class Config(Finetune.Config):
        {option}

    def end_task(self, task):
        assert task.number != {fails_in}
"""


@pytest.fixture
def train(tmp_path):
    name, file = f"edited{uuid.uuid4().hex}", tmp_path / "edited.py"
    spec = write_spec(tmp_path, tiny("scenario.tasks=2", "training.epochs=1", method=name))

    def train(option, *, fails_in=None, out="runs", status=0):
        file.write_text(PLUGIN.format(name=name, option=option, fails_in=fails_in))
        env = {"STABGAP_PLUGINS": str(file)}
        return command("train", spec, "--out", tmp_path / out, env=env, status=status)

    return train


def header_in(out):
    return json.loads((out / "default-seed0" / "stabgap-run.json").read_text())


@pytest.mark.parametrize("mended", ["rate: float = 2", "strength: float = 1"])
def test_a_run_that_saved_nothing_starts_as_the_mended_plugin_would(train, tmp_path, mended):
    train("rate: float = 1", fails_in=1, status=1)
    assert "Task 2 ended" in train(mended)
    train(mended, out="fresh")
    again, fresh = header_in(tmp_path / "runs"), header_in(tmp_path / "fresh")
    assert (again["spec"], again["experiment"]) == (fresh["spec"], fresh["experiment"])


def test_a_renamed_option_is_refused_as_edited_code(train):
    train("rate: float = 1")
    assert "edited.py, or a file that it imports" in train("strength: float = 1", status=1)


def test_train_in_python_names_the_settings_that_a_variant_keeps(tmp_path):
    spec = tiny("scenario.tasks=2", "training.epochs=1")
    list(stabgap.train(spec, out=tmp_path))
    header = header_in(tmp_path)
    header["spec"]["training"]["momentum"] = 0.5  # as if an earlier release's default
    (tmp_path / "default-seed0" / "stabgap-run.json").write_text(json.dumps(header))
    found = messages(stabgap.train(spec | {"seeds": [1]}, out=tmp_path))
    assert "training.momentum is 0.5 there" in found[0]
