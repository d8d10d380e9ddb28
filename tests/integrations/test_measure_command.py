"""`stabgap measure` as a user types it."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from stabgap.runs.folder import read
from support.processes import BIN

pytestmark = pytest.mark.slow
STAND_INS = Path(__file__).parent / "stand_ins"
MAIN = [sys.executable, "-B", "main.py"]


def start(stand_in, out, *words):
    return subprocess.Popen(
        [BIN / "stabgap", "measure", "--out", out, *words],
        cwd=STAND_INS / stand_in,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def statuses(out):
    return {folder.name: read(folder).state.status for folder in out.iterdir()}


def test_each_seed_has_a_folder_and_the_exit_status_is_the_commands(tmp_path):
    words = ["--seed", "1", "2", "--method", "replay", "replay", "crashing"]
    process = start("pycil", tmp_path, "--task-ends", "--", *MAIN, *words)
    output, errors = process.communicate()
    assert process.returncode == 7
    assert "stabgap" not in output
    assert "exited with status 7 after 1 of 3 tasks" in errors
    finished = ["replay-seed1", "replay-seed2", "replay-2-seed1", "replay-2-seed2"]
    assert statuses(tmp_path) == dict.fromkeys(finished, "succeeded") | {"crashing-seed1": "failed"}
    assert '"task_end":false' not in (tmp_path / "replay-seed1/events.jsonl").read_text()


def test_ctrl_c_ends_it_as_it_ends_the_command(tmp_path):
    out = tmp_path / "runs"
    process = start("pycil", out, "--", *MAIN, "--wait-for", tmp_path / "never")
    assert "waiting\n" in process.stdout
    os.killpg(process.pid, signal.SIGINT)
    _, errors = process.communicate()
    assert process.returncode == -signal.SIGINT
    assert errors.count("KeyboardInterrupt") == 1
    assert statuses(out) == {"replay-seed1993": "incomplete"}
    assert read(out / "replay-seed1993").tasks_ended == 1


def test_training_goes_on_when_stabgap_is_killed(tmp_path):
    process = start("pycil", tmp_path / "runs", "--", *MAIN, "--wait-for", tmp_path / "go")
    assert "waiting\n" in process.stdout
    process.kill()
    process.wait()
    (tmp_path / "go").touch()
    assert re.search(r"top1 54.76\nstate \w+", process.stdout.read())
    assert process.communicate()[1] == ""


def test_an_unknown_code_base_is_told_so_and_the_manuals_adapter_teaches_it(tmp_path):
    unknown = start("lab", tmp_path / "none", "--", "env", *MAIN)
    manual = (Path(__file__).parents[2] / "docs/measure.md").read_text()
    (tmp_path / "lab.py").write_text(re.search(r"```python\n(.*?)```", manual, re.S)[1])
    taught = start("lab", tmp_path / "runs", "--adapter", tmp_path / "lab.py", "--", *MAIN)
    (alone, refusal), (output, _) = unknown.communicate(), taught.communicate()
    assert (unknown.returncode, taught.returncode, output) == (1, 0, alone)
    assert refusal.startswith("stabgap: the command is not being measured: it trains")
    history = read(tmp_path / "runs/ours-seed5")
    assert history.finished
    assert [row["name"] for row in history.attempts[0].classes] == ["oak", "elm", "ash", "yew"]
    scores = {row["classifier"]: 100 * row["acc_pooled"] for row in history.last_task_end}
    assert scores.keys() == {"head", "nmc", "nmc_oracle"}
    assert output.endswith(f"top1 {scores['head']:.2f}\n")
