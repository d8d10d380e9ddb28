"""A spec with a `command`: a lab's own program, through the queue."""

import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from run_folders.commands import RESULTS, Site, command, comparable, write_spec
from stabgap import Client, ServiceError, SpecError, stored_code
from stabgap.resolve.runs import resolve_variants
from stabgap.spec.command import Placeholders
from stabgap.spec.parse import read
from stabgap.training.job import Job
from stabgap_workers import watchdog
from stabgap_workers.command import environment
from stabgap_workers.work import work
from support.processes import alive, until
from support.runs import tiny

STAND_IN = Path(__file__).parents[1] / "integrations/stand_ins/pycil"
MAIN = [sys.executable, "main.py"]
CALLER = """
import os, subprocess, sys
subprocess.run([str(os.getpid()) if word == "PID" else word for word in sys.argv[1:]])
"""
FAMILY = r"""
import subprocess, sys, time
sleeper = "import os, time; os.write(1, b'%d\\n' % os.getpid()); time.sleep(600)"
daemon = "import subprocess, sys; subprocess.Popen(sys.argv[1:], start_new_session=True)"
subprocess.run([sys.executable, "-c", daemon, sys.executable, "-c", sleeper])
exec(sleeper)
"""


@pytest.fixture
def fork(tmp_path):
    return shutil.copytree(STAND_IN, tmp_path / "fork", ignore=shutil.ignore_patterns("*.pyc"))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("home")) as opened:
        yield opened


def resolved(spec):
    (_, first), *_ = resolve_variants(read(spec), None)[0]
    return first


def worked(spec, fork):
    """The events that an actor sends, and the last one."""
    code = stored_code.pack(stored_code.collect(fork, stored_code.COMMAND_FILES))
    job = Job(resolved(spec).model_dump(mode="json"), str(fork.parent), code=code, threads=1)
    sent = []
    ending = work(job, lambda *event: sent.append(event), gpus=0)
    return [data["message"] for kind, data in sent if kind == "log"], ending


def test_placeholders_are_filled_as_people_type_them():
    spec = resolved("""
        command: [python, --seed, {seed}, "--lr={LR}", "{steps}", "{note}", "{{kept}}", 7]
        arguments: {lr: 1e-3, steps: [30, 60], note: "{seed}; $(rm -r .) 'a b'", fast: true}
        templates: ./exps/a.json
    """)
    placeholders = Placeholders(spec.model_copy(update={"seeds": [5]}))
    words = ["--seed", "5", "--lr=0.001", "30", "60", "{seed}; $(rm -r .) 'a b'", "{kept}", "7"]
    assert placeholders.command() == ["python", *words]
    text = b'{"seed": [{seed}], "a": {"steps": {steps}}, "fast": {fast}, "to": "{other}\xe9"}'
    filled = b'{"seed": [5], "a": {"steps": [30, 60]}, "fast": true, "to": "{other}\xe9"}'
    assert placeholders.files({"exps/a.json": text, "b.py": text}) == {
        "exps/a.json": filled,
        "b.py": text,
    }


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"command": "python main.py"}, "give a list"),
        ({"command": [*MAIN, "--fast", False]}, "item 4 .* quotes"),
        ({"command": [*MAIN, "{lr}"]}, "set or sweep arguments.lr"),
        ({"command": [*MAIN, "{lr}"], "sweep": {"lr": [1]}}, "did you mean arguments.lr"),
        ({"sweep": {"arguments.lr": [1, 2]}}, "arguments.lr: nothing uses it"),
        ({"seeds": [0, 1]}, "would repeat the same run"),
        ({"method": "er"}, "method.name: a command trains by its own settings"),
        ({"sweep": {"training.lr": [1]}}, "training.lr: a command trains"),
        ({"templates": ["exps/repaly.json"]}, "did you mean exps/replay.json"),
        ({"links": ["../data"]}, "relative path"),
        ({"evaluation.explain": True}, "explain"),
        ({"tuning": {"halve_after": [1]}}, "cannot be paused"),
        ({"command": None, "data": "digits", "arguments.lr": 1}, "needs a `command`"),
    ],
)
def test_what_would_mislead_is_refused_at_submission(site, more, words):
    with pytest.raises(SpecError, match=words):
        site.client.check({"command": MAIN} | more, code=STAND_IN)


def test_a_command_needs_its_folder_and_the_right_to_send_code(site, tmp_path):
    spec = {"data": "digits", "variants": {"fork": {"command": MAIN}}}
    with pytest.raises(SpecError, match="--code FOLDER"):
        site.client.submit(spec)
    assert "stabgap measure" in command(
        "train", write_spec(tmp_path, spec), "-o", tmp_path, status=1
    )

    token = site.client.request("POST", "/v1/tokens", json={"name": "student"}).json()["token"]
    with Client(site.client.url, token) as student:
        for code in (None, STAND_IN):
            with pytest.raises(ServiceError, match="may not send code"):
                student.submit(spec, code=code)
        path = f"/v1/experiments/{student.submit(tiny())['id']}/variants"
        with pytest.raises(SpecError, match="--code FOLDER"):
            student.request("POST", path, json={"variants": spec["variants"]})


def test_a_queued_command_is_shown_extended_and_never_analysed(site):
    client = site.client
    made = client.submit({"command": MAIN}, code=STAND_IN)
    path, run_id = f"/v1/experiments/{made['id']}", made["runs"][0]["id"]
    assert "exps/replay.json" in site.cli("code", made["id"])
    assert "main.py" in site.cli("show", "--run", run_id)
    assert "command" in client.request("GET", f"{path}/settings").json()["settings"]
    assert list(client.report(made).n) == [0]
    assert client.check({"command": MAIN}, code=STAND_IN)["runs"]
    with pytest.raises(SpecError, match="would repeat the same run"):
        client.request("POST", f"{path}/seeds", json={"seeds": [1]})
    ours = {"er": {"command": None, "data": "digits", "method": "er"}}
    runs = client.request("POST", f"{path}/variants", json={"variants": ours}).json()["runs"]
    assert [run["method"] for run in runs] == ["unknown", "er"]
    with pytest.raises(ServiceError, match="a command keeps its own"):
        client.request("GET", f"/v1/runs/{run_id}/export")

    plain = client.submit(tiny(), code=STAND_IN)
    assert "replay.json" not in site.cli("code", plain["id"])


def test_the_command_gets_its_grant_and_no_secret(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    monkeypatch.setenv("STABGAP_DATABASE_URL", "postgresql://user:secret@127.0.0.1/db")
    with_gpu, without = (environment(Job({}, device=d, threads=2)) for d in ("cuda", "cpu"))
    assert (with_gpu["CUDA_VISIBLE_DEVICES"], without["CUDA_VISIBLE_DEVICES"]) == ("3", "")
    assert with_gpu["OMP_NUM_THREADS"] == "2" and "STABGAP_DATABASE_URL" not in with_gpu


def test_a_failure_gives_the_commands_last_words_and_it_sees_linked_data(fork):
    script = "import os, sys; print(sorted(os.listdir('data')), sys.argv[1:]); sys.exit('no luck')"
    (fork / "main.py").write_text(script)
    for file in (fork / "data/split.txt", fork.parent / "data/images.bin"):
        file.parent.mkdir()
        file.touch()
    said, ending = worked({"command": [*MAIN, "a b; $HOME"]}, fork)
    assert said[-2:] == ["['images.bin', 'split.txt'] ['a b; $HOME']", "no luck"]
    assert ending.kind == "failed" and not ending.data["retry"]
    assert ending.data["reason"] == "the command exited with status 1. Its last line: no luck"
    assert (fork.parent / "data/images.bin").exists()

    (fork / "main.py").write_text("import os; os.kill(os.getpid(), 9)")
    assert worked({"command": MAIN}, fork)[1].data["retry"]
    assert (
        "Cannot run no-such-python"
        in worked({"command": ["no-such-python"]}, fork)[1].data["reason"]
    )


@pytest.mark.slow
def test_a_seed_without_effect_fails_and_a_second_run_is_left_out(fork):
    _, ending = worked({"command": [*MAIN, "--lr", "0.{seed}1"]}, fork)
    assert "given the seed 0, but trains with 1993" in ending.data["reason"]
    said, ending = worked({"command": [*MAIN, "--seed", "{seed}", "8"]}, fork)
    assert ending.kind == "finished" and any("Only the first run" in line for line in said)


@pytest.mark.parametrize("victim", ["caller", "first watcher", "second watcher", "command"])
def test_whoever_is_killed_no_process_is_left(victim, tmp_path):
    (folder := tmp_path / "scratch").mkdir()
    words = [sys.executable, watchdog.__file__, "PID", folder, sys.executable, "-c", FAMILY]
    with subprocess.Popen([sys.executable, "-c", CALLER, *words], stdout=subprocess.PIPE) as caller:
        sleepers = [psutil.Process(int(caller.stdout.readline())) for _ in range(2)]
        tree = [psutil.Process(caller.pid), *psutil.Process(caller.pid).children(recursive=True)]
        try:
            assert set(sleepers) < set(tree)
            main = next(process for process in sleepers if FAMILY in process.cmdline())
            line = dict(
                zip(
                    ("command", "second watcher", "first watcher", "caller"),
                    [main, *main.parents()],
                    strict=False,
                )
            )
            line[victim].kill()
            until(lambda: not any(map(alive, tree)), "every process to end", 60)
        finally:
            for process in filter(alive, tree):
                process.kill()
    assert folder.exists() == (victim in ("command", "second watcher"))


def waiting(service, run_id):
    """The actor of a run, and all that it has started, once the stand-in waits in task 2."""
    until(lambda: "\nwaiting" in service.logs(run_id), "the command to wait")
    until(lambda: service.rows("SELECT 1 FROM metrics WHERE run_id = :id AND task = 2", id=run_id))
    actor = psutil.Process(int(service.logs(run_id).split("(process ")[1].partition(")")[0]))
    return actor, actor.children(recursive=True)


@pytest.mark.slow
def test_a_sweep_with_two_seeds_is_killed_once_and_ends_with_whole_rows(
    sqlite_service, fork, tmp_path
):
    service, client = sqlite_service, sqlite_service.client
    config = fork / "exps/replay.json"
    config.write_text(config.read_text().replace("1993", "{seed}"))
    spec = {
        "command": [*MAIN, "--lr", "{lr}", "--wait-for", f"{tmp_path}/open-{{lr}}-{{seed}}"],
        "templates": ["exps/replay.json"],
        "sweep": {"arguments.lr": [0.1, 0.01]},
        "seeds": [3, 4],
        "resources": {"cpus": 1},
    }
    for name in ("open-0.01-3", "open-0.1-4", "open-0.01-4"):
        (tmp_path / name).touch()
    made = client.submit(spec, code=fork)
    shutil.rmtree(fork)
    killed = made["runs"][0]["id"]
    actor, tree = waiting(service, killed)
    assert len(tree) >= 3
    actor.kill()
    until(lambda: not any(map(alive, tree)), "the command to end with its actor")

    # The same run again is cancelled where it waits, and then goes through undisturbed.
    again = client.rerun(made, "seeds=[3]", "arguments.lr=0.1")
    (twin,) = (run["id"] for run in again["runs"])
    _, tree = waiting(service, twin)
    client.cancel(again)
    until(lambda: not any(map(alive, tree)), "the cancelled command to end")
    (tmp_path / "open-0.1-3").touch()

    assert client.wait(made, timeout=500)["counts"]["succeeded"] == 4
    assert [row["outcome"] for row in client.run(killed)["attempts"]] == ["lost", "succeeded"]
    undisturbed = client.wait(client.rerun(again), timeout=500)["runs"][0]["id"]
    for table in (*RESULTS, "run_classes"):
        query = f"SELECT * FROM {table} WHERE run_id = :id"
        mine, whole = (comparable(service.rows(query, id=run)) for run in (killed, undisturbed))
        assert mine == whole and (whole or table == "scalars"), table

    results = client.results(made).query("classifier == 'head'")
    for row in results.itertuples():
        printed = [line for line in service.logs(row.run_id).splitlines() if "top1" in line]
        assert float(printed[-1].split()[-1]) == pytest.approx(100 * row.acc_pooled, abs=0.005)
    assert set(results.dataset) == {"fruit"} and "replay" in results.method.iloc[0]
    by_rate = client.sql(f"""
        SELECT p.number, count(*) AS n FROM results r JOIN run_params p USING (run_id)
        WHERE experiment_id = {made["id"]} AND classifier = 'head' AND key = 'arguments.lr'
        GROUP BY p.number ORDER BY p.number""")
    assert by_rate.values.tolist() == [[0.01, 2], [0.1, 2]]
    assert set(client.report(made).n) == {2}

    command(
        "bundle",
        made["id"],
        "--out",
        tmp_path / "bundle",
        env=service.env | {"STABGAP_URL": service.url},
    )
    with Site(tmp_path / "elsewhere") as elsewhere:
        assert "4 added" in elsewhere.cli("import", tmp_path / "bundle")
