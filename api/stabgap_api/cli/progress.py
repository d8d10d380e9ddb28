"""Live progress: a table on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from stabgap.events import ENDED, Row
from stabgap_api.cli.output import console, say, table
from stabgap_api.cli.session import get

if TYPE_CHECKING:
    from stabgap.client import Client

_MOST_ROWS = 12
_LINE_SECONDS = 10


def watch(client: "Client", path: str, *, silent: bool = False) -> Row:
    """Show an experiment or a run until it ends, and return it."""
    with _display(silent) as show:
        while True:
            found = get(client, path)
            runs = found.get("runs", [found])
            stuck = None
            if found["status"] not in ENDED and all(run["status"] != "running" for run in runs):
                stuck = get(client, "/v1/cluster")["reason"]
            # A dispatcher that has only just been started is no news.
            show(runs, None if stuck == "no dispatcher is running" else stuck)
            if found["status"] in ENDED:
                return dict(found)
            time.sleep(0.25 + len(runs) / 2000)


def where(run: Row) -> str:
    progress = run["progress"]
    if run["reason"] or run["status"] != "running":
        return run["reason"] or ""
    if not progress:
        return "loading the data"
    if progress["phase"] == "analysis":
        return f"analysing stage {progress['task']}/{progress['tasks']}"
    text = "task {task}/{tasks}, epoch {epoch}/{epochs}".format_map(progress)
    left = progress["seconds_left"]
    return text if left is None else f"{text}, {_duration(left)} left"


def scores(run: Row, measure: str) -> str:
    """Head against NMC."""
    latest = run["latest"] or {}
    values = [latest.get(name, {}).get(measure) for name in ("head", "nmc")]
    if all(value is None for value in values):
        return ""
    return " / ".join("–" if value is None else f"{100 * value:z.1f}" for value in values)


HEADER = ("run", "variant", "seed", "status", "ACC head / NMC", "SG head / NMC", "")


def cells(run: Row) -> list[object]:
    figures = [scores(run, "acc"), scores(run, "sg")]
    return [run["id"], run["variant"], run["seed"], run["status"], *figures, where(run)]


@contextmanager
def _display(silent: bool) -> Iterator[Callable[[list[Row], str | None], None]]:
    if silent or not sys.stdout.isatty():
        yield (lambda *_: None) if silent else _Lines().show
        return
    from rich.console import Group
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.text import Text

    from stabgap_api.cli.output import plain

    def show(runs: list[Row], stuck: str | None) -> None:
        order = {"running": 0, "failed": 1, "queued": 2}
        chosen = sorted(runs, key=lambda run: order.get(run["status"], 3))[:_MOST_ROWS]
        ended = sum(run["status"] in ENDED for run in runs)
        partly = sum(
            r["progress"]["fraction"] for r in runs if r["status"] == "running" and r["progress"]
        )
        rows = table(HEADER, map(cells, sorted(chosen, key=lambda run: run["id"])))
        footer = Text(plain(stuck or f"{ended} of {len(runs)} runs have ended"), "dim")
        live.update(
            Group(rows, ProgressBar(len(runs), ended + partly, 60), Text(), footer), refresh=True
        )

    with Live(console=console(), auto_refresh=False, transient=True) as live:
        yield show


class _Lines:
    """A line when a run changes status or task, and now and then in between."""

    def __init__(self) -> None:
        self._said: dict[int, tuple[object, float]] = {}
        self._stuck: str | None = None

    def show(self, runs: list[Row], stuck: str | None) -> None:
        if stuck and stuck != self._stuck:
            say(stuck)
        self._stuck = stuck
        for run in runs:
            if run["status"] == "queued" and (run["reason"] or "waiting for a").startswith(
                "waiting for a"
            ):
                continue
            state = (run["status"], run["reason"], (run["progress"] or {}).get("task"))
            before, when = self._said.get(run["id"], (None, 0.0))
            if state != before or (
                run["status"] == "running" and time.monotonic() - when > _LINE_SECONDS
            ):
                self._said[run["id"]] = (state, time.monotonic())
                figures = [
                    f"{m.upper()} head / NMC {s}" for m in ("acc", "sg") if (s := scores(run, m))
                ]
                details = "; ".join(filter(None, [run["status"], where(run), *figures]))
                say(f"run {run['id']} ({run['variant']}, seed {run['seed']}): {details}")


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return (
        f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"
    )
