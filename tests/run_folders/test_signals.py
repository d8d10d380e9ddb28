"""`stabgap train` under a scheduler's signals."""

import signal
import time

import pytest

from run_folders.commands import command, events_of, write_spec
from stabgap.resolve.catalog import require_plugins
from stabgap.training.job import notice_given
from stabgap_api.cli import signals
from support.runs import Gate, stored, undisturbed
from support.service import PLUGIN


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_a_signal_makes_a_checkpoint_from_which_the_run_resumes_exactly(
    open_site, tmp_path, monkeypatch, number
):
    require_plugins([str(PLUGIN)])
    gate, site, before = Gate(tmp_path), open_site("home"), signal.getsignal(number)
    gate.spec["training"]["checkpoint_seconds"] = 3600
    words = ("train", write_spec(tmp_path, gate.spec), "--out", tmp_path / "runs")

    def at_the_gate():
        if gate.file.exists() and gate.file.with_suffix(".pid").exists():
            gate.open()
            signal.raise_signal(number)

    monkeypatch.setattr("stabgap.heartbeat.beat", at_the_gate)
    assert "the same command resumes" in command(*words, status=128 + number)
    last = events_of(tmp_path / "runs/default-seed0")[-1]["data"]
    assert (last["kind"], last["task"], last["epoch"]) == ("checkpoint", 2, 3)
    assert signal.getsignal(number) == before and not notice_given()

    assert "Resumed from" in command(*words)
    assert stored(site, site.imported(tmp_path / "runs")["run_id"]) == undisturbed(gate.spec)


def test_sigterm_does_not_wait_long_for_a_checkpoint(monkeypatch):
    monkeypatch.setattr(signals, "_TERM_SECONDS", 1)
    with pytest.raises(SystemExit) as ended, signals.StopSignals():
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGUSR1)
        time.sleep(60)
    assert ended.value.code == 128 + signal.SIGTERM
