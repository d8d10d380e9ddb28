"""Following runs to their end: a live table on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, cast

import typer

from stabgap.errors import ServiceError
from stabgap.local_server import recorded_url
from stabgap.runs.events import ENDED
from stabgap_api.cli.common import connected, get
from stabgap_api.cli.output import complain, console, plain, say, table
from stabgap_service.reasons import Code
from stabgap_service.results.classifiers import shown_names

if TYPE_CHECKING:
    from stabgap.client import Client
    from stabgap_service.store.schemas import ExperimentDetails, Latest, ListedRun

_MOST_ROWS = 12
_LINE_SECONDS = 10
_NEAR_END_SECONDS = 3
_RECONNECT_SECONDS = 120
_ORDINARY_WAITS = (Code.STARTING, Code.NO_FREE_SLOT)


def how_to_follow(experiment: int) -> str:
    if recorded_url():
        return f"Follow with `stabgap watch {experiment}`."
    return (
        f"No service is running; `stabgap watch {experiment}` or `stabgap serve` starts the work."
    )


def follow(client: "Client", path: str, *, silent: bool = False) -> Any:
    """Watch to the end. If the service goes away, wait for it or start one to carry on."""
    from stabgap.client import may_pass

    with suppress(ServiceError):
        return watch(client, path, silent=silent)
    since = time.monotonic()
    while True:
        try:
            with connected(dispatch=True) as again:
                get(again, path)
                since = time.monotonic()
                return watch(again, path, silent=silent)
        except ServiceError as error:
            if not may_pass(error) or time.monotonic() - since > _RECONNECT_SECONDS:
                raise
            time.sleep(1)


def runs_of(found: "ExperimentDetails | ListedRun") -> "list[ListedRun]":
    """Return an experiment's runs, or the one run, since a command takes either."""
    return cast("list[ListedRun]", found.get("runs", [found]))


def conclude(found: "ExperimentDetails | ListedRun") -> None:
    """Exit 1, saying why, unless every run succeeded or was halved."""
    for run in [run for run in runs_of(found) if run["analysis_error"]][:10]:
        complain(
            f"run {run['id']} succeeded, but its analysis failed: {run['analysis_error']}\n"
            f"`stabgap analyze --run {run['id']}` queues it again.",
            "warning",
        )
    stopped = [run for run in runs_of(found) if run["status"] not in ("succeeded", "halved")]
    for run in stopped[:10]:
        complain(f"run {run['id']} {run['status']}: {run['reason']}")
    if stopped:
        raise typer.Exit(1)


def watch(client: "Client", path: str, *, silent: bool = False) -> dict[str, Any]:
    """Show an experiment or a run until it ends, and return its JSON."""
    loading = _Loading(client)
    with _display(silent) as show:
        while True:
            found = get(client, path)
            runs = runs_of(found)
            stuck = None
            if found["status"] not in ENDED and all(run["status"] != "running" for run in runs):
                cluster = get(client, "/v1/cluster")
                # A dispatcher that has only just been started is no news.
                stuck = None if cluster["reason_code"] == Code.NO_DISPATCHER else cluster["reason"]
            show(runs if silent else loading.with_news(runs), stuck)
            if found["status"] in ENDED:
                return dict(found)
            time.sleep(_pause(runs))


def _pause(runs: list["ListedRun"]) -> float:
    """Look more seldom while no end is near, since each look takes time from a local run."""
    reports = [run["progress"] for run in runs if run["status"] == "running"]
    left = min(((report and report.get("seconds_left")) or 0 for report in reports), default=0)
    return (1 if left > _NEAR_END_SECONDS else 0.25) + len(runs) / 2000


def where(run: "ListedRun") -> str:
    """Say how far a run has come, or why it waits or has stopped."""
    progress = run["progress"]
    if run["reason"] or run["status"] != "running":
        failure = run["analysis_error"] and f"an analysis failed: {run['analysis_error']}"
        return run["reason"] or failure or ("imported" if run["imported"] else "")
    if not progress:
        return "loading the data"
    if progress["phase"] == "analysis":
        return f"analysing task {progress['task']}/{progress['tasks']}"
    text = f"task {progress['task']}/{progress['tasks']}"
    # Online, a task is one epoch, which would say nothing. A command's epochs are not known.
    if progress.get("epochs", 1) != 1:
        text += f", epoch {progress['epoch']}/{progress['epochs']}"
    elif "step" in progress:
        text += f", step {progress['step']:,}"
    left = progress.get("seconds_left")
    return text if left is None else f"{text}, {timedelta(seconds=round(left))} left"


def latest(run: "ListedRun") -> dict[str, "Latest"]:
    """Return a run's newest scores under the classifiers' shown names, in their order."""
    found = run["latest"] or {}
    # A run stored without places has at most head, nmc and nmc_oracle, which sort as they should.
    labels = sorted(found, key=lambda label: (found[label].get("place", 0), label))
    return {name: found[label] for label, name in shown_names(labels).items()}


def percent(value: float | None) -> str:
    return "–" if value is None else f"{100 * value:z.1f}"


def run_table(runs: Sequence["ListedRun"]) -> tuple[list[str], list[list[object]]]:
    """Return a header and rows, with the figures that a report leads with."""
    rows: list[list[object]] = [
        [run["id"], run["variant"], run["seed"], run["status"], *_scores(run), where(run)]
        for run in runs
    ]
    return ["run", "variant", "seed", "status", "classifier", "ACC", "drop", ""], rows


def _scores(run: "ListedRun") -> list[str]:
    """Return the name, ACC and drop of the classifier that stands for a run, or blanks."""
    if not (found := run["latest"]) or not (label := run["predictor"]):
        return ["", "", ""]
    values = found[label]["acc"], found[label].get("drop")
    return [shown_names(found)[label], *("" if v is None else percent(v) for v in values)]


@contextmanager
def _display(silent: bool) -> Iterator[Callable[[list["ListedRun"], str | None], None]]:
    if silent or not sys.stdout.isatty():
        yield (lambda *_: None) if silent else _Lines().show
        return
    from rich.console import Group
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.text import Text

    def show(runs: list["ListedRun"], stuck: str | None) -> None:
        order = {"running": 0, "failed": 1, "queued": 2, "paused": 2}
        chosen = sorted(runs, key=lambda run: order.get(run["status"], 3))[:_MOST_ROWS]
        ended = sum(run["status"] in ENDED for run in runs)
        partly = sum(
            r["progress"]["fraction"] for r in runs if r["status"] == "running" and r["progress"]
        )
        rows = table(*run_table(sorted(chosen, key=lambda run: run["id"])))
        footer = Text(plain(stuck or f"{ended} of {len(runs)} runs have ended"), "dim")
        live.update(
            Group(rows, ProgressBar(len(runs), ended + partly, 60), Text(), footer), refresh=True
        )

    with Live(console=console(), auto_refresh=False, transient=True) as live:
        yield show


class _Loading:
    """What runs log before they train, such as a download's progress."""

    def __init__(self, client: "Client") -> None:
        self._client = client
        self._cursors: dict[int, int] = {}
        self._news: dict[int, str] = {}

    def with_news(self, runs: list["ListedRun"]) -> list["ListedRun"]:
        """Return the runs, with its newest line as the reason of each that is still loading."""
        loading = [r["id"] for r in runs if r["status"] == "running" and not r["progress"]]
        for run in loading[:_MOST_ROWS]:
            cursor = self._cursors.get(run)
            if lines := list(self._client.pages(f"/v1/runs/{run}/logs", cursor=cursor)):
                self._cursors[run] = lines[-1]["id"]
                if cursor is not None:  # what was there at first says only that it has begun
                    self._news[run] = lines[-1]["message"]
        news = {run: self._news[run] for run in loading if run in self._news}
        return [run | {"reason": run["reason"] or news.get(run["id"])} for run in runs]


class _Lines:
    """A line when a run changes status or task, and now and then in between."""

    def __init__(self) -> None:
        self._said: dict[int, tuple[object, float]] = {}
        self._stuck: str | None = None

    def show(self, runs: list["ListedRun"], stuck: str | None) -> None:
        if stuck and stuck != self._stuck:
            say(stuck)
        self._stuck = stuck
        for run in runs:
            ordinary = not run["reason"] or run["reason_code"] in _ORDINARY_WAITS
            if run["status"] == "queued" and ordinary:
                continue
            state = (run["status"], run["reason"], run["progress"] and run["progress"]["task"])
            before, when = self._said.get(run["id"], (None, 0.0))
            if state != before or (
                run["status"] == "running" and time.monotonic() - when > _LINE_SECONDS
            ):
                self._said[run["id"]] = (state, time.monotonic())
                name, acc, drop = _scores(run)
                figures = [acc and f"ACC {name} {acc}", drop and f"drop {drop}"]
                details = "; ".join(filter(None, [run["status"], where(run), *figures]))
                say(f"run {run['id']} ({run['variant']}, seed {run['seed']}): {details}")
