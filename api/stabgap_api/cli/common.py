"""Reaching a service, and the arguments that commands share."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stabgap.errors import StabgapError
from stabgap.local_server import SQLITE_FILE, home_folder, recorded_url

if TYPE_CHECKING:
    from stabgap.client import Client

ExperimentId = Annotated[int, typer.Argument(metavar="EXPERIMENT", help="An experiment's id.")]
ExperimentArgument = Annotated[
    int | None, typer.Argument(metavar="[EXPERIMENT]", help="An experiment's id.")
]
RunOption = Annotated[
    int | None, typer.Option("--run", help="Take the run with this id, in place of an experiment.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Delete without asking first.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
SpecArgument = Annotated[
    str, typer.Argument(help="A JSON or YAML file, a recipe's name, or - for standard input.")
]
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Override a field of the spec, as in training.lr=0.01."
    ),
]
CodeOption = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        help="Store this folder's Python files with the experiment, and run that copy. A spec with "
        "`command` gets its configuration files too.",
    ),
]


def _sendable(key: str | None) -> str | None:
    """Check a key. An empty one, as from an unset variable, would make a second experiment."""
    if key is not None and not re.fullmatch(r"[!-~]([ -~]{0,253}[!-~])?", key):
        raise typer.BadParameter(
            f"{key[:60]!r} cannot be a key; use 1 to 255 printable ASCII characters, with no space "
            "at either end."
        )
    return key


KeyOption = Annotated[
    str | None,
    typer.Option(
        "--key",
        callback=_sendable,
        help="Name the submission, so that repeating it continues that experiment.",
    ),
]


@contextmanager
def connected(*, dispatch: bool = False, create: bool = False) -> Iterator["Client"]:
    """Connect to the running service, or else start one in this process.

    Only `dispatch` starts Ray for it, and only that or `create` makes a database that is missing.
    """
    from stabgap.client import Client

    if url := recorded_url():
        with Client(url) as client:
            yield client
        return
    stored = os.environ.get("STABGAP_DATABASE_URL") or (home_folder() / SQLITE_FILE).exists()
    if not (stored or dispatch or create):
        raise StabgapError(
            f"no service is running and {home_folder()} holds no database; run `stabgap demo` or "
            "`stabgap serve`, or set STABGAP_HOME or STABGAP_URL."
        )
    from stabgap_api.server import serving
    from stabgap_service.settings import load_settings

    with (
        serving(load_settings(), dispatch=dispatch, quiet=True) as running,
        Client(running.url, running.token) as client,
    ):
        yield client


def count_runs(count: int) -> str:
    return f"{count} run{'s' * (count != 1)}"


def route(experiment: int | None, run: int | None) -> str:
    """Return the path of the experiment or the run, whichever the command was given."""
    if (experiment is None) == (run is None):
        raise StabgapError("give an experiment's id, or --run ID; `stabgap list` shows them.")
    return f"/v1/experiments/{experiment}" if run is None else f"/v1/runs/{run}"


def get(client: "Client", path: str, **parameters: Any) -> Any:
    return client.request("GET", path, params=parameters).json()


def read_spec(spec: str, overrides: list[str] | None) -> dict[str, Any]:
    from stabgap.recipes import recipes
    from stabgap.spec.extends import load
    from stabgap.spec.parse import MAX_BYTES
    from stabgap.spec.rewrite import with_overrides

    if spec == "-":
        document = load(sys.stdin.buffer.read(MAX_BYTES + 1))
    elif spec in recipes() and not Path(spec).is_file():
        document = load(recipes()[spec].text)
    else:
        document = load(Path(spec))
    return with_overrides(document, overrides or [])
