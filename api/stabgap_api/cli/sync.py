"""`stabgap sync`, which copies an experiment to another tracker."""

import time
from importlib import import_module
from typing import Annotated, Literal

import typer

from stabgap.errors import StabgapError
from stabgap.runs.events import ENDED
from stabgap_api.cli.common import connected
from stabgap_api.cli.control import Required
from stabgap_api.cli.output import say

_FOLLOW_SECONDS = 10


def sync(
    experiment: Required,
    tracker: Annotated[Literal["tensorboard", "mlflow", "wandb"], typer.Argument()],
    to: Annotated[
        str | None, typer.Option(help="TensorBoard's folder, MLflow's URI, or W&B's project.")
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Go on until the experiment has ended.")
    ] = False,
) -> None:
    """Copy an experiment's rows and settings to another tracker. Repeat it to update them."""
    from stabgap_api.trackers.copying import copy

    try:
        module = import_module(f"stabgap_api.trackers.{tracker}")
    except ImportError as error:
        raise StabgapError(f"{error}; install it with pip install 'stabgap[{tracker}]'.") from None
    target = getattr(module, f"{tracker.capitalize()}Tracker")(to)
    seen: dict[int, object] = {}
    points = 0
    with connected(dispatch=follow) as client:
        while True:
            found = client.experiment(experiment)
            for run in found["runs"]:
                if not run["attempt"] or seen.get(run["id"]) == run:
                    continue
                try:
                    points += copy(client, found, run["id"], target)
                except StabgapError:
                    raise
                except Exception as error:  # each library has errors of its own
                    raise StabgapError(f"{tracker} did not take run {run['id']}: {error}") from None
                seen[run["id"]] = run
            if not follow or found["status"] in ENDED:
                break
            time.sleep(_FOLLOW_SECONDS)
    say(f"Copied {points:,} new points of experiment {experiment} to {tracker}.")
