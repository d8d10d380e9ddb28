"""`stabgap sync` with each real library, on local files, and the values read back."""

import copy
import json
import shutil
import struct
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest

from results.written import HOSTILE
from run_folders.commands import Site, events_of, write_events
from support.processes import BIN, clean_environment
from support.runs import Gate

pytestmark = pytest.mark.slow
QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
QUIET |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
STORED = Path(__file__).parents[1] / "run_folders/format-1"
_BLOCK = 32768


def from_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (run,) = folder.glob("board/*/*")
    events = EventAccumulator(str(run), {"scalars": 0}).Reload()
    (text,) = events.Tensors("settings/text_summary")
    series = {t: [(e.step, e.value) for e in events.Scalars(t)] for t in events.Tags()["scalars"]}
    return series, json.loads(text.tensor_proto.string_val[0])


def from_mlflow(folder):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{folder}/mlflow.db")
    (run,) = client.search_runs([found.experiment_id for found in client.search_experiments()])
    assert run.info.status == "FINISHED"
    histories = {n: client.get_metric_history(run.info.run_id, n) for n in run.data.metrics}
    return {
        n: [(m.step, m.value) for m in points] for n, points in histories.items()
    }, run.data.params


def records(file):
    """An offline run is a LevelDB log of protocol buffers, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (room := -at % _BLOCK) and room < 7:
            at += room
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # whole, or a last piece
            yield Record.FromString(pieces)
            pieces = b""


def from_wandb(folder):
    def values(items):
        return {i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items}

    series, settings = defaultdict(list), {}
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        for record in records(file):
            settings |= values(record.run.config.update)
            for name, value in (row := values(record.history.item)).items():
                series[name].append((row["update"], value))
    return series, settings


@pytest.fixture
def tracker_env(tmp_path, monkeypatch):
    env = QUIET | {f"WANDB{name}_DIR": str(tmp_path) for name in ("", "_CONFIG", "_DATA", "_CACHE")}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    return env


def place(tracker, folder):
    uri = f"sqlite:///{folder}/mlflow.db"
    return {"tensorboard": str(folder / "board"), "mlflow": uri, "wandb": "lab"}[tracker]


@pytest.mark.parametrize("read", [from_tensorboard, from_mlflow, from_wandb])
def test_two_at_once_double_nothing_and_rolled_back_points_go(read, tracker_env, tmp_path):
    tracker = read.__name__.removeprefix("from_")
    folder = shutil.copytree(STORED / "default-seed0", tmp_path / "run")
    events = events_of(folder)
    # The run as it was before its second attempt, which scores task 2's last epoch otherwise.
    resumed = max(n for n, event in enumerate(events) if event["kind"] == "started")
    lost = copy.deepcopy(next(e for e in events[resumed:] if e["kind"] == "evaluation"))
    for row in lost["data"]["metrics"]:
        row["acc"] = 0.987
    write_events(folder, [*events[: resumed - 1], lost | {"time": events[resumed - 1]["time"]}])
    words = ["sync", "1", tracker, "--to", place(tracker, tmp_path)]

    def check(site):
        heads = site.client.metrics(1).query("classifier == 'head'")[["step", "acc"]]
        assert read(tmp_path)[0]["head/acc"] == [pytest.approx(tuple(row)) for row in heads.values]
        return list(heads["acc"])

    with Site(tmp_path / "home") as site:
        site.cli("import", folder, "--no-weights")
        env = clean_environment() | site.env | tracker_env
        both = [subprocess.Popen([BIN / "stabgap", *words], env=env) for _ in range(2)]
        assert [process.wait(300) for process in both] == [0, 0]
        if tracker == "mlflow":  # its reader expects a finished run
            assert "Copied 0 new points" in site.cli(*words)
        else:
            assert 0.987 in check(site)
        write_events(folder, events)
        site.cli("import", folder, "--no-weights")
        site.cli(*words)
        assert 0.987 not in check(site)
        assert "Copied 0 new points" in site.cli(*words)


@pytest.mark.parametrize("read", [from_tensorboard, from_mlflow, from_wandb])
def test_a_run_is_followed_and_a_second_copy_doubles_nothing(
    read, sqlite_service, tmp_path, tracker_env
):
    service, gate, tracker = sqlite_service, Gate(tmp_path), read.__name__.removeprefix("from_")
    gate.spec |= {"name": HOSTILE, "variants": {"../a b": {}}, "evaluation.metrics": ["ece"]}
    gate.spec["evaluation.first_steps"] = "auto"
    options = {"env": service.env | tracker_env, "cwd": tmp_path}
    try:
        run, _ = gate.hold(service)
        words = ["sync", str(service.client.run(run)["experiment_id"]), tracker]
        words += ["--to", place(tracker, tmp_path)]
        early = service.cli(*words, **options)
        assert early.returncode == 0 and "Copied 0 " not in early.stdout, early.stderr
        following = subprocess.Popen([BIN / "stabgap", *words, "--follow"], **options)
    finally:
        gate.open()
    assert following.wait(300) == 0
    assert "Copied 0 new points" in service.cli(*words, **options).stdout

    series, settings = read(tmp_path)
    heads = service.client.metrics(run).query("classifier == 'head'")
    errors = service.client.scalars(run).query("classifier == 'nmc' and name == 'ece'")
    parts = service.client.drop_parts(run).query("part == 'competition'")
    for name, rows in {
        "head/acc": heads.query("cadence == 'epoch'")[["step", "acc"]],
        "nmc/ece": errors.query("cadence == 'epoch'")[["step", "value"]],
        "drop.repair.step/competition": parts.query("cadence == 'step'")[["step", "value"]],
    }.items():
        assert len(rows) and series[name] == [pytest.approx(tuple(row)) for row in rows.values]
    assert (settings["method.name"], settings["variant"]) == ("gated", "../a b")
