import json
import os
import pty
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest

from support.processes import BIN
from support.runs import Gate, tiny


@pytest.fixture
def cli(sqlite_service):
    def run(*words, status=0, **options):
        done = sqlite_service.cli(*words, **options)
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done.stderr if status else done.stdout

    return run


def test_a_spec_goes_from_submit_to_delete(cli, tmp_path):
    spec = tmp_path / "spec.json"
    spec.write_text(json.dumps(tiny(name="through the command line")))
    assert "Nothing was queued" in cli("submit", spec, "--dry-run")
    number = json.loads(cli("submit", spec, "--set", "training.epochs=2", "--json"))["id"]
    watched = cli("watch", number)
    assert "succeeded" in watched and "\x1b" not in watched
    assert "1 run to do" in cli("seeds", number, 0, 1)
    cli("watch", number)
    assert "through the command line" in cli("list")
    first = json.loads(cli("show", number, "--json"))["runs"][0]["id"]
    assert "epochs: 2" in cli("show", "--run", first)
    assert "Task 3 ended" in cli("logs", number)
    assert "Nothing to do" in cli("retry", number)
    cli("delete", number, "--yes")
    assert f"there is no experiment {number}" in cli("show", number, status=1)


def test_the_catalog_and_recipes_are_listed_and_a_recipe_can_be_submitted(cli):
    listed = cli("catalog")
    assert all(word in listed for word in ("lucir", "blurry", "cifar100", "resnet32", "knn", "ece"))
    assert "online-cifar100" in cli("recipes")
    assert "Nothing was queued" in cli("submit", "-", "--dry-run", input=cli("recipes", "demo"))


def test_commands_find_a_service_that_answers_but_still_loads_its_plug_ins(start_service, tmp_path):
    (plugin := tmp_path / "slow.py").write_text("import time\ntime.sleep(30)")
    service = start_service(plugins=plugin)
    assert service.cli("token", "--link").stdout == f"{service.url}/#token={service.token}\n"


def test_a_backup_of_a_running_service_opens_and_replaces_no_file(cli, sqlite_service, tmp_path):
    made = sqlite_service.client.submit(tiny("resources.cpus=99", name="backed up"))
    sqlite_service.client.cancel(made)
    cli("db", "backup", copy := tmp_path / "copy.db")
    assert "exists" in cli("db", "backup", copy, status=1)
    with closing(sqlite3.connect(copy)) as conn:
        assert (made["id"], "backed up") in conn.execute("SELECT id, name FROM experiments")


def test_run_exits_0_only_if_every_run_succeeded(cli):
    variants = {"good": {}, "bad": {"method": {"name": "lwf", "strength": 1e30}}}
    assert "diverged" in cli("run", "-", input=json.dumps(tiny(variants=variants)), status=1)
    assert json.loads(cli("run", "-", "--json", input=json.dumps(tiny())))["status"] == "succeeded"


@pytest.mark.slow
def test_a_running_service_analyses_an_imported_run_and_trains_none(sqlite_service, cli):
    stored = Path(__file__).parents[1] / "run_folders/format-1"
    finished, unfinished, _ = json.loads(cli("import", stored, "--json"))
    assert "probe: succeeded" in cli("analyze", "--run", finished["run_id"], "-a", "probe")
    assert sqlite_service.client.run(unfinished["run_id"])["status"] == "incomplete"
    cli("delete", finished["experiment_id"], "--yes")


def test_a_terminal_gets_live_progress(sqlite_service, cli, tmp_path):
    run_id, _ = Gate(tmp_path).hold(sqlite_service)
    screen, terminal = pty.openpty()
    environment = sqlite_service.env | {"TERM": "xterm", "COLUMNS": "140"}
    command = [BIN / "stabgap", "watch", "--run", str(run_id)]
    with subprocess.Popen(command, env=environment, stdout=terminal, stderr=terminal) as watcher:
        os.close(terminal)
        shown = b""
        while b"runs have ended" not in shown:
            shown += os.read(screen, 4096)
        assert "cancelled" in cli("cancel", "--run", run_id)
        with suppress(OSError):  # as the terminal closes
            while os.read(screen, 4096):
                pass
    os.close(screen)
    assert watcher.returncode == 1
    assert all(words in shown for words in (b"classifier", b"/3, epoch ", b"\x1b["))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "absent.yaml"], "absent.yaml"),
        (["submit", "demo", "--set", "training.lr=nan"], "training.lr"),
        (["submit", "demo", "--set", "nonsense"], "key=value"),
        (["show"], "--run ID"),
        (["recipes", "dmeo"], "did you mean demo?"),
    ],
)
def test_mistakes_get_a_short_message(cli, words, message):
    assert message in cli(*words, status=1)


def test_a_classifier_for_a_rerun_is_refused_without_best(cli):
    assert "--best" in cli("rerun", 1, "--classifier", "nmc", status=2)


def test_the_first_start_makes_a_token_that_only_its_owner_reads(tmp_path):
    tokens = [subprocess.check_output([BIN / "stabgap", "token"], cwd=tmp_path) for _ in range(2)]
    file = tmp_path / ".stabgap" / "token"
    assert tokens == [file.read_bytes() + b"\n"] * 2
    assert file.stat().st_mode & 0o077 == 0


def test_a_bad_setting_is_named(sqlite_service, cli):
    environment = sqlite_service.env | {"STABGAP_RAY_ADDRESS": "ray://head:10001"}
    assert "STABGAP_RAY_ADDRESS" in cli("serve", env=environment, status=1)
    assert "--port" in cli("serve", "--port", sqlite_service.port, status=1)


@pytest.mark.parametrize("served", [True, False])
def test_reading_loads_neither_torch_nor_ray(sqlite_service, served):
    script = (
        "import sys, stabgap; from stabgap_api.cli.main import app; stabgap.Client;"
        "app(['list'], standalone_mode=False); assert not {'torch', 'ray'} & set(sys.modules)"
    )
    elsewhere = {"STABGAP_DATABASE_URL": str(sqlite_service.database.url), "STABGAP_HOME": "other"}
    environment = sqlite_service.env | ({} if served else elsewhere)
    command = [sys.executable, "-c", script]
    assert subprocess.run(command, env=environment, cwd=sqlite_service.folder).returncode == 0
