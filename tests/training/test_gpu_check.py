"""benchmarks/gpu_check.py, as far as a CPU can show it."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from support.tiny_runs import ROOT

pytestmark = pytest.mark.slow
ABSENT = ("ray", "sqlalchemy", "fastapi", "hypothesis", "stabgap_service", "stabgap_api")


@pytest.fixture
def checkout(tmp_path):
    """A copy that is not installed, beside packages that end any process that imports them."""
    for part in ("library", "benchmarks", "tests/gpu", "tests/support"):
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
    rows = re.findall(r"^(.+?) +(ok|FAILED) +\d+ s  (.*)$", done.stdout, re.M)
    return done.returncode, {name: tuple(rest) for name, *rest in rows}, done.stdout + done.stderr


def test_every_check_passes_on_a_cpu_from_a_bare_checkout(checkout):
    status, table, output = check(checkout, "--device", "cpu")
    assert (status, {verdict for verdict, _ in table.values()}) == (0, {"ok"}), output
    assert len(table) == 1 + len(list(checkout.glob("tests/gpu/test_*.py"))) + 4
    assert table["The device"][1].endswith(str(checkout / "library/stabgap"))
    assert "the textbook's speed" in table["stabgap, 2 runs at once"][1]


def test_it_goes_on_past_a_crash_a_failure_and_a_skip(checkout):
    for file in checkout.glob("tests/gpu/test_*.py"):
        file.unlink()
    files = {
        "crash": "import ray",
        "mixed": "import pytest\ndef test_a(): assert 1 == 2\ndef test_b(): pytest.skip()",
        "sound": "def test_a(device): assert device == 'cpu'",
    }
    for name, text in files.items():
        (checkout / f"tests/gpu/test_{name}.py").write_text(f'"""{name}."""\n{text}')
    status, table, output = check(checkout, "--device", "cpu", "--only", "right")
    assert status == 1 and "assert 1 == 2" in output
    assert [table[name] for name in files] == [
        ("FAILED", "its process ended with status 77"),
        ("FAILED", "0 of 2 tests; not test_a, test_b"),
        ("ok", "1 of 1 tests"),
    ]


def test_a_check_that_hangs_is_stopped(checkout):
    (checkout / "absent/torch.py").write_text("import threading\nthreading.Event().wait()")
    status, table, _ = check(checkout, "--limit", "1")
    assert (status, table["The device"][1]) == (1, "stopped after 1 s; --limit allows more")


def test_without_a_gpu_it_says_what_torch_reports_and_stops(checkout):
    status, table, _ = check(checkout)
    assert (status, list(table)) == (1, ["The device"])
    assert "sees none" in table["The device"][1]
