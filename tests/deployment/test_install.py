"""The product as a user gets it, outside the checkout."""

import ast
import os
import re
import secrets
import signal
import site
import subprocess
import sys
import tomllib
import venv
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from support.processes import BIN, clean_environment, kill_all, marked, until
from support.tutorial import follow

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


@pytest.fixture
def user(tmp_path):
    """Options for a command in an empty folder, and the mark of the processes that it starts."""
    mark = secrets.token_hex(8)
    for name in ("work", "home"):
        (tmp_path / name).mkdir()
    environment = clean_environment() | {"STABGAP_TEST_MARK": mark, "HOME": str(tmp_path / "home")}
    yield {"cwd": tmp_path / "work", "env": environment, "text": True}, mark
    kill_all(lambda: marked(mark))


def test_every_import_is_a_declared_dependency():
    def plain(name):
        return re.split(r"[^\w-]", name)[0].lower().replace("_", "-")

    # These two come with FastAPI and Pydantic, which choose their versions.
    declared = {*map(plain, PROJECT["project"]["dependencies"]), "starlette", "pydantic-core"}
    extras = PROJECT["project"]["optional-dependencies"]
    declared |= {plain(name) for extra in extras.keys() - {"dev"} for name in extras[extra]}
    owners, imported = packages_distributions(), set()
    for package in PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]:
        for file in (ROOT / package).rglob("*.py"):
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.Import):
                    imported |= {alias.name.partition(".")[0] for alias in node.names}
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    imported.add(node.module.partition(".")[0])
    outside = {n for n in imported - sys.stdlib_module_names if not n.startswith("stabgap")}
    assert {n for n in outside if declared.isdisjoint(map(plain, owners[n]))} == set()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_demo_and_the_tutorial_offline(source, tmp_path, user):
    options, mark = user
    wanted = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "-w", "-o", tmp_path, ROOT], check=True)
        (wanted,) = tmp_path.glob("*.whl")
    venv.create(folder := tmp_path / "venv", with_pip=True)
    install = [folder / "bin" / "pip", "install", "-q", "--no-deps", wanted]
    subprocess.run(install, check=True)
    # The dependencies are borrowed, as they take minutes and gigabytes; the checkout is not.
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    where = [folder / "bin" / "python", "-c", "import stabgap; print(stabgap.__file__)"]
    assert subprocess.check_output(where, **options).startswith(str(packages))
    assert (packages / "stabgap_api" / "dashboard" / "index.html").exists()

    command = str(folder / "bin" / "stabgap")
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    offline = ["unshare", *as_root, "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    shown = subprocess.check_output([*offline, command, "demo"], **options)
    for words in ("WC-ACC", "min-ACC", "SG", "LTB", "head", "NMC", "oracle", "Try next"):
        assert words in shown
    assert marked(mark) == []
    assert not (tmp_path / "home" / ".ray").exists()
    assert "succeeded" in subprocess.check_output([command, "list"], **options)

    (empty := tmp_path / "tutorial").mkdir()
    path = f"{folder / 'bin'}:{options['env']['PATH']}"
    follow(empty, options["env"] | {"PATH": path}, offline)


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["Experiment 1", "task "])
def test_ctrl_c_cancels_and_leaves_no_process(user, moment):
    options, mark = user
    command = [BIN / "stabgap", "demo", "--set", "training.epochs=100000"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    # A shell's background job ignores SIGINT, and would pass that on.
    options = options | {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, start_new_session=True, **pipes, **options) as running:
        until(lambda: moment in running.stdout.readline())
        os.killpg(running.pid, signal.SIGINT)
        said = running.stdout.read()
    assert running.returncode == 130
    assert "stabgap retry 1" in said and "Traceback" not in said
    assert marked(mark) == []
    assert "cancelled" in subprocess.check_output([BIN / "stabgap", "list"], **options)
