"""Commands that start things: demo, run, rerun, serve and submit."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import typer
from rich.filesize import decimal

from stabgap.errors import some
from stabgap_api.cli.common import (
    AsJson,
    CodeOption,
    ExperimentId,
    KeyOption,
    SetOption,
    SpecArgument,
    connected,
    count_runs,
    get,
    read_spec,
)
from stabgap_api.cli.output import complain, print_json, print_report, print_table, say
from stabgap_api.cli.progress import conclude, follow, how_to_follow

if TYPE_CHECKING:
    from stabgap.client import Client
    from stabgap_service.estimate import Estimate


def demo(overrides: SetOption = None) -> None:
    """See the stability gap in under a minute, offline."""
    from stabgap.recipes import recipes
    from stabgap.spec.parse import read
    from stabgap.spec.rewrite import with_overrides

    say("Training a small network on handwritten digits: five tasks of two classes, with replay.")
    document = with_overrides(read(recipes()["demo"].text), overrides or [])
    number = _run(lambda client: client.submit(document), as_json=False)
    # `make demo` leaves the virtual environment inactive, so say the name that works.
    on_path = any(Path(folder, "stabgap").exists() for folder in os.get_exec_path())
    command = "stabgap" if on_path else os.path.relpath(sys.argv[0])
    say("\nTry next:", "bold")
    steps = {
        f"plot {number} -k why -o why.png": "the parts of the fall, update by update",
        f"plot {number} -o gap.png": "the first task's accuracy through training",
        'sql "SELECT * FROM head_vs_nmc"': "every evaluation, head beside NMC",
        "run demo --set method=lwf": "another method; `catalog` lists them",
        "serve": "the dashboard: open the link that it prints",
    }
    for words, what in steps.items():
        say(f"  {command} {words:<33} # {what}")


def run(
    spec: SpecArgument,
    overrides: SetOption = None,
    code: CodeOption = None,
    key: KeyOption = None,
    as_json: AsJson = False,
) -> None:
    """Submit a spec, show its progress and print the report.

    Starts a service unless one is running. Exits 0 only if every run succeeded or was halved.
    Ctrl-C cancels the runs.
    """
    from stabgap.spec.expand import expand

    document = read_spec(spec, overrides)
    expand(document)  # what is plainly wrong is refused before a service starts
    _run(lambda client: client.submit(document, idempotency_key=key, code=code), as_json=as_json)


def rerun(
    experiment: ExperimentId,
    overrides: SetOption = None,
    code: CodeOption = None,
    best: Annotated[
        bool,
        typer.Option(
            "--best", help="Train only each sweep's best variant, and score it on test data."
        ),
    ] = False,
    classifier: Annotated[
        str | None, typer.Option(help="The classifier whose accuracy decides --best.")
    ] = None,
    wait: Annotated[bool, typer.Option(help="Follow the runs to their end, as `run` does.")] = True,
    as_json: AsJson = False,
) -> None:
    """Make a new experiment from an old one's spec and seeds, with its stored code or new."""
    if classifier and not best:
        raise typer.BadParameter("it only decides --best; add that.", param_hint="--classifier")

    def again(client: "Client") -> Any:
        return client.rerun(
            experiment, *(overrides or []), code=code, best=best and (classifier or True)
        )

    if wait:
        _run(again, as_json=as_json)
        return
    with connected() as client:
        found = again(client)
    _print_submitted(found, as_json)


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port to listen on, or 0 for any free one.")
    ] = 8000,
) -> None:
    """Run the service and its dashboard until Ctrl-C."""
    from stabgap_api.server import serving
    from stabgap_service.settings import load_settings

    with suppress(KeyboardInterrupt, SystemExit), serving(load_settings(), host, port) as service:
        # Only a terminal gets the token: anything else may well be a log.
        if sys.stdout.isatty():
            say(f"Dashboard: {dashboard_link(service.url, service.token)}", "bold")
        else:
            say(f"Serving at {service.url}; `stabgap token --link` prints the dashboard's link.")
        while True:
            time.sleep(3600)


def dashboard_link(url: str, token: str) -> str:
    return f"{url}/#token={quote(token, safe='')}"


def submit(
    spec: SpecArgument,
    overrides: SetOption = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the spec and list its runs, but queue nothing.")
    ] = False,
    code: CodeOption = None,
    key: KeyOption = None,
    as_json: AsJson = False,
) -> None:
    """Queue a spec and return at once."""
    document = read_spec(spec, overrides)
    with connected(create=True) as client:
        if dry_run:
            found = client.check(document, code=code)
        else:
            found = client.submit(document, idempotency_key=key, code=code)
    _print_submitted(found, as_json)


def _print_submitted(found: Any, as_json: bool) -> None:
    if as_json:
        print_json(found)
    elif found["id"] is None:
        print_table(["variant", "seed"], [(run["variant"], run["seed"]) for run in found["runs"]])
        say(f"\nThe spec is valid: {count_runs(len(found['runs']))}. Nothing was queued.")
        say(_estimate(found["estimate"], len(found["runs"])))
        for warning in found["warnings"]:
            complain(warning, "warning")
    else:
        number = found["id"]
        say(f"Experiment {number}: {count_runs(len(found['runs']))}. {how_to_follow(number)}")


def _estimate(cost: "Estimate", planned: int) -> str:
    if not cost["runs"]:
        return (
            "No similar run has succeeded on this service yet, so there is no estimate. "
            "A run of a single epoch would give one."
        )
    which = "they" if cost["runs"] == planned else f"{cost['runs']} of them"
    disk = "" if cost["bytes"] is None else f", and {decimal(cost['bytes'])} of weights"
    similar = f"run{'s' * (len(cost['like_runs']) > 1)} {some(map(str, cost['like_runs']))}"
    time_taken = timedelta(seconds=round(cost["seconds"]))
    return f"Going by the similar {similar}, {which} take about {time_taken} on one slot{disk}."


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Hold back a Ctrl-C until the block has ended. A second one takes effect at once."""
    usual, interrupted = signal.getsignal(signal.SIGINT), threading.Event()

    def defer(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, usual)
        complain("waiting for the service's answer, in order to cancel the runs.", "stopping")

    signal.signal(signal.SIGINT, defer if callable(usual) else usual)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if interrupted.is_set():
        raise KeyboardInterrupt


def train_to_the_end(start: Callable[["Client"], Any], *, silent: bool) -> Any:
    """Follow the experiment that `start` submits, and return it once it has ended."""
    with connected(dispatch=True) as client:
        number = None
        try:
            # The service would queue the runs all the same, and they can be cancelled only by id.
            with _interrupt_deferred():
                found = start(client)
                number = int(found["id"])
            if not silent:
                say(f"Experiment {number}: {count_runs(len(found['runs']))}.")
            return follow(client, f"/v1/experiments/{number}", silent=silent)
        except KeyboardInterrupt:
            if number is None:
                complain("the runs may have been queued; `stabgap list` shows them.", "stopped")
                raise typer.Exit(130) from None
            with connected() as still:
                still.cancel(number)
            complain(f"`stabgap retry {number}` queues its runs again.", "cancelled")
            raise typer.Exit(130) from None


def _run(start: Callable[["Client"], Any], *, as_json: bool) -> int:
    found = train_to_the_end(start, silent=as_json)
    number = int(found["id"])
    with connected() as client:
        report = get(client, f"/v1/experiments/{number}/report")
    if as_json:
        print_json(found | {"report": report})
    elif found["counts"]["succeeded"]:
        say()
        print_report(report)
    conclude(found)
    return number
