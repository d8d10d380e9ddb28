"""`stabgap measure`: another code base's command, unedited, with a folder for each of its runs."""

import os
import shlex
import signal
import subprocess
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stabgap.errors import SpecError, StabgapError
from stabgap.runs.events import Event, MetricsRow
from stabgap_api.cli.output import complain

if TYPE_CHECKING:
    from stabgap.integrations.forks import MeasuredCommand, MeasuredRun
    from stabgap.runs.folder import RunFolder
    from stabgap.spec.schema import Evaluation

_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_PASSED_ON = (*_FROM_THE_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def measure(
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="-- COMMAND...", help="The command that trains, as you would type it."
        ),
    ],
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="DIR", help="Write each run's folder in here.")
    ],
    name: Annotated[
        str | None,
        typer.Option(help="Runs of one name are imported as one experiment. By default, DIR's."),
    ] = None,
    variant: Annotated[
        str | None, typer.Option(help="What reports call these runs. By default, the method.")
    ] = None,
    task_ends: Annotated[
        bool, typer.Option("--task-ends", help="Evaluate only at the end of each task.")
    ] = False,
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Set a field of `evaluation`, as in evaluation.every_epochs=10.",
        ),
    ] = None,
    adapter: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A Python file that teaches stabgap another code base."),
    ] = None,
) -> None:
    """Measure a PyCIL, PILOT or Mammoth code base, or a fork of one, with no edit to it.

    The command may be any Python from 3.8 that has torch. Its training, output and exit status stay
    as they are. stabgap writes its own few lines to standard error.
    """
    env = dict(os.environ)  # before any library has set a variable as it is imported

    from stabgap.integrations.forks import CommandError, MeasuredCommand
    from stabgap.resolve.catalog import require_plugins

    require_plugins()
    measured = MeasuredCommand(command, _evaluation(overrides or [], task_ends), adapter, env=env)
    folders = _Folders(out.expanduser().absolute(), name, variant)
    has_terminal = _foreground_group() is not None
    with ExitStack() as signals:
        with measured, folders:
            try:
                process = measured.start(new_group=not has_terminal)
            except CommandError as error:
                complain(str(error))
                raise typer.Exit(error.status) from None
            signals.enter_context(_passing_signals(process, has_terminal))
            _record(measured, folders)
        status = process.wait()
    folders.sum_up()
    if status < 0:  # a shell stops a loop only if the command itself died of Ctrl-C
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    if status:
        raise typer.Exit(status if status > 0 else 128 - status)
    measured.check()


def _evaluation(overrides: list[str], task_ends: bool) -> "Evaluation":
    from stabgap.runs.schema import MAX_TASK
    from stabgap.spec.keys import flatten, nest
    from stabgap.spec.rewrite import with_overrides
    from stabgap.spec.schema import Evaluation
    from stabgap.spec.section import build

    for assignment in overrides:
        if not assignment.strip().lower().startswith("evaluation"):
            raise SpecError(
                "--set",
                f"{assignment!r} is not of `evaluation`; give the command's own settings after --.",
            )
    stated: dict[str, Any] = {}
    if task_ends:
        stated = {"first_steps": 0, "from_task": MAX_TASK}
    stated |= nest(flatten(with_overrides({}, overrides))).get("evaluation", {})
    return build(Evaluation, stated, "evaluation")


def _record(measured: "MeasuredCommand", folders: "_Folders") -> None:
    """Write the runs' events. No error leaves this function, since training must go on."""
    run = None
    try:
        for item in measured.listen():
            if isinstance(item, Event):
                folders.append(run, item)
            else:
                run = item
    except Exception:
        _say(f"measuring stopped, and the command goes on.\n{traceback.format_exc()}")


class _Folders:
    """The folders of a command's runs. None that exists is written over."""

    def __init__(self, out: Path, name: str | None, variant: str | None) -> None:
        from stabgap.runs.schema import RunHeader

        self._out, self._name, self._variant = out, name or out.resolve().name or "runs", variant
        self._folders: dict[MeasuredRun, RunFolder | None] = {}
        """None for a run whose folder cannot be written."""
        self._held = ExitStack()
        # These are refused now, and not after hours of training.
        RunHeader.new(experiment="-", name=self._name, variant=variant or "-", seed=0, spec={})
        try:
            out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StabgapError(f"cannot write to {out}: {error.strerror}.") from None
        if not os.access(out, os.W_OK | os.X_OK):
            raise StabgapError(f"cannot write to {out}: permission denied.")

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def append(self, run: "MeasuredRun | None", event: Event) -> None:
        if event.kind == "log":
            _say(event.data["message"])
        elif event.kind == "failed":
            _say(event.data["reason"])
        if run is None:
            return
        try:
            if run not in self._folders:
                self._folders[run] = self._held.enter_context(self._create(run))
            folder = self._folders[run]
            if folder and not folder.history.finished:
                folder.append(event)
        except StabgapError as error:
            self._folders[run] = None
            _say(f"{error} The rest of this run is not stored.")

    def sum_up(self) -> None:
        folders = [folder for folder in self._folders.values() if folder]
        for folder in folders:
            history = folder.history
            ends = [_accuracy(row) for row in history.last_task_end]
            scores = f"; ACC after task {history.tasks_ended}: {', '.join(ends)}" if ends else ""
            _say(f"{folder.path}: {history.state.status}{scores}")
        if folders:
            _say(f"for the report and figures: stabgap import {shlex.quote(os.fspath(self._out))}")

    def _create(self, run: "MeasuredRun") -> "RunFolder":
        """Take the first of `foster`, `foster-2`… that has these settings and lacks this seed."""
        from stabgap.runs.folder import RunFolder
        from stabgap.runs.schema import FolderError, RunHeader, folder_name

        headers = []
        for path in self._out.iterdir():
            with suppress(FolderError):
                headers.append(RunHeader.read(path))
        first = self._variant or run.variant
        for number in count(1):
            variant = first if number == 1 else f"{first}-{number}"
            earlier = [header for header in headers if header.variant == variant]
            seeds = {header.seed for header in earlier}
            seed = next(n for n in count() if n not in seeds) if run.seed is None else run.seed
            path = self._out / folder_name(variant, seed)
            if seed in seeds or any(h.spec.get("method") != run.spec["method"] for h in earlier):
                continue
            try:
                path.mkdir()  # which only one of several commands at once can do
            except FileExistsError:
                continue
            return RunFolder.create(
                path, name=self._name, variant=variant, seed=seed, spec=run.spec
            )
        raise AssertionError


@contextmanager
def _passing_signals(process: subprocess.Popen[bytes], has_terminal: bool) -> Iterator[None]:
    """Give each signal to the command exactly once, and let it decide whether to end.

    With a terminal, the command shares this process's group, so the keyboard reaches it by itself.
    Without one it has its own group, so a signal to this group does not reach it twice.
    """

    def pass_on(number: int, _: object) -> None:
        if not has_terminal:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, number)
        elif number not in _FROM_THE_KEYBOARD or _foreground_group() != os.getpgrp():
            process.send_signal(number)

    with ExitStack() as undo:
        for number in _PASSED_ON:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                undo.callback(signal.signal, number, signal.signal(number, pass_on))
        yield


def _foreground_group() -> int | None:
    """Return the process group that the terminal's keys signal, or None if there is no terminal."""
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno())
    except OSError:
        return None


def _accuracy(row: MetricsRow) -> str:
    """ACC is the mean over tasks. PyCIL prints the accuracy on all images, so say that too."""
    mean, pooled = f"{100 * row['acc']:.2f}", f"{100 * row['acc_pooled']:.2f}"
    return f"{row['classifier']} {mean}" + ("" if pooled == mean else f" ({pooled} of all images)")


def _say(text: str) -> None:
    with suppress(OSError):  # a closed pipe is the command's to notice
        complain(text, "stabgap")
