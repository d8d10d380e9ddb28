"""Background threads, and what a service that runs for months would pile up."""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import pytest
from sqlalchemy import func, select

import stabgap
from stabgap_api.server import serving
from stabgap_service import background, logs, tables
from stabgap_service.artifact_store import Janitor
from stabgap_service.background import Background
from stabgap_service.db.database import as_json
from stabgap_service.db.schema import open_database
from stabgap_service.settings import Settings
from stabgap_service.store import files, stream
from stabgap_workers.node import drop_old_logs, scratch_folder
from support.events import claim, send, submit
from support.processes import free_port, until
from support.runs import tiny


def test_work_that_fails_is_named_and_tried_again():
    threads, broken = Background(), [True]

    def work():
        if broken:
            raise OSError("no room")

    threads.repeat("sweeper", work, every=0.01)
    until(lambda: threads.down() == {"sweeper": "no room"})
    broken.clear()
    until(lambda: not threads.down())
    threads.stop()


def test_one_end_after_a_long_life_is_not_being_down(monkeypatch):
    monkeypatch.setattr(background, "_SETTLED_SECONDS", -1)
    threads, faults = Background(), []

    def work():
        faults.append(dict(threads._faults))
        raise OSError("the head died")

    threads.repeat("dispatcher", work)
    until(lambda: len(faults) > 1)
    threads.stop()
    assert not any(faults)


def test_health_says_that_the_supervisor_cannot_make_its_folder_and_it_goes_on(tmp_path):
    # No Ray is needed to see a dispatcher lead: it reports that this one is unreachable.
    settings = Settings(home=tmp_path, ray_address=f"127.0.0.1:{free_port()}")
    with tempfile.TemporaryDirectory(dir="/tmp") as short, pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", missing := f"{short}/gone")
        with serving(settings) as service, httpx.Client(trust_env=False) as http:
            until(lambda: http.get(f"{service.url}/healthz").status_code == 503, "bad health")
            cause = http.get(f"{service.url}/healthz").json()["down"]["dispatcher"]
            assert f"cannot make Ray's folder in {missing}" in cause
            assert http.get(f"{service.url}/readyz").json()["detail"] == cause
            Path(missing).mkdir()
            until(lambda: http.get(f"{service.url}/healthz").is_success, "good health")
            assert "unreachable" in http.get(f"{service.url}/readyz").text


def test_rays_folder_of_a_killed_service_is_removed_and_a_live_ones_is_kept(monkeypatch):
    script = (
        "import os; from stabgap_workers.node import scratch_folder\n"
        "with scratch_folder() as folder: print(folder, flush=True); os._exit(0)"
    )
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        monkeypatch.setattr(tempfile, "tempdir", short)
        with scratch_folder() as live:
            words, environment = [sys.executable, "-c", script], os.environ | {"TMPDIR": short}
            left = Path(subprocess.check_output(words, env=environment, text=True).strip())
            assert left.exists()
            with scratch_folder():
                assert live.exists() and not left.exists()


def test_the_logs_of_ended_workers_go_but_for_the_latest(tmp_path):
    (folder := tmp_path / "session_latest" / "logs").mkdir(parents=True)
    ended = [folder / f"worker-ab12-01000000-{2**30 + n}.err" for n in range(100)]
    live = [folder / f"python-core-worker-ab12_{os.getpid()}.log", folder / "raylet.out"]
    for age, file in enumerate(live + ended):
        file.touch()
        os.utime(file, (age, age))
    drop_old_logs(tmp_path)
    assert set(folder.iterdir()) == {*live, *ended[-40:]}


def test_the_log_is_rotated_under_a_process_that_has_it_open(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "LOG_BYTES", 10)
    with (file := tmp_path / "service.log").open("a", buffering=1) as writer:
        for line in ("the oldest line", "an older line", "new"):
            print(line, file=writer)
            logs.rotate(file)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {
        "service.log": "new\n",
        "service.log.1": "an older line\n",
    }


def test_a_busy_service_keeps_only_the_newest_shared_first_tasks(tmp_path):
    submit(database := open_database(Settings(home=tmp_path, shared_bytes=25)))
    (folder := Path(database.artifact_root, files.SHARED_FOLDER)).mkdir(parents=True)
    for age in range(5):
        (file := folder / f"{age}.safetensors").write_bytes(bytes(10))
        os.utime(file, (age, age))
    Janitor(database).tidy()
    assert sorted(file.stem for file in folder.iterdir()) == ["3", "4"]


def test_events_are_stored_small_and_come_back_whole(database):
    made = [(e.kind, e.data) for e in stabgap.train(tiny()) if e.kind == "evaluation"]
    send(database, claim(database, *submit(database)), made)
    event = tables.events.c
    with database.read() as conn:
        size = conn.scalar(
            select(func.sum(func.length(event.data))).where(event.kind == "evaluation")
        )
        assert [row["data"] for row in stream.after(conn, 1, 0, 99, ["evaluation"])] == [
            data for _, data in made
        ]
    assert size < len(as_json(made)) / 5


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")
@pytest.mark.parametrize("host", ["::", "[::]"])
def test_a_service_on_every_address_answers_at_the_one_that_it_gives(tmp_path, host):
    with serving(Settings(home=tmp_path), host, dispatch=False) as service:
        assert httpx.get(f"{service.url}/healthz", trust_env=False).is_success
