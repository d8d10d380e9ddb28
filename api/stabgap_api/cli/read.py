"""Commands that look: list, show, watch, logs, catalog and recipes."""

from itertools import islice
from typing import Annotated

import typer

from stabgap.errors import StabgapError, suggest
from stabgap.events import ENDED, Row
from stabgap_api.cli import progress
from stabgap_api.cli.output import print_json, print_report, print_table, say
from stabgap_api.cli.session import AsJson, Experiment, Run, connected, get, route
from stabgap_api.cli.start import conclude, follow


def list_(
    limit: Annotated[int, typer.Option(min=1, help="The newest so many.")] = 20,
    search: Annotated[str | None, typer.Option(help="In names and tags.")] = None,
    as_json: AsJson = False,
) -> None:
    """List experiments, newest first."""
    with connected() as client:
        found = list(
            islice(client.pages("/v1/experiments", limit=min(limit, 1000), search=search), limit)
        )
    if as_json:
        print_json(found)
    elif not found:
        say("No experiments.")
    else:
        rows = [
            (
                e["id"],
                e["name"],
                e["status"],
                _counts(e),
                ", ".join(e["tags"]),
                _time(e["created_at"]),
            )
            for e in found
        ]
        print_table(["id", "name", "status", "runs", "tags", "created"], rows)


def show(experiment: Experiment = None, run: Run = None, as_json: AsJson = False) -> None:
    """Show an experiment's runs, or one run's attempts and resolved spec."""
    with connected() as client:
        found = get(client, route(experiment, run))
    if as_json:
        print_json(found)
        return
    if run is None:
        say(f"{found['name']} (experiment {found['id']}): {_counts(found)}\n", "bold")
    print_table(progress.HEADER, map(progress.cells, found.get("runs", [found])))
    if run is not None:
        import yaml

        keys = ("number", "node", "device", "threads", "outcome", "reason")
        say()
        print_table(["attempt", *keys[1:]], [[a[key] for key in keys] for a in found["attempts"]])
        for own in found["analyses"]:
            kinds = ", ".join(own["kinds"])
            say(f"Analysis {own['id']} ({kinds}): {own['status']} {own['reason'] or ''}")
        say(
            "\n"
            + yaml.safe_dump(
                found["spec"], sort_keys=False, default_flow_style=None, allow_unicode=True
            )
        )


def watch(experiment: Experiment = None, run: Run = None) -> None:
    """Follow progress to the end, starting a service if there is work and none is running.

    Exits 0 only if every run succeeded. Ctrl-C cancels nothing.
    """
    path = route(experiment, run)
    with connected() as client:
        found = get(client, path)
    with connected(dispatch=found["status"] not in ENDED) as client:
        found = follow(client, path)
    if run is None and found["counts"]["succeeded"]:
        with connected() as client:
            print_report(get(client, f"{path}/report"))
    conclude(found)


def logs(experiment: Experiment = None, run: Run = None, as_json: AsJson = False) -> None:
    """Print what happened to each run, with the traceback of a failure."""
    lines: list[Row] = []
    with connected() as client:
        found = get(client, route(experiment, run))
        for own in found.get("runs", [found]):
            lines += client.pages(f"/v1/runs/{own['id']}/logs")
    if as_json:
        print_json(lines)
        return
    for line in lines:
        style = {"warning": "yellow", "error": "red"}.get(line["level"])
        say(f"{_time(line['time'], seconds=True)}  run {line['run_id']}  {line['message']}", style)


def catalog(as_json: AsJson = False) -> None:
    """List the installed methods, data sets and backbones."""
    with connected(create=True) as client:
        found = get(client, "/v1/catalog")
    if as_json:
        print_json(found)
        return
    for kind in ("methods", "datasets", "backbones"):
        rows = [(item["name"], item["summary"], ", ".join(item["options"])) for item in found[kind]]
        print_table([kind, "", "options"], rows)
        say()


def recipes(
    name: Annotated[str | None, typer.Argument(help="Print this recipe's spec.")] = None,
    as_json: AsJson = False,
) -> None:
    """List ready specs for the tables and figures of both papers. `run NAME` runs one."""
    from stabgap_api import recipes as shipped

    known = shipped.recipes()
    if name is not None and name not in known:
        raise StabgapError(f"no recipe is named {name!r}; {suggest(name, known)}")
    if as_json:
        print_json(vars(known[name]) if name else [vars(recipe) for recipe in known.values()])
    elif name:
        print(known[name].text, end="")
    else:
        print_table(["recipe", "reproduces"], [(r.name, r.summary) for r in known.values()])


def _counts(experiment: Row) -> str:
    return ", ".join(f"{n} {status}" for status, n in experiment["counts"].items() if n)


def _time(stamp: str, *, seconds: bool = False) -> str:
    from datetime import datetime

    return datetime.fromisoformat(stamp).astimezone().strftime("%Y-%m-%d %H:%M" + ":%S" * seconds)
