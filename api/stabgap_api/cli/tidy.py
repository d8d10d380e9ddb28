"""Commands that keep many experiments in order: edit, du and prune."""

import sys
from typing import Annotated, Literal

import typer

from stabgap.errors import StabgapError
from stabgap_api.cli.control import Required
from stabgap_api.cli.output import print_json, print_table, say
from stabgap_api.cli.session import AsJson, connected, get


def edit(
    experiment: Required,
    name: Annotated[str | None, typer.Option(help="A new name.")] = None,
    tag: Annotated[list[str] | None, typer.Option(help="Add this tag.")] = None,
    untag: Annotated[list[str] | None, typer.Option(help="Remove this tag.")] = None,
    notes: Annotated[str | None, typer.Option(help="New notes; '' removes them.")] = None,
    as_json: AsJson = False,
) -> None:
    """Change an experiment's name, tags or notes."""
    if (name, notes) == (None, None) and not (tag or untag):
        raise StabgapError("say what to change: --name, --tag, --untag or --notes.")
    path, tags = f"/v1/experiments/{experiment}", None
    with connected() as client:
        if tag or untag:
            had = get(client, path, with_runs=False)["tags"]
            if absent := [own for own in untag or () if own not in had]:
                raise StabgapError(f"experiment {experiment} has no tag {absent[0]!r}.")
            tags = [own for own in dict.fromkeys([*had, *(tag or ())]) if own not in (untag or ())]
        body = {"name": name, "tags": tags, "notes": notes}
        found = client.request("PATCH", path, json=body).json()
    if as_json:
        print_json(found)
    else:
        say(f"Changed experiment {experiment}.")


def du(as_json: AsJson = False) -> None:
    """Show the disk that each experiment's weights and checkpoints take, the largest first."""
    from rich.filesize import decimal

    with connected() as client:
        found = get(client, "/v1/disk")["items"]
    if as_json:
        print_json(found)
        return
    kinds = ("weights_bytes", "checkpoint_bytes")
    rows = [[e["id"], e["name"], e["owner"], *(decimal(e[kind]) for kind in kinds)] for e in found]
    rows.append(["", "all", "", *(decimal(sum(e[kind] for e in found)) for kind in kinds)])
    print_table(["id", "name", "owner", "weights", "checkpoints"], rows, labels=3)


def prune(
    experiment: Required,
    keep: Annotated[
        Literal["last", "none"], typer.Option(help="The last task's weights, or none.")
    ] = "last",
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
) -> None:
    """Delete the weights of an experiment's succeeded runs. All rows stay."""
    from rich.filesize import decimal

    with connected() as client:
        if not yes and sys.stdin.isatty():
            which = "all weights" + " but the last task's" * (keep == "last")
            typer.confirm(f"Delete {which} of experiment {experiment}?", abort=True)
        path = f"/v1/experiments/{experiment}/prune"
        gone = client.request("POST", path, json={"keep": keep}).json()
    say(f"Freed {decimal(gone['bytes'])} of experiment {experiment}.")
