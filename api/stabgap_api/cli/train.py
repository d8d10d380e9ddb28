"""`stabgap train`: a spec's runs in this process, with no Ray and no database."""

import bdb
import os
import shlex
import tempfile
import time
import traceback
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stabgap.errors import GpuFaultError, SpecError, StabgapError, UnsupportedGpuError, some
from stabgap.runs.events import Event
from stabgap_api.cli.common import SetOption, SpecArgument, count_runs, read_spec
from stabgap_api.cli.output import complain, print_table, say, say_paragraphs
from stabgap_api.cli.progress import percent
from stabgap_api.cli.signals import StopSignals

if TYPE_CHECKING:
    from stabgap.runs.folder import History
    from stabgap.training.planning import PlannedRun
    from stabgap_service.settings import Settings

_LINE_SECONDS = 10


def train(
    spec: SpecArgument,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="DIR", help="Write each run's folder in here."),
    ] = None,
    index: Annotated[
        int | None,
        typer.Option(
            min=0, metavar="N", help="Train only run N, counting from 0, as in a job array."
        ),
    ] = None,
    count: Annotated[
        bool, typer.Option("--count", help="Print the number of runs, and train none.")
    ] = False,
    overrides: SetOption = None,
    device: Annotated[
        str | None, typer.Option(help="Train on cpu or cuda; by default, on a GPU if there is one.")
    ] = None,
) -> None:
    """Train a spec's runs in this process, each in its own folder. Run it again to resume.

    It needs no service, so breakpoint() and print work. Exits 0 only if every run succeeded.
    On SIGUSR1 or SIGTERM it makes a checkpoint, and exits with 128 plus the signal's number.
    """
    from stabgap.spec.expand import expand, tuning_of

    if out is None and not count:
        raise typer.BadParameter("say where the run folders go.", param_hint="--out")
    document = read_spec(spec, overrides)
    variants, seeds = expand(document)
    total = len(variants) * len(seeds)
    if tuning_of(document).halve_after:
        raise SpecError(
            "tuning.halve_after",
            "halving needs the service; use `stabgap run`, or --set tuning.halve_after=[].",
        )
    if count or out is None:
        print(total)
        return
    if index is not None and index >= total:
        raise StabgapError(
            f"--index {index} is past the spec's {count_runs(total)}; use 0 to {total - 1}."
        )

    from stabgap.training.planning import plan
    from stabgap_service.settings import load_settings

    _check_device(device)
    _load_plugins()
    out, settings = out.expanduser(), load_settings()
    planned = plan(document, out, settings.data_root)
    chosen = planned if index is None else [planned[index]]
    # Every folder is looked at first, so that a refusal does not come after hours of training.
    waiting = [run for run in chosen if not ((past := run.history()) and past.finished)]
    if len(waiting) < len(chosen):
        say(f"{count_runs(len(chosen) - len(waiting))} had finished.")
    try:
        _train_all(waiting, total, device, settings)
    except (KeyboardInterrupt, bdb.BdbQuit):
        complain("the same command resumes from the last checkpoint.", "stopped")
        raise typer.Exit(130) from None
    _sum_up(chosen, out)


def _check_device(device: str | None) -> None:
    from stabgap.gpu_faults import old_driver
    from stabgap.runtime import usable_devices

    if device != "cpu" and (problem := old_driver()):
        if device:
            raise UnsupportedGpuError(problem)
        complain(f"{problem} Until then, no run can use the GPU.", "warning")
    known = usable_devices()
    if device is not None and device not in known:
        raise StabgapError(f"torch sees no --device {device} here; use one of: {some(known)}.")


def _load_plugins() -> None:
    from stabgap.resolve.catalog import require_plugins

    try:
        require_plugins()
    except StabgapError as error:
        traceback.print_exception(error.__cause__)
        raise


def _train_all(
    runs: list["PlannedRun"], total: int, device: str | None, settings: "Settings"
) -> None:
    from stabgap.gpu_faults import naming_gpu_errors
    from stabgap.training.run import train_in_folder

    with ExitStack() as stack:
        signals, first_tasks = stack.enter_context(StopSignals()), None
        if settings.share_first_task and len({run.header.variant for run in runs}) > 1:
            out = runs[0].path.parent
            try:
                out.mkdir(parents=True, exist_ok=True)
                cache = tempfile.TemporaryDirectory(dir=out, prefix=".first-tasks-")
            except OSError as error:
                raise StabgapError(f"cannot write to {out}: {error.strerror}.") from None
            first_tasks = Path(stack.enter_context(cache))
        for run in runs:
            named = f"{run.header.variant}, seed {run.header.seed}"
            say(f"Run {run.header.index + 1} of {total} ({named}), in {run.path}", "bold")
            narrator = _Narrator()
            try:
                with naming_gpu_errors():
                    for event in train_in_folder(run, settings.data_root, device, first_tasks):
                        narrator.tell(event)
                        signals.exit_after(event)
            except (bdb.BdbQuit, BrokenPipeError):
                raise
            except (GpuFaultError, UnsupportedGpuError) as error:
                # CUDA keeps such an error for the life of the process, so later runs would fail.
                complain(str(error))
                if run is not runs[-1]:
                    complain("this process cannot use the GPU, so no other run starts.", "stopped")
                return
            except StabgapError as error:
                complain(str(error))
            except Exception:  # most often a plug-in's, whose author needs to see where
                traceback.print_exc()


class _Narrator:
    """Prints plain lines, which a plug-in's own prints and a debugger's prompt cannot upset."""

    def __init__(self) -> None:
        self._said = time.monotonic()

    def tell(self, event: Event) -> None:
        from stabgap.runs.folder import task_end_rows

        data = event.data
        match event.kind:
            case "started":
                self._say(f"On {data['device']}, threads: {data['threads']}.")
            case "log" if data["level"] == "info":
                self._say(data["message"])
            case "log":
                complain(data["message"], data["level"])
            case "evaluation":
                if ends := task_end_rows(event):
                    scores = ", ".join(f"{r['classifier']} {percent(r['acc'])}" for r in ends)
                    self._say(f"Task {ends[0]['task']} ended. ACC: {scores}")
            case "trained":
                self._say("Trained; the analyses follow.")
            case "progress" if time.monotonic() - self._said > _LINE_SECONDS:
                left = data.get("seconds_left")
                epoch = f", epoch {data['epoch']}/{data['epochs']}" if "epoch" in data else ""
                rest = "" if left is None else f", {left / 60:.1f} min left"
                self._say(f"Task {data['task']}/{data['tasks']}, {data['phase']}{epoch}{rest}")

    def _say(self, text: str) -> None:
        say(f"  {text}")
        self._said = time.monotonic()


def _sum_up(runs: list["PlannedRun"], out: Path) -> None:
    problems = []
    by_variant: dict[str, list[History]] = {}
    for run in runs:
        history = run.history()
        succeeded = history is not None and history.state.status == "succeeded"
        if history and succeeded:
            by_variant.setdefault(run.header.variant, []).append(history)
        if problem := _problem(history):
            problems.append((f"{run.path}: {problem}", succeeded))
    if by_variant:
        _print_results(by_variant)
        say(f"For the report and figures: stabgap import {shlex.quote(os.fspath(out))}")
    for text, succeeded in problems:
        complain(text, "warning" if succeeded else "error")
    if not all(succeeded for _, succeeded in problems):
        raise typer.Exit(1)


def _problem(history: "History | None") -> str | None:
    if history and history.finished:
        return None
    if not (history and history.failure):
        return "it has not finished; the same command resumes it."
    what = "it trained, but its analysis failed" if history.state.trained else "it failed"
    return f"{what}: {history.failure['reason']}"


def _print_results(by_variant: dict[str, list["History"]]) -> None:
    """Print each run's figures, and then the sentences that open a report."""
    from stabgap_service.results.sentences import fall_in_folders, opening

    rows, falls = [], []
    for variant, histories in by_variant.items():
        falls.append(fall_in_folders(variant, histories))
        for history, values in zip(histories, falls[-1].runs, strict=True):
            for row in history.last_task_end:
                label = row["classifier"]
                figures = (row["acc"], values.get(label, {}).get("drop"), row["sg"])
                rows.append((variant, history.header.seed, label, *map(percent, figures)))
    say()
    print_table(["variant", "seed", "classifier", "ACC", "drop", "SG"], rows, 3)
    say("\nIn percent. The drop is a mean over task switches; ACC and SG are of the last task.\n")
    say_paragraphs(opening(falls, named=len(falls) > 1))
