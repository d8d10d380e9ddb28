"""A job whose spec has a `command`: a lab's program, measured in a copy of its stored folder."""

import os
import shlex
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from stabgap import heartbeat, stored_code
from stabgap.errors import StabgapError
from stabgap.gpu_faults import printed_gpu_fault
from stabgap.integrations.forks import CommandError, MeasuredRun, measure
from stabgap.resolve.catalog import require_plugins
from stabgap.runs.events import Event, FailedData, log, typed
from stabgap.runtime import run_settings
from stabgap.spec.command import TRAINING_KEYS, CommandSpec, Placeholders, command_part
from stabgap.training.job import Job
from stabgap_workers import watchdog
from stabgap_workers.probe import gpu_failure
from stabgap_workers.text import PrintedLines

FIRST_LINES = 20_000
"""Of the command's output, which the log gets as they come."""
_SECRETS = (
    *("STABGAP_TOKEN", "STABGAP_READ_TOKEN", "STABGAP_DATABASE_URL", "STABGAP_SQL_URL"),
    "RAY_AUTH_TOKEN",
)
"""The command does not get these, since any reader can see what it prints."""
_KILLED = [
    status for number in (signal.SIGKILL, signal.SIGTERM) for status in (-number, 128 + number)
]
_LONGEST_PIECE = 1 << 16


def command_events(job: Job, say: Callable[[str], None]) -> Iterator[Event]:
    """Run the command from its start, and yield its events, the last `finished` or `failed`.

    `say` is called with each line that the command prints, from another thread.
    """
    assert job.code is not None, "a command is submitted only with its folder"
    require_plugins(job.plugins)
    spec = CommandSpec.model_validate(command_part(job.spec))
    placeholders, printed = Placeholders(spec), PrintedLines(say, FIRST_LINES)
    words, files = placeholders.command(), placeholders.files(stored_code.unpack(job.code))
    run = _FirstRun(job, spec.seed if "seed" in placeholders.used else None)
    scratch = tempfile.TemporaryDirectory(prefix="stabgap-command-", ignore_cleanup_errors=True)
    with scratch as folder, run_settings(job.threads, strict=False):
        stored_code.write(files, Path(folder))
        for name in spec.links:
            if (source := Path(job.data_root, name).absolute()).exists():
                _link(source, Path(folder, name))
            else:
                yield log(f"{source} does not exist, so the command has no link to it.")
        yield log(f"$ {shlex.join(words)}")
        # -E keeps the hooks that are meant for the command out of the watchdog.
        wrapper = [sys.executable, "-E", "-P", watchdog.__file__, str(os.getpid()), folder]
        try:
            with _pipe_to(printed) as output:
                measured = measure(
                    words,
                    evaluation=spec.evaluation,
                    adapter=spec.adapter,
                    cwd=Path(folder),
                    env=environment(job),
                    output=output,
                    wrapper=wrapper,
                )
                with closing(measured):
                    yield from run.events(measured)
        except CommandError as error:
            if run.ending is None or run.ending.kind != "finished":
                yield typed("failed", _failure(error, printed))
                return
            yield log(f"After its last task had ended, {error}", "warning")
    if run.ending is None:
        raise StabgapError("the command ended before its last task did; see the run's log.")
    yield run.ending


class _FirstRun:
    """Picks the first run out of those that a command trains, since a job is one run."""

    def __init__(self, job: Job, seed: int | None) -> None:
        """`seed` is the one that the command was given, if it was given any."""
        self._job, self._seed = job, seed
        self.ending: Event | None = None
        """It is held back until the command has exited."""

    def events(self, measured: Iterable[MeasuredRun | Event]) -> Iterator[Event]:
        first = None
        for item in measured:
            if isinstance(item, Event):
                if item.kind in ("finished", "failed"):
                    self.ending = item
                elif item.kind == "started":
                    yield Event("started", item.data | self._resources(item.data["threads"]))
                else:
                    yield item
            elif first is None:
                first = item
                self._check_seed(item)
                described = {key: item.spec[key] for key in TRAINING_KEYS if key in item.spec}
                yield typed("settings", {"spec": described})
            elif item is not first:
                problem = "the command began a second run, and was stopped; give it one seed."
                if self.ending is None:
                    raise StabgapError(problem)
                yield log(f"Only the first run is stored: {problem}", "warning")
                return

    def _resources(self, usual_threads: int) -> dict[str, object]:
        return {"device": self._job.device, "threads": self._job.threads or usual_threads}

    def _check_seed(self, run: MeasuredRun) -> None:
        """Refuse a seed that had no effect, since the report would count one run several times."""
        if None not in (self._seed, run.seed) and run.seed != self._seed:
            raise StabgapError(
                f"the command was given the seed {self._seed}, but trains with {run.seed}. If a "
                "configuration file sets that, put {seed} there, and list the file in `templates`."
            )


def environment(job: Job) -> dict[str, str]:
    """Return the variables that keep the command to the threads and the GPU that it was granted."""
    variables = {name: value for name, value in os.environ.items() if name not in _SECRETS}
    variables["PYTHONUNBUFFERED"] = "1"
    if job.threads:
        variables["OMP_NUM_THREADS"] = variables["MKL_NUM_THREADS"] = str(job.threads)
    if job.device == "cpu":  # otherwise Ray has set this to the actor's GPU
        variables["CUDA_VISIBLE_DEVICES"] = ""
    return variables


def _link(source: Path, place: Path) -> None:
    """Make `source` appear at `place`, around any stored files that are there."""
    if not place.exists() and not place.is_symlink():
        place.parent.mkdir(parents=True, exist_ok=True)
        place.symlink_to(source)
    elif source.is_dir() and place.is_dir() and not place.is_symlink():
        for entry in source.iterdir():
            _link(entry, place / entry.name)


@contextmanager
def _pipe_to(printed: PrintedLines) -> Generator[int, None, None]:
    """Give a file descriptor to print to. The block ends once no process has it any more."""
    reading, writing = os.pipe()

    def copy() -> None:
        with os.fdopen(reading, encoding="utf-8", errors="replace", newline="") as pipe:
            for piece in iter(partial(pipe.readline, _LONGEST_PIECE), ""):
                heartbeat.beat()
                printed.write(piece)
        printed.finish()

    reader = threading.Thread(target=copy, daemon=True)
    reader.start()
    try:
        yield writing
    finally:
        os.close(writing)
        reader.join()


def _failure(error: CommandError, printed: PrintedLines) -> FailedData:
    """Say how the command ended. One that was killed, or whose GPU failed, is tried again."""
    if error.status in _KILLED:
        return {"reason": "the command was killed", "traceback": "", "retry": True}
    last_lines = "\n".join(printed.last)
    if fault := printed_gpu_fault(last_lines):
        return gpu_failure(fault) | {"traceback": last_lines}
    last_words = f" Its last line: {printed.last[-1]}" if printed.last else ""
    return {"reason": f"{error}{last_words}", "traceback": last_lines, "retry": False}
