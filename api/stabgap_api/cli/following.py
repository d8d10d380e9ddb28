"""Following an experiment or a run to its end, and what a command says of that end."""

import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

import typer

from stabgap.errors import ServiceError
from stabgap_api.cli.output import complain
from stabgap_api.cli.progress import watch
from stabgap_api.cli.session import (
    connected,
    get,
    service_is_up,
)

if TYPE_CHECKING:
    from stabgap.client import Client
    from stabgap_service.store import shapes

_RECONNECT_SECONDS = 120


def how_to_follow(experiment: int) -> str:
    if service_is_up():
        return f"Follow with `stabgap watch {experiment}`."
    return (
        f"No service is running; `stabgap watch {experiment}` or `stabgap serve` starts the work."
    )


def follow(client: "Client", path: str, *, silent: bool = False) -> Any:
    """Watch to the end. If the service goes away, wait for it or carry on with one of our own."""
    from stabgap.connection import passes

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
            if not passes(error) or time.monotonic() - since > _RECONNECT_SECONDS:
                raise
            time.sleep(1)


def runs_of(found: "shapes.Experiment | shapes.ListedRun") -> "list[shapes.ListedRun]":
    """A command takes an experiment or one run."""
    return cast("list[shapes.ListedRun]", found.get("runs", [found]))


def conclude(found: "shapes.Experiment | shapes.ListedRun") -> None:
    """Exit 1, saying why, unless everything succeeded."""
    for own in [own for own in runs_of(found) if own["analysis_error"]][:10]:
        complain(
            f"run {own['id']} succeeded, but its analysis failed: {own['analysis_error']}\n"
            f"`stabgap analyze --run {own['id']}` queues it again.",
            "warning",
        )
    stopped = [own for own in runs_of(found) if own["status"] != "succeeded"]
    stopped = [own for own in stopped if own["status"] != "halved"]
    for own in stopped[:10]:
        complain(f"run {own['id']} {own['status']}: {own['reason']}")
    if stopped:
        raise typer.Exit(1)
