"""Commands that look after experiments, tokens, the database, the data and the machines."""

import math
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote

import typer
from rich.filesize import decimal

from stabgap.errors import StabgapError
from stabgap.local_server import recorded_url
from stabgap_api.cli.common import (
    AsJson,
    ExperimentId,
    SetOption,
    SpecArgument,
    Yes,
    connected,
    get,
    read_spec,
)
from stabgap_api.cli.output import complain, local_time, print_json, print_table, say
from stabgap_api.cli.progress import where
from stabgap_api.cli.start import dashboard_link

token = typer.Typer()
db = typer.Typer(no_args_is_help=True, help="Upgrade, back up or adopt the database.")
data = typer.Typer(no_args_is_help=True, help="Check data before queueing anything.")
_STYLES = {"warning": "yellow", "stop": "red"}
_RESOURCES = ("cpus", "gpus")
_QUEUED_SHOWN = 10


def edit(
    experiment: ExperimentId,
    name: Annotated[str | None, typer.Option(help="Rename the experiment.")] = None,
    tag: Annotated[list[str] | None, typer.Option(help="Add this tag.")] = None,
    untag: Annotated[list[str] | None, typer.Option(help="Remove this tag.")] = None,
    notes: Annotated[str | None, typer.Option(help="Replace the notes; '' removes them.")] = None,
    as_json: AsJson = False,
) -> None:
    """Change an experiment's name, tags or notes."""
    if (name, notes) == (None, None) and not (tag or untag):
        raise StabgapError("say what to change: --name, --tag, --untag or --notes.")
    path, tags, was = f"/v1/experiments/{experiment}", None, {}
    with connected() as client:
        if tag or untag:
            had = was["tags"] = get(client, path, with_runs=False)["tags"]
            removed = untag or []
            if absent := [label for label in removed if label not in had]:
                raise StabgapError(f"experiment {experiment} has no tag {absent[0]!r}.")
            tags = [label for label in dict.fromkeys(had + (tag or [])) if label not in removed]
        body = {"name": name, "tags": tags, "notes": notes, "was": was}
        found = client.request("PATCH", path, json=body).json()
    if as_json:
        print_json(found)
    else:
        say(f"Changed experiment {experiment}.")


def du(as_json: AsJson = False) -> None:
    """Show the disk space of each experiment's weights and checkpoints, and of the cache."""
    with connected() as client:
        answer = get(client, "/v1/disk")
    found, cache = answer["items"], answer["cache"]
    if as_json:
        print_json(found)
        return
    kinds = ("weights_bytes", "checkpoint_bytes")
    rows = [[e["id"], e["name"], e["owner"], *(decimal(e[kind]) for kind in kinds)] for e in found]
    rows.append(["", "all", "", *(decimal(sum(e[kind] for e in found)) for kind in kinds)])
    print_table(["id", "name", "owner", "weights", "checkpoints"], rows, labels=3)
    total = f"{decimal(sum(cache['bytes'].values()))} of {decimal(cache['budget_bytes'])}"
    parts = ", ".join(f"{kind} {decimal(size)}" for kind, size in cache["bytes"].items() if size)
    say(f"The cache on the service's machine takes {total} ({parts or 'empty'}).")


def prune(
    experiment: ExperimentId,
    keep: Annotated[
        Literal["last", "none"], typer.Option(help="Keep the last task's weights, or none.")
    ] = "last",
    yes: Yes = False,
) -> None:
    """Delete the weights of an experiment's succeeded runs. All rows stay."""
    with connected() as client:
        if not yes and sys.stdin.isatty():
            which = "all weights but the last task's" if keep == "last" else "all weights"
            typer.confirm(f"Delete {which} of experiment {experiment}?", abort=True)
        path = f"/v1/experiments/{experiment}/prune"
        gone = client.request("POST", path, json={"keep": keep}).json()
    say(f"Freed {decimal(gone['bytes'])} of experiment {experiment}.")


TokenName = Annotated[str, typer.Argument(help="The person's name, which marks their experiments.")]


@token.callback(invoke_without_command=True)
def show(
    context: typer.Context,
    link: Annotated[
        bool, typer.Option("--link", help="Print the dashboard's link, with the token in it.")
    ] = False,
) -> None:
    """Print the service's own token, or manage named ones."""
    if context.invoked_subcommand:
        return
    from stabgap_service.settings import load_settings

    value = load_settings().access_token()
    if not link:
        print(value)
    elif url := recorded_url():
        print(dashboard_link(url, value))
    else:
        raise StabgapError("no service is running; start `stabgap serve`.")


@token.command()
def create(
    name: TokenName,
    role: Annotated[
        Literal["user", "admin", "reader"],
        typer.Option(help="An admin may change any experiment, a user their own, a reader none."),
    ] = "user",
    may_send_code: Annotated[
        bool,
        typer.Option(
            "--may-send-code", help="Let its holder send code, which has the service's rights."
        ),
    ] = False,
) -> None:
    """Make a named token and print it."""
    asked = {"name": name, "role": role, "may_send_code": may_send_code}
    with connected(create=True) as client:
        made = client.request("POST", "/v1/tokens", json=asked).json()
    print(made["token"])
    complain("this token is not stored, and cannot be shown again.", "note")


@token.command("list")
def list_(as_json: AsJson = False) -> None:
    """List the named tokens."""
    with connected() as client:
        found = get(client, "/v1/tokens")["items"]
    if as_json:
        print_json(found)
    elif found:
        rights = {True: "yes", False: "no"}
        rows = [
            (row["name"], row["role"], rights[row["may_send_code"]], local_time(row["created_at"]))
            for row in found
        ]
        print_table(["name", "role", "may send code", "created"], rows)
    else:
        say("No named tokens.")


@token.command()
def revoke(name: TokenName) -> None:
    """Revoke a named token. Its holder's experiments go on."""
    with connected() as client:
        client.request("DELETE", f"/v1/tokens/{quote(name, safe='')}")
    say(f"Revoked the token of {name}.")


@db.command()
def upgrade() -> None:
    """Create the database or bring it to the present format, and set up the SQL login."""
    import stabgap_migrations
    from stabgap_service.db.query import create_reader
    from stabgap_service.db.schema import open_database
    from stabgap_service.settings import load_settings

    database = open_database(load_settings())
    say(f"The database is at revision {stabgap_migrations.HEAD}.")
    if database.settings.sql_url and not database.is_sqlite:
        say(f"The login {create_reader(database)} may select the result tables.")


@db.command()
def backup(
    target: Annotated[Path, typer.Argument(help="The file to write, which must not exist.")],
) -> None:
    """Copy the database; safe while the service runs. Artifacts are not included."""
    from stabgap_service.db import schema
    from stabgap_service.db.database import Database
    from stabgap_service.settings import load_settings

    database = Database(load_settings())
    if database.is_sqlite and not database.file.exists():
        raise StabgapError(f"there is no database at {database.file}; check STABGAP_HOME.")
    schema.backup(database, target.expanduser())
    say(f"Wrote {target}")


@db.command()
def adopt() -> None:
    """Let a database that was moved delete the files that it made in its old place.

    Never use it while the original is still in use.
    """
    from stabgap_service import artifact_store
    from stabgap_service.db.schema import open_database
    from stabgap_service.settings import load_settings

    artifact_store.adopt(open_database(load_settings()))
    say("This database now owns all of its files.")


@data.command()
def check(spec: SpecArgument, overrides: SetOption = None, as_json: AsJson = False) -> None:
    """Read a spec's data and weights here, and list its classes, tasks and every problem file."""
    document = read_spec(spec, overrides)
    from stabgap.data.source import data_root_of
    from stabgap.resolve.inspect import inspect_data

    root = data_root_of()
    found = inspect_data(document, root, lambda line: print(line, file=sys.stderr))
    if as_json:
        print_json(found)
    else:
        for variant in found:
            _print_data(variant, with_label=len(found) > 1)
    if any(variant["unreadable"] and not variant["skip_unreadable"] for variant in found):
        raise StabgapError(
            "mend or remove the unreadable files, or set data.skip_unreadable: true."
        )


def _print_data(variant: Mapping[str, Any], *, with_label: bool) -> None:
    label = f", variant {variant['variant']}" if with_label else ""
    classes = f"{variant['classes']} classes {variant['inputs']}"
    say(f"{variant['dataset']}{label}: {classes}, seed {variant['seed']}\n", "bold")
    rows = [
        (task["task"], task["train"], task["evaluated"], ", ".join(task["classes"]))
        for task in variant["tasks"]
    ]
    print_table(["task", "train", variant["split"], "classes"], rows)
    say()
    unreadable = variant["unreadable"]
    for line in (*variant["notes"], *unreadable):
        say(line, "yellow")
    say(f"{len(unreadable)} unreadable files." if unreadable else "Every file is readable.")


def cluster(as_json: AsJson = False) -> None:
    """Show the nodes, the GPUs that are held out, and whose runs are running or come next."""
    with connected() as client:
        found = get(client, "/v1/cluster")
    if as_json:
        print_json(found)
        return
    if found["reason"]:
        say(f"No run can start: {found['reason']}", "yellow")
    if nodes := found["nodes"]:
        rows = [
            [node["host"], *(f"{node[f'{kind}_used']:g} of {node[kind]}" for kind in _RESOURCES)]
            for node in nodes
        ]
        print_table(["host", "CPUs in use", "GPUs in use"], rows, labels=1)
    for node in nodes:
        for held in node["held_out"]:
            which = f"GPU {held['gpu']} of {node['host']}"
            say(f"{which} is held out ({local_time(held['found_at'])}): {held['reason']}", "yellow")
    counts = found["counts"]["runs"]
    say(f"\nRuns: {counts['running']:,} running, {counts['queued']:,} queued.")
    if shown := [*found["running"], *found["queue"][:_QUEUED_SHOWN]]:
        columns = ["experiment", "owner", "variant", "seed", "status"]
        rows = [[run["id"], *(run[key] for key in columns), where(run)] for run in shown]
        print_table(["run", *columns, ""], rows)


def doctor(as_json: AsJson = False) -> None:
    """Say what on this machine would stop or slow a run, and what to do about it.

    Exits 1 if something would stop one.
    """
    from stabgap_service.doctor import examine

    found = []
    for topic, (level, text) in examine():
        found.append({"topic": topic, "level": level, "text": text})
        if not as_json:
            say(f"{level:<8} {topic:<10} {text}", _STYLES.get(level))
    counts = Counter(finding["level"] for finding in found)
    if as_json:
        print_json(found)
    else:
        verdict = "Mend each `stop` first" if counts["stop"] else "Nothing would stop a run"
        say(f"\n{verdict}. Warnings: {counts['warning']}.", "bold")
    if counts["stop"]:
        raise typer.Exit(1)


def worker(
    cpus: Annotated[int | None, typer.Option(min=1, help="Offer at most this many CPUs.")] = None,
    gpus: Annotated[int | None, typer.Option(min=0, help="Offer at most this many GPUs.")] = None,
    leave_after: Annotated[
        int | None,
        typer.Option(min=1, metavar="SECONDS", help="Exit after this many seconds without a run."),
    ] = None,
) -> None:
    """Train the service's runs on this machine, or in this Slurm allocation, until stopped.

    When it ends, its runs go to another worker at no cost in retries.
    """
    from stabgap_service.settings import load_settings
    from stabgap_workers.worker import Worker

    settings = load_settings()
    node = Worker(settings.home, settings.ray_address, cpus, gpus, leave_after or math.inf)
    with suppress(KeyboardInterrupt):
        node.run(say, lambda problem: complain(problem, "waiting"))
        say(f"Leaving after {leave_after} s without a run.")
