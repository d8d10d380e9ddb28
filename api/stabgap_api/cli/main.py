"""The `stabgap` command: its subcommands, and how it ends."""

import gc
import os
import signal
import sys
from typing import Annotated

import typer

from stabgap import __version__
from stabgap.errors import StabgapError
from stabgap_api.cli import (
    control,
    folders,
    manage,
    measure,
    read,
    reproduce,
    results,
    start,
    train,
)
from stabgap_api.cli.output import complain

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (
    *(start.demo, start.run, start.rerun, start.serve, start.submit, manage.worker),
    *(reproduce.reproduce, train.train, measure.measure, folders.import_, folders.bundle),
    *(read.list_, read.show, read.watch, read.logs, manage.cluster),
    *(control.cancel, control.retry, control.seeds, control.variants),
    *(control.delete, control.analyze),
    *(manage.edit, manage.du, manage.prune, folders.sync),
    *(results.report, results.plot, results.sql, results.export, results.code),
    *(read.catalog, read.recipes, manage.doctor),
):
    app.command(_command.__name__.rstrip("_"))(_command)
app.add_typer(manage.token, name="token")
app.add_typer(manage.db, name="db")
app.add_typer(manage.data, name="data")


def _version(asked: bool) -> None:
    if asked:
        print(f"stabgap {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Class-incremental learning experiments that measure the stability gap.

    Start with `stabgap demo`. A bare id is an experiment; --run ID names a run.
    """


def main() -> None:
    # httpx would load its own command line, which slows every quick command; it copes without.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    gc.set_threshold(50_000)  # imports make many objects and no garbage
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:  # as under nohup
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        app()
    except StabgapError as error:
        complain(str(error))
        sys.exit(1)
    except BrokenPipeError:
        os._exit(0)
    finally:
        gc.freeze()  # or exiting would first search every loaded module for garbage
