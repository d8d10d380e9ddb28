"""Says whether stabgap is right and fast on a GPU, in one table. Exits 1 if a check fails.

Runs from a bare checkout, with the library's own imports and pytest. A row that needs more says so.
With `--device cpu` it checks itself at a tiny size, and says nothing about a GPU.
"""

import argparse
import ast
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LOG_LINES = 40


@dataclass(frozen=True)
class Result:
    name: str
    passed: bool
    detail: str
    seconds: float
    """Of the whole process."""
    log: str
    timed: float | None = None
    """Seconds for one run of the workload, imports left out."""
    skipped: bool = False
    """The whole file was, as for want of an optional package."""


class Checks:
    """Starts the steps of gpu_steps.py, each in a process whose crash or hang is one failed row."""

    def __init__(self, device, limit, scratch):
        self.limit, self.scratch, self.started = limit, Path(scratch), []
        kept = {key: value for key, value in os.environ.items() if not key.startswith("STABGAP_")}
        paths = filter(
            None, [str(ROOT / "library"), str(ROOT / "workers"), os.environ.get("PYTHONPATH")]
        )
        self.environment = kept | {
            "GPU_CHECK_DEVICE": device,
            "PYTHONPATH": os.pathsep.join(paths),
            "OMP_NUM_THREADS": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "STABGAP_CACHE": str(self.scratch / "cache"),
        }

    def run(self, name, *step):
        folder, began = Path(tempfile.mkdtemp(dir=self.scratch)), time.monotonic()
        command = [sys.executable, ROOT / "benchmarks/gpu_steps.py", folder, *map(str, step)]
        with (folder / "log").open("wb") as log:
            process = subprocess.Popen(
                command, env=self.environment, stdout=log, stderr=log, start_new_session=True
            )
        self.started.append(process)
        try:
            trouble = f"its process ended with status {process.wait(self.limit)}"
        except subprocess.TimeoutExpired:
            trouble = f"stopped after {self.limit:g} s; --limit allows more"
        finally:
            self.stop(process)
        answer = folder / "answer.json"
        said = json.loads(answer.read_text()) if answer.exists() else {"detail": trouble}
        output, seconds = (folder / "log").read_text(errors="replace"), time.monotonic() - began
        result = Result(name, seconds=seconds, log=output, **{"passed": False} | said)
        print(f"{verdict(result)}: {name}; {result.detail}", file=sys.stderr, flush=True)
        return result

    def stop(self, process):
        """With the processes that it started, which would otherwise slow the checks that follow."""
        with suppress(ProcessLookupError, PermissionError):  # macOS, for a group of zombies
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        with suppress(ValueError):
            self.started.remove(process)


def right(checks, jobs):
    """These are not timed, so several share the device."""

    def run(file):
        name = ast.get_docstring(ast.parse(file.read_bytes())) or file.stem
        return checks.run(name.splitlines()[0].rstrip("."), "tests", file)

    pool = ThreadPoolExecutor(jobs)
    try:
        return list(pool.map(run, sorted(ROOT.glob("tests/gpu/test_*.py"))))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for process in list(checks.started):  # after Ctrl-C, which their own sessions never get
            checks.stop(process)


def fast(checks, together, *, judged):
    textbook = checks.run("The textbook loop", "textbook")
    yield textbook
    rows = [("stabgap", 1, "eager"), ("stabgap, compiled", 1, "compiled")]
    rows += [(f"stabgap, {count} runs at once", count, "eager") for count in together]
    for name, *settings in rows:
        result = checks.run(name, "ours", *settings)
        if result.passed and textbook.passed:
            ratio = textbook.timed / result.timed
            # A short run cannot repay its recordings, nor a small machine many runs at once.
            passed = ratio >= 1 or not (judged and name == "stabgap")
            detail = f"{ratio:.2f}× the textbook's speed; {result.detail}"
            result = replace(result, passed=passed, detail=detail)
        yield result


def verdict(result):
    if result.skipped:
        return "skipped"
    return "ok" if result.passed else "FAILED"


def report(results, seconds):
    failed = [result for result in results if not result.passed]
    for result in failed:
        print(f"\n--- {result.name}", *result.log.splitlines()[-LOG_LINES:], sep="\n")
    width = max(len(result.name) for result in results)
    print(f"\n{'Check':<{width}}  Result   Took   Detail")
    for r in results:
        print(f"{r.name:<{width}}  {verdict(r):<7}  {r.seconds:3.0f} s  {r.detail}")
    passed = sum(verdict(result) == "ok" for result in results)
    print(f"\n{passed} of {len(results)} passed, in {seconds:.0f} s.")
    return bool(failed)


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is below 1")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", choices=["right", "fast"], help="the tests, or the timings")
    parser.add_argument("--together", nargs="*", type=positive, help="runs at once: 2 4 8")
    parser.add_argument("--jobs", type=positive, help="test files at once: one for each core")
    parser.add_argument("--limit", type=positive, default=240, help="seconds for one check")
    options = parser.parse_args()
    gpu, began = options.device == "cuda", time.monotonic()
    together = ([2, 4, 8] if gpu else [2]) if options.together is None else options.together
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        checks = Checks(options.device, options.limit, scratch)
        results = [checks.run("The device", "device")]
        # Without a device every other row would only say the same.
        if results[0].passed and options.only != "fast":
            results += right(checks, options.jobs or os.cpu_count())
        if results[0].passed and options.only != "right":
            results += fast(checks, together, judged=gpu)
    return report(results, time.monotonic() - began)


if __name__ == "__main__":
    sys.exit(main())
