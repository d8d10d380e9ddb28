"""Commands that work on this machine's files: db and data."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from stabgap.errors import StabgapError
from stabgap_api.cli.output import print_json, print_table, say
from stabgap_api.cli.session import AsJson, Overrides, Spec, read_spec

db = typer.Typer(no_args_is_help=True, help="Upgrade, back up or adopt the database.")
data = typer.Typer(no_args_is_help=True, help="Check data before queueing anything.")


@db.command()
def upgrade() -> None:
    """Create the database or bring it to the present format, and set up the SQL login."""
    import stabgap_migrations
    from stabgap_service.db.reader import create_reader
    from stabgap_service.db.schema import open_database
    from stabgap_service.settings import load_settings

    database = open_database(load_settings())
    say(f"The database is at revision {stabgap_migrations.HEAD}.")
    if database.settings.sql_url and not database.is_sqlite:
        say(f"The login {create_reader(database)} may select the result tables.")


@db.command()
def backup(target: Annotated[Path, typer.Argument(help="A new file.")]) -> None:
    """Copy the database; safe while the service runs. Artifacts are not included."""
    from stabgap_service.db import backups
    from stabgap_service.db.database import Database
    from stabgap_service.settings import load_settings

    database = Database(load_settings())
    if database.is_sqlite and not database.file.exists():
        raise StabgapError(f"there is no database at {database.file}; check STABGAP_HOME.")
    backups.backup(database, target.expanduser())
    say(f"Wrote {target}")


@db.command()
def adopt() -> None:
    """Let a database that was moved delete the files that it made in its old place.

    Never use it while the original is still in use.
    """
    from stabgap_service import ownership
    from stabgap_service.db.schema import open_database
    from stabgap_service.settings import load_settings

    ownership.adopt(open_database(load_settings()))
    say("This database now owns all of its files.")


@data.command()
def check(spec: Spec, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Read a spec's data and weights here, and list its classes, tasks and every problem file."""
    document = read_spec(spec, overrides)
    from stabgap.data.source import data_root_of
    from stabgap.resolve.inspect import inspect_data

    root = data_root_of()
    found = inspect_data(document, root, lambda line: print(line, file=sys.stderr))
    if as_json:
        print_json(found)
    for own in () if as_json else found:
        height, width = own["size"]
        named = f", variant {own['variant']}" if len(found) > 1 else ""
        classes = f"{own['classes']} classes at {height}×{width}"
        say(f"{own['dataset']}{named}: {classes}, seed {own['seed']}\n", "bold")
        rows = [
            (t["task"], t["train"], t["evaluated"], ", ".join(t["classes"])) for t in own["tasks"]
        ]
        print_table(["task", "train", own["split"], "classes"], rows)
        say()
        for line in (*own["notes"], *own["unreadable"]):
            say(line, "yellow")
        say(
            f"{len(own['unreadable'])} unreadable files."
            if own["unreadable"]
            else "Every file is readable."
        )
    if any(own["unreadable"] and not own["skip_unreadable"] for own in found):
        raise StabgapError(
            "mend or remove the unreadable files, or set data.skip_unreadable: true."
        )
