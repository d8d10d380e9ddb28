"""Measuring stand-ins of PyCIL and Mammoth, each through all its methods in one process."""

import ast
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest

from stabgap.errors import SpecError, StabgapError
from stabgap.integrations.forks import CommandError, MeasuredRun, check_evaluation, measure
from stabgap.integrations.forks.inside.stabgap_inside import wire
from stabgap.integrations.forks.plan import INSIDE
from stabgap.runs.folder import RunFolder
from stabgap.spec.schema import Evaluation

STAND_INS = Path(__file__).parent / "stand_ins"
PYTHON = [sys.executable, "-B"]
ALL = {"head", "nmc", "nmc_oracle"}
SOUND = [
    "replay",
    "rotations",
    "student",
    "prompts",
    "prototypes",
    "refitted",
    "restless",
    "fading",
]
MAMMOTH = ["er", "sgd", "domains", "columns", "means", "joint"]
SMALL_STEPS = Evaluation(step_test_per_class=4, step_train_per_class=3)


@dataclass
class Measured:
    run: MeasuredRun
    events: list = field(default_factory=list)
    printed: str = ""

    def rows(self, table="metrics", **wanted):
        rows = [row for event in self.events for row in event.data.get(table, ())]
        return [row for row in rows if wanted.items() <= row.items()]

    def figures(self, name):
        return [float(text) for text in re.findall(rf"^{name} (.*)", self.printed, re.M)]

    def scored(self, **wanted):
        return {row["classifier"] for row in self.rows(**wanted)}

    @property
    def warnings(self):
        return " ".join(event.data["message"] for event in self.events if event.kind == "log")


def with_and_without(name, *arguments):
    """Return the output alone, the output when measured, and each method's run."""
    command, folder, runs = [*PYTHON, "main.py", *arguments], STAND_INS / name, {}
    env = os.environ | {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
    joined = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=folder, env=env, **joined) as alone:
        with tempfile.TemporaryFile("w+") as file:
            options = {"cwd": folder, "env": env, "output": file.fileno()}
            for item in measure(command, evaluation=SMALL_STEPS, **options):
                if isinstance(item, MeasuredRun):
                    current = runs.setdefault(item.variant, Measured(item))
                else:
                    current.events.append(item)
            file.seek(0)
            output = file.read()
        for printed in re.split("^run ", output, flags=re.M)[1:]:
            runs[printed.split()[0]].printed = printed
        return alone.stdout.read(), output, runs


@pytest.fixture(scope="module")
def pycil():
    return with_and_without("pycil", "--method", *SOUND, "corrected", "boastful")


@pytest.fixture(scope="module")
def mammoth():
    return with_and_without("mammoth", "--seed", "4", "--model", *MAMMOTH)


@pytest.fixture
def runs(pycil, mammoth):
    return pycil[2] | mammoth[2]


def test_training_and_output_are_unchanged(pycil, mammoth):
    """The output has each epoch's loss, and a hash of the weights and the random state."""
    for alone, measured, runs in (pycil, mammoth):
        assert alone.count("state ") == len(runs)
        assert measured == alone


@pytest.mark.parametrize("method", SOUND + MAMMOTH)
def test_the_head_at_a_tasks_end_is_the_printed_figure(runs, method, tmp_path):
    measured, column = runs[method], "acc" if method in MAMMOTH else "acc_pooled"
    ends = measured.rows(classifier="head", cadence="epoch", task_end=True)
    assert [round(100 * row[column], 2) for row in ends] == measured.figures("top1")
    spec = measured.run.spec
    with RunFolder.create(tmp_path, name="n", variant=method, seed=0, spec=spec) as folder:
        for event in measured.events:
            folder.append(event)
    assert (folder.history.finished, folder.history.tasks_ended) == (True, 3)


@pytest.mark.parametrize("method", ["replay", "student", "er", "domains"])
def test_losses_are_those_of_the_networks_own_updates(runs, method):
    printed = runs[method].figures("loss")
    if method == "student":
        printed = [loss for n, loss in enumerate(printed) if n % 4 < 2]
    rows = runs[method].rows("losses")
    assert [(row["task"], row["epoch"]) for row in rows] == [
        (t, e) for t in (1, 2, 3) for e in (1, 2)
    ]
    assert [row["value"] for row in rows] == pytest.approx(printed, abs=1e-5)


@pytest.mark.parametrize("method", ["replay", "student", "rotations"])
def test_epochs_and_updates_follow_the_default_schedule(runs, method):
    """The tasks have 4, 5 and 6 updates in an epoch."""
    measured = runs[method]
    epochs = measured.rows(classifier="head", cadence="epoch")
    assert [(row["epoch"], row["step"], row["task_end"]) for row in epochs[:4]] == [
        (1, 4, False), (2, 8, True), (1, 13, False), (2, 18, True)
    ]  # fmt: skip
    for classifier in ALL:
        steps = measured.rows(classifier=classifier, cadence="step", task=2)
        assert [row["step"] - 8 for row in steps] == [1, 2, 3, 4, 5, 6, 8, 10]
    assert {row["task"] for row in measured.rows("switches", cadence="step")} == {2, 3}
    assert {row["part"] for row in measured.rows("drop_parts")} == {
        "head",
        "competition",
        "features",
    }


def test_a_run_has_its_settings_and_its_classes_by_name(runs):
    replay, er = runs["replay"], runs["er"]
    assert (replay.run.seed, er.run.seed) == (1993, 4)
    settings = {"model_name": "replay", "dataset": "fruit", "tasks": 3, "epochs": 2, "lr": 0.1}
    assert replay.run.spec["method"] == {"name": "PyCIL/replay", "settings": settings}
    assert er.run.spec["method"]["settings"] == {"model": "er", "lr": 0.1, "n_epochs": 2}
    fruit = np.array(["apple", "banana", "cherry", "date", "elder", "fig"])
    names = fruit[np.random.RandomState(1993).permutation(6)].tolist()
    assert replay.rows("classes") == [
        {"task": n // 2 + 1, "name": name, "train_images": 16, "test_images": 7}
        for n, name in enumerate(names)
    ]
    assert [
        row["class_name"] for row in replay.rows("class_metrics", task=3, classifier="head")
    ] == names
    assert [row["name"] for row in er.rows("classes", task=2)] == ["cat", "dog"]
    assert [runs[name].run.spec["scenario"]["name"] for name in ("domains", "columns")] == [
        "domain",
        "task",
    ]


def test_scores_are_seen_although_the_predictor_returns_only_its_best(runs):
    for method in ("replay", "rotations"):
        (last,) = runs[method].rows(classifier="head", cadence="epoch", task=3, task_end=True)
        assert last["acc_task_aware"] > last["acc"]


@pytest.mark.parametrize(
    ("method", "mid_task", "at_the_end", "said"),
    [
        ("replay", ALL, ALL, ""),
        ("er", ALL, ALL, ""),
        ("domains", ALL, ALL, ""),
        ("prompts", {"head"}, {"head"}, "the features cannot be read: AttributeError"),
        ("fading", {"head"}, {"head"}, "cannot use the features: test's features hold NaN"),
        ("refitted", ALL - {"head"}, ALL, "trains one head and predicts with another"),
        ("means", ALL - {"head"}, ALL, "no usable predictor: AttributeError"),
        ("prototypes", set(), ALL, "task ends only: no optimiser trained"),
        ("joint", set(), ALL, "task ends only: no optimiser trained"),
    ],
)
def test_what_cannot_be_measured_is_left_out_and_said(runs, method, mid_task, at_the_end, said):
    measured = runs[method]
    assert measured.scored(task=3, task_end=False) == mid_task
    assert measured.scored(task=3, task_end=True) == at_the_end
    assert said in measured.warnings
    assert bool(said) == bool(measured.warnings)
    if said and method != "fading":
        assert measured.events[0].data["data_notes"] == [measured.warnings]


def test_a_head_that_is_scored_at_task_ends_alone_has_no_minima(runs):
    for method in ("refitted", "means"):
        ends = runs[method].rows(cadence="epoch", task=3, task_end=True)
        assert {row["classifier"] for row in ends if row["min_acc"] is not None} == ALL - {"head"}


@pytest.mark.parametrize(
    ("method", "reason"),
    [("corrected", "does not grade the predictions of _eval_cnn"), ("boastful", "is 93.86, but")],
)
def test_a_figure_of_another_predictor_stops_the_measuring_alone(runs, method, reason):
    measured = runs[method]
    assert measured.events[-1].kind == "failed"
    assert reason in measured.events[-1].data["reason"]
    assert measured.rows(task_end=True) == []
    assert len(measured.figures("top1")) == 3


def test_the_oracle_of_a_network_that_never_changes_is_as_worked_out_here(runs):
    """`prototypes` leaves its backbone as it was made."""
    import runpy

    import torch
    import torch.nn.functional as F

    data = runpy.run_path(STAND_INS / "pycil/utils/data_manager.py")
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(1)
        network = runpy.run_path(STAND_INS / "pycil/utils/factory.py")["Network"]().eval()

        def features(split, count):
            images = [
                data["drawn"](name) + data["drawn"](f"{split}/{name}/{n}.png")
                for name in data["NAMES"]
                for n in range(count)
            ]
            return F.normalize(network.extract_vector(torch.stack(images))).view(6, count, -1)

        scores = features("test", 7) @ F.normalize(features("train", 16).mean(1)).T
    right = scores.argmax(2) == torch.arange(6)[:, None]
    whole, steps = runs["prototypes"].rows(classifier="nmc_oracle", task=3)[::-1]
    assert (whole["cadence"], steps["cadence"]) == ("epoch", "step")
    assert whole["acc_pooled"] == pytest.approx(right.double().mean().item())


def test_an_unknown_script_is_refused_before_it_starts(tmp_path):
    (tmp_path / "main.py").write_text("open('ran', 'w')")
    with pytest.raises(StabgapError, match=r"not started.*utils\.factory.*utils\.training"):
        list(measure([*PYTHON, "main.py"], evaluation=Evaluation(), cwd=tmp_path))
    assert not (tmp_path / "ran").exists()


def test_a_command_that_fails_or_makes_no_run_raises(tmp_path):
    with pytest.raises(StabgapError, match=r"nothing was measured.*utils\.factory"):
        list(measure(["true"], evaluation=Evaluation()))
    for command, status in ((["sh", "-c", "exit 3"], 3), ([str(tmp_path / "absent")], 127)):
        with pytest.raises(CommandError) as raised:
            list(measure(command, evaluation=Evaluation()))
        assert raised.value.status == status


def test_the_environments_own_sitecustomize_runs_and_torch_is_not_loaded_early(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.ran = True")
    code = "import sys; sys.exit(9 if sys.ran and not {'torch', 'numpy'} & {*sys.modules} else 1)"
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    with pytest.raises(CommandError, match="status 9"):
        list(measure([*PYTHON, "-c", code], evaluation=Evaluation(), env=env))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read the adapter"),
        ("class A(", "not valid Python"),
        ("class A: pass", "has no adapter"),
        ("class A: watches = 'train'", "write module:function"),
        ("class A: watches = '__main__:train'", "a module that the command imports"),
    ],
)
def test_a_bad_adapter_is_refused(tmp_path, text, message):
    if text:
        (tmp_path / "a.py").write_text(text)
    with pytest.raises(StabgapError, match=message):
        list(measure(["true"], evaluation=Evaluation(), adapter="a.py", cwd=tmp_path))


@pytest.mark.parametrize(
    "settings",
    [
        {"explain": True},
        {"split": "validation"},
        {"metrics": ["weight_norm"]},
        {"classifiers": ["sdc"]},
        {"classifiers": [{"name": "nmc", "layer": 1}]},
        {"classifiers": [{"name": "nmc", "weights": "ema"}]},
        {"classifiers": [{"name": "nmc", "fit_on": "memory"}]},
    ],
)
def test_what_needs_more_than_features_is_refused(settings):
    with pytest.raises(SpecError, match=f"evaluation.{next(iter(settings))}"):
        check_evaluation(Evaluation(**settings))


def test_arrays_cross_the_socket_whole():
    arrays = {"large": np.random.default_rng(0).random((700, 300)).T, "none": np.zeros((0, 0))}
    sender, receiver = socket.socketpair()
    with sender, receiver:
        thread = threading.Thread(target=wire.send, args=(sender, {"n": 1, "arrays": arrays}))
        thread.start()
        message = wire.receive(receiver)
        thread.join()
        sender.sendall(b"half")
        sender.close()
        with pytest.raises(EOFError):
            wire.receive(receiver)
    assert message["n"] == 1
    np.testing.assert_equal(message["arrays"], arrays)


def test_what_runs_inside_is_python_3_8_with_torch_and_numpy_alone():
    imported = set()
    for file in INSIDE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(), feature_version=(3, 8))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    assert imported - sys.stdlib_module_names == {"torch", "numpy"}
