"""Code that goes with an experiment."""

import io
import json
import os
import subprocess
import sys
import zipfile
from unittest.mock import Mock

import pytest
from sqlalchemy import update

from stabgap import SpecError, stored_code
from stabgap_service import tables
from stabgap_service.errors import ForbiddenError
from stabgap_service.submission import Submissions
from stabgap_workers.actor import FIRST_LINES, Outbox, printing_to
from stabgap_workers.text import LAST_LINES
from support.events import rows
from support.local_api import api
from support.runs import tiny

METHOD = """
import os

import stabgap
from parts.weights import FACTOR


@stabgap.register("mine")
class Mine(stabgap.Method):
    class Config(stabgap.Method.Config):
        crash: bool = False

    def loss(self, batch, out):
        if not hasattr(self, "spoke"):
            self.spoke = True
            print("the factor is", FACTOR)
        if self.config.crash:
            print("last words")
            os._exit(3)
        return {name: FACTOR * value for name, value in super().loss(batch, out).items()}
"""
SPEC = tiny("training.epochs=1", "resources.cpus=1", method="mine")


def save(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def lab(tmp_path):
    script = "import stabgap  # calls no register\nraise SystemExit('a script')"
    files = {"method.py": METHOD, "parts/weights.py": "FACTOR = 1", "train.py": script}
    return save(tmp_path / "lab", files)


def zipped(files, how=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", how) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


def git(folder, *words):
    who = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    return subprocess.check_output(["git", *who, *words], cwd=folder, text=True).strip()


@pytest.mark.slow
def test_a_week_of_editing_and_rerunning_on_one_service(sqlite_service, lab, tmp_path):
    service, client = sqlite_service, sqlite_service.client

    def losses(experiment):
        (run,) = client.wait(experiment, timeout=500)["runs"]
        assert run["status"] == "succeeded", run["reason"]
        found = service.rows("SELECT * FROM losses WHERE run_id = :id", id=run["id"])
        return [row | {"run_id": 0} for row in found], service.logs(run["id"])

    git(lab, "init"), git(lab, "add", "."), git(lab, "commit", "-m", "first")
    first = client.submit(SPEC, code=lab)
    save(lab, {"parts/weights.py": "FACTOR = 0.5"})
    second = client.submit(SPEC, code=lab)
    lab.rename(tmp_path / "gone")  # no worker can see it

    (before, said), (after, said_after) = losses(first), losses(second)
    assert before != after and "the factor is 1" in said and "the factor is 0.5" in said_after
    assert (first["git_dirty"], second["git_dirty"]) == (False, True)
    assert first["git_commit"] == second["git_commit"] and first["code"] != second["code"]
    again = json.loads(service.cli("rerun", first["id"], "--json").stdout)
    assert losses(again)[0] == before and again["code"] == first["code"]

    assert service.cli("code", first["id"], "--out", tmp_path / "back").returncode == 0
    assert stored_code.digest(stored_code.collect(tmp_path / "back")) == first["code"]
    one, other = (
        service.http.get(f"/v1/experiments/{experiment['id']}/settings").json()["code"]
        for experiment in (first, second)
    )
    assert {key for key in one if one[key] != other[key]} == {"method mine", "parts/weights.py"}
    with pytest.raises(SpecError, match="mine"):  # the API never imported it
        client.submit(SPEC)


@pytest.mark.slow
def test_seeds_analyses_and_a_crash_with_stored_code(start_service, lab):
    service = start_service(max_retries=0)
    made = service.client.wait(service.client.submit(SPEC, code=lab))
    assert service.cli("seeds", made["id"], 1).returncode == 0
    assert service.client.wait(made)["counts"]["succeeded"] == 2
    assert service.cli("analyze", "--run", 1, "-a", "probe").returncode == 0

    crashed = service.client.wait(service.client.rerun(made, "method.crash=true", "seeds=[0]"))
    assert crashed["status"] == "failed"
    assert "last words" in service.logs(crashed["runs"][0]["id"])


def test_what_is_hidden_ignored_or_installed_is_left_out(tmp_path):
    kept = ["a.py", "old/not_this.py", "sub/keep_gen.py", "sub/é.py"]
    left = [".secret.py", ".hidden/b.py", "notes.txt", "x_gen.py", "sub/y_gen.py", "build/c.py"]
    left += ["env/pyvenv.cfg", "env/lib/d.py"]
    git(tmp_path, "init")
    save(tmp_path, {".gitignore": "\ufeffbuild/\r\n/old/\r\n"})
    folder = save(tmp_path / "lab", dict.fromkeys([*kept, *left], ""))
    save(folder, {".gitignore": "*_gen.py", "sub/.gitignore": "!keep_gen.py"})
    assert sorted(stored_code.collect(folder)) == kept


def test_what_git_excludes_elsewhere_than_in_gitignore_is_left_out(tmp_path, monkeypatch):
    folder = save(tmp_path / "lab", dict.fromkeys(["a.py", "local.py", "keys.py", "gone.py"], ""))
    git(folder, "init"), git(folder, "add", "gone.py")
    (folder / "gone.py").unlink()
    save(folder, {".git/info/exclude": "local.py"})
    save(tmp_path, {"ignore": "keys.py", "config": f"[core]\nexcludesFile = {tmp_path}/ignore"})
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "config"))
    assert list(stored_code.collect(folder)) == ["a.py"]


def test_a_checkout_within_the_folder_is_sent_by_its_own_rules(tmp_path):
    save(tmp_path, dict.fromkeys(["a.py", "lib/b.py", "lib/local.py"], ""))
    git(tmp_path, "init"), git(tmp_path / "lib", "init")
    save(tmp_path, {"lib/.git/info/exclude": "local.py"})
    assert list(stored_code.collect(tmp_path)) == ["a.py", "lib/b.py"]


def test_a_submodule_is_sent(tmp_path):
    save(tmp_path, {"lab/a.py": "", "lab/lib.v2/b.py": ""})
    (
        git(inner := tmp_path / "lab/lib.v2", "init"),
        git(inner, "add", "."),
        git(inner, "commit", "-m1"),
    )
    git(tmp_path / "lab", "init"), git(tmp_path / "lab", "add", ".")
    assert list(stored_code.collect(tmp_path / "lab")) == ["a.py", "lib.v2/b.py"]


def test_the_images_beside_the_code_are_not_looked_at_one_by_one(tmp_path, monkeypatch):
    save(tmp_path, {"a.py": "", "data/cat/1.jpg": ""})
    monkeypatch.setattr(os, "stat", stat := Mock(wraps=os.stat))
    assert list(stored_code.collect(tmp_path)) == ["a.py"]
    assert "a.py" in str(stat.call_args_list) and "1.jpg" not in str(stat.call_args_list)


def test_a_link_is_sent_only_if_it_leads_to_another_sent_file(tmp_path):
    save(tmp_path, {"outside/keys.py": "KEY = 1"})
    folder = save(tmp_path / "lab", {"a.py": "", "local.py": "KEY = 2", ".gitignore": "local.py"})
    links = {"same.py": "a.py", "out.py": "../outside/keys.py", "far": "../outside"}
    for name, target in (links | {"ignored.py": "local.py"}).items():
        (folder / name).symlink_to(target)
    assert list(stored_code.collect(folder)) == ["a.py", "same.py"]


@pytest.mark.parametrize("odd", [b"# caf\xe9", b"build\\", b"!", b"[z-a]"])
def test_an_odd_gitignore_is_read_as_git_reads_it(tmp_path, odd):
    save(tmp_path, {"a.py": "", "local.py": ""})
    (tmp_path / ".gitignore").write_bytes(odd + b"\nlocal.py\n")
    assert list(stored_code.collect(tmp_path)) == ["a.py"]


@pytest.mark.parametrize(
    ("archive", "words"),
    [
        (b"no archive", "not a whole zip"),
        (zipped({"../a.py": ""}), "plain, relative path"),
        (zipped({"/a.py": ""}), "plain, relative path"),
        (zipped({"a.so": ""}), "plain, relative path"),
        (zipped({"a.py": "", "a.py/b.py": ""}), "both a file and a folder"),
        (zipped({"a.py": " " * (stored_code.MAX_SOURCE + 1)}), "pass the limit"),
        (zipped({"a.py": ""}, zipfile.ZIP_BZIP2), "deflate"),
    ],
    ids=range(7),
)
def test_a_bad_archive_is_refused(sqlite_service, archive, words):
    answer = sqlite_service.http.post("/v1/code", content=archive)
    assert answer.status_code == 422 and words in answer.json()["detail"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"parts/weights.py": "\nFACTOR = 1 / 0"}, r"ZeroDivision.*at parts/weights.py, line 2"),
        ({"method.py": METHOD + "def ("}, "method.py is not valid Python"),
        ({"parts/weights.py": "import os; os._exit(7)"}, "status 7"),
        ({"random.py": ""}, "would hide the module random"),
        ({"method.py": METHOD.replace('"mine"', '"mien"')}, "did you mean mien"),
    ],
)
def test_broken_code_is_refused_with_its_cause(sqlite_service, lab, files, words):
    with pytest.raises(SpecError, match=words):
        sqlite_service.client.check(SPEC, code=save(lab, files))


def test_code_is_stored_once_and_dropped_when_nothing_names_it(database, lab):
    def age():
        with database.write() as conn:
            conn.execute(update(tables.code).values(sent=0))

    with api(database.settings) as http:
        files = stored_code.collect(lab)
        sent = (stored_code.pack(files), zipped(files, zipfile.ZIP_STORED), zipped({"b.py": ""}))
        one, same, unused = (http.post("/v1/code", content=body).json()["digest"] for body in sent)
        assert one == same != unused
        options = {"json": SPEC, "headers": {"Idempotency-Key": "key"}}
        assert http.post("/v1/experiments", params={"code": one}, **options).status_code == 201
        other = http.post("/v1/experiments", params={"code": unused}, **options)
        assert "other code" in other.json()["detail"]
        assert "parts.weights" not in sys.modules
        age()
        http.post("/v1/code", content=zipped({"c.py": ""}))
        assert [http.get(f"/v1/code/{digest}").status_code for digest in (one, unused)] == [
            200,
            404,
        ]
        age()
        http.delete("/v1/experiments/1")
    assert rows(database, tables.code) == []


def test_beyond_loopback_code_needs_a_setting(database):
    with pytest.raises(ForbiddenError, match="STABGAP_ALLOW_CODE"):
        Submissions(database, confined=True).plan(SPEC, "0" * 64)
    database.settings = database.settings.model_copy(update={"allow_code": True})
    Submissions(database, confined=True).check_takes_code()


def test_of_much_printing_the_first_and_last_lines_are_kept(monkeypatch):
    outbox = Outbox()
    monkeypatch.setattr(outbox, "drain", lambda _: None)  # nobody stores them here
    with printing_to(outbox):
        print("10%\r100%", file=sys.stderr)
        for number in range(2, 1000):
            print(number)
        print("x" * 5000, end="")
    lines = [data["message"] for *_, data in outbox.after(0, 0)]
    assert lines[:2] == ["100%", "2"] and lines[-2:] == ["999", "x" * 1000]
    assert lines[FIRST_LINES] == f"({1000 - FIRST_LINES - LAST_LINES} printed lines are left out.)"
    assert len(lines) == FIRST_LINES + 1 + LAST_LINES


def test_a_stream_that_one_job_kept_writes_to_the_next_jobs_log():
    with printing_to(Outbox()):
        kept = sys.stderr
    with printing_to(outbox := Outbox()):
        print("later", file=kept)
    assert [data["message"] for *_, data in outbox.after(0, 0)] == ["later"]


def test_the_commit_is_noted_and_whether_the_python_files_differ_from_it(lab):
    assert stored_code.git_state(lab) == (None, None)
    git(lab, "init", "--quiet")
    assert stored_code.git_state(lab) == (None, None)
    git(lab, "add", "."), git(lab, "commit", "--quiet", "--message", "First")
    commit = git(lab, "rev-parse", "HEAD")
    assert stored_code.git_state(save(lab, {"notes.txt": "no code"})) == (commit, False)
    assert stored_code.git_state(save(lab, {"new/more.py": ""})) == (commit, True)
    assert stored_code.git_state(lab / "parts") == (commit, False)
