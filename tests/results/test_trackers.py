"""`stabgap sync` with each real library, on local files, and the values read back."""

import json
import struct
import subprocess
from collections import defaultdict

import pytest

from results.written import HOSTILE
from support.processes import BIN
from support.runs import Gate

pytestmark = pytest.mark.slow
QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
QUIET |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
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
    (run,) = client.search_runs([own.experiment_id for own in client.search_experiments()])
    assert run.info.status == "FINISHED"
    histories = {n: client.get_metric_history(run.info.run_id, n) for n in run.data.metrics}
    return {n: [(m.step, m.value) for m in own] for n, own in histories.items()}, run.data.params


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
        return {own.key or ".".join(own.nested_key): json.loads(own.value_json) for own in items}

    series, settings = defaultdict(list), {}
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        for record in records(file):
            settings |= values(record.run.config.update)
            for name, value in (row := values(record.history.item)).items():
                series[name].append((row["update"], value))
    return series, settings


@pytest.mark.parametrize("read", [from_tensorboard, from_mlflow, from_wandb])
def test_a_run_is_followed_and_a_second_copy_doubles_nothing(
    read, sqlite_service, tmp_path, monkeypatch
):
    service, gate, tracker = sqlite_service, Gate(tmp_path), read.__name__.removeprefix("from_")
    own = QUIET | {f"WANDB{name}_DIR": str(tmp_path) for name in ("", "_CONFIG", "_DATA", "_CACHE")}
    for name, value in own.items():
        monkeypatch.setenv(name, value)
    gate.spec |= {"name": HOSTILE, "variants": {"../a b": {}}, "evaluation.metrics": ["ece"]}
    place = {"tensorboard": "board", "mlflow": f"sqlite:///{tmp_path}/mlflow.db", "wandb": "lab"}
    options = {"env": service.env | own, "cwd": tmp_path}
    try:
        run, _ = gate.hold(service)
        words = ["sync", str(service.client.run(run)["experiment_id"]), tracker]
        words += ["--to", place[tracker]]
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
    for name, rows in {
        "head/acc": heads[["step", "acc"]],
        "nmc/ece": errors[["step", "value"]],
    }.items():
        assert len(rows) and series[name] == [pytest.approx(tuple(row)) for row in rows.values]
    assert (settings["method.name"], settings["variant"]) == ("gated", "../a b")
