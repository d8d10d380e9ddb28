"""tests/gpu and benchmarks/gpu_check.py, as far as a CPU can show them. None of it is a GPU run."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

from support.pretend_cuda import preloading_shim
from support.tiny_runs import ROOT

pytestmark = pytest.mark.slow
ABSENT = ("ray", "sqlalchemy", "fastapi", "hypothesis", "stabgap_service", "stabgap_api")


@pytest.fixture
def checkout(tmp_path):
    """A copy that is not installed, beside packages that end any process that imports them."""
    for part in ("library", "workers", "benchmarks", "tests/gpu", "tests/support"):
        shutil.copytree(ROOT / part, tmp_path / part, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "tests/conftest.py"):
        shutil.copy(ROOT / file, tmp_path / file)
    (tmp_path / "absent").mkdir()
    for name in ABSENT:
        (tmp_path / f"absent/{name}.py").write_text("import os\nos._exit(77)")
    return tmp_path


def check(checkout, *options):
    """The exit status, the table's rows by name, and all that was printed."""
    done = subprocess.run(
        [sys.executable, checkout / "benchmarks/gpu_check.py", *options],
        env=os.environ | {"PYTHONPATH": str(checkout / "absent"), "CUDA_VISIBLE_DEVICES": ""},
        cwd=checkout / "absent",
        capture_output=True,
        text=True,
    )
    rows = re.findall(r"^(.+?) +(ok|FAILED|skipped) +\d+ s  (.*)$", done.stdout, re.M)
    return done.returncode, {name: tuple(rest) for name, *rest in rows}, done.stdout + done.stderr


@pytest.fixture
def pass_on_a_pretended_card(need, tmp_path):
    """Runs a folder of tests in a process of its own, which has the shim."""
    need(shutil.which("gcc") and torch.version.cuda, "gcc, or torch's CUDA build,")

    def run(folder, **variables):
        variables |= preloading_shim(tmp_path) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--confcutdir={folder}", folder],
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0 and "SKIPPED" not in done.stdout, done.stdout + done.stderr

    return run


def test_the_gpu_tests_pass_on_a_pretended_card_from_a_bare_checkout(
    checkout, pass_on_a_pretended_card
):
    paths = [str(checkout / part) for part in ("absent", "library", "workers")]
    pass_on_a_pretended_card(checkout / "tests/gpu", PYTHONPATH=os.pathsep.join(paths))


def test_the_tests_that_choose_a_card_or_count_its_waits_pass(pass_on_a_pretended_card):
    pass_on_a_pretended_card(ROOT / "tests/pretend_cuda")


def test_the_timings_run_on_a_cpu_from_a_bare_checkout(checkout):
    status, table, output = check(checkout, "--device", "cpu", "--only", "fast")
    assert (status, {verdict for verdict, _ in table.values()}) == (0, {"ok"}), output
    assert len(table) == 1 + 4
    assert table["The device"][1].endswith(str(checkout / "library/stabgap"))
    assert "the textbook's speed" in table["stabgap, 2 runs at once"][1]


def test_it_goes_on_past_a_crash_a_failure_and_a_skip(checkout):
    for file in checkout.glob("tests/gpu/test_*.py"):
        file.unlink()
    files = {
        "crash": "import ray",
        "mixed": "import pytest\ndef test_a(): assert 1 == 2\ndef test_b(): pytest.skip()",
        "sound": "import stabgap_workers\ndef test_a(device): assert device == 'cpu'",
        "wanting": "import pytest\npytest.skip('it needs a package', allow_module_level=True)",
    }
    for name, text in files.items():
        (checkout / f"tests/gpu/test_{name}.py").write_text(f'"""{name}."""\n{text}')
    status, table, output = check(checkout, "--device", "cpu", "--only", "right")
    assert status == 1 and "assert 1 == 2" in output
    assert [table[name] for name in files] == [
        ("FAILED", "its process ended with status 77"),
        ("FAILED", "0 of 2 tests; not test_a, test_b"),
        ("ok", "1 of 1 tests"),
        ("skipped", "it needs a package"),
    ]


def test_a_check_that_hangs_is_stopped(checkout):
    (checkout / "absent/torch.py").write_text("import threading\nthreading.Event().wait()")
    status, table, _ = check(checkout, "--limit", "1")
    assert (status, table["The device"][1]) == (1, "stopped after 1 s; --limit allows more")


def test_without_a_gpu_it_says_what_torch_reports_and_stops(checkout):
    status, table, _ = check(checkout)
    assert (status, list(table)) == (1, ["The device"])
    assert "sees none" in table["The device"][1]
