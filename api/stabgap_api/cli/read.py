"""Commands that look: list, show, watch, logs, catalog and recipes."""

from itertools import islice
from typing import TYPE_CHECKING, Annotated, cast

import typer

from stabgap.errors import StabgapError, suggest
from stabgap.runs.events import ENDED
from stabgap_api.cli.common import AsJson, ExperimentArgument, RunOption, connected, get, route
from stabgap_api.cli.output import local_time, print_json, print_report, print_table, say
from stabgap_api.cli.progress import conclude, follow, latest, percent, run_table, runs_of
from stabgap_service.results.measures import MEASURES

if TYPE_CHECKING:
    from stabgap_service.store import schemas

_CATALOG = ("methods", "scenarios", "datasets", "backbones", "classifiers", "metrics", "optimizers")
_LATEST = ("acc", "drop", "sg", "sg_points", "ltb")


def list_(
    limit: Annotated[int, typer.Option(min=1, help="List at most this many experiments.")] = 20,
    search: Annotated[
        str | None,
        typer.Option(help="Find an id, or part of a name, tag, note, owner, method or data set."),
    ] = None,
    tag: Annotated[list[str] | None, typer.Option(help="List only those with this tag.")] = None,
    owner: Annotated[str | None, typer.Option(help="List only this person's experiments.")] = None,
    as_json: AsJson = False,
) -> None:
    """List experiments, newest first."""
    filters = {"search": search, "tag": tag, "owner": owner}
    with connected() as client:
        found = list(
            islice(client.pages("/v1/experiments", limit=min(limit, 1000), **filters), limit)
        )
    if as_json:
        print_json(found)
    elif not found:
        say("No experiments.")
    else:
        header = ["id", "name", "owner", "status", "runs", "tags", "created"]
        if not any(row["owner"] for row in found):
            header.remove("owner")
        for row in found:
            row["runs"], row["tags"] = _counts(row["counts"]), ", ".join(row["tags"])
            row["created"] = local_time(row["created_at"])
        print_table(header, [[row[key] for key in header] for row in found])


def show(
    experiment: ExperimentArgument = None, run: RunOption = None, as_json: AsJson = False
) -> None:
    """Show an experiment's runs, or one run's classifiers, attempts and resolved spec."""
    with connected() as client:
        found = get(client, route(experiment, run))
    if as_json:
        print_json(found)
        return
    if run is None:
        say(f"{found['name']} (experiment {found['id']}): {_counts(found['counts'])}\n", "bold")
        for key in ("owner", "notes"):
            if found[key]:
                say(f"{key.capitalize()}: {found[key]}\n")
    print_table(*run_table(runs_of(found)))
    if run is not None:
        _show_details(found)


def _show_details(run: "schemas.RunDetails") -> None:
    import yaml

    if scores := latest(run):
        # A measure with no value, such as LTB where tasks share their classes, is left out.
        keys = [key for key in _LATEST if any(row.get(key) is not None for row in scores.values())]
        rows = [
            [name, *(percent(cast("float | None", row.get(key))) for key in keys)]
            for name, row in scores.items()
        ]
        say()
        print_table(["classifier", *(MEASURES[key].heading for key in keys)], rows, labels=1)
    say()
    columns = ["node", "device", "threads", "outcome", "reason"]
    attempts = [[row["number"], *map(row.get, columns)] for row in run["attempts"]]
    print_table(["attempt", *columns], attempts)
    for job in run["analyses"]:
        kinds = ", ".join(job["kinds"])
        say(f"Analysis {job['id']} ({kinds}): {job['status']} {job['reason'] or ''}")
    spec = yaml.safe_dump(run["spec"], sort_keys=False, default_flow_style=None, allow_unicode=True)
    say(f"\n{spec}")


def watch(experiment: ExperimentArgument = None, run: RunOption = None) -> None:
    """Follow progress to the end, starting a service if there is work and none is running.

    Exits 0 only if every run succeeded or was halved. Ctrl-C cancels nothing.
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


def logs(
    experiment: ExperimentArgument = None, run: RunOption = None, as_json: AsJson = False
) -> None:
    """Print what happened to each run, with the traceback of a failure."""
    with connected() as client:
        found = get(client, route(experiment, run))
        paths = (f"/v1/runs/{each['id']}/logs" for each in runs_of(found))
        lines = [line for path in paths for line in client.pages(path)]
    if as_json:
        print_json(lines)
        return
    for line in lines:
        style = {"warning": "yellow", "error": "red"}.get(line["level"])
        when = local_time(line["time"], seconds=True)
        say(f"{when}  run {line['run_id']}  {line['message']}", style)


def catalog(as_json: AsJson = False) -> None:
    """List the installed methods, scenarios, data sets, backbones, classifiers and metrics."""
    with connected(create=True) as client:
        found = get(client, "/v1/catalog")
    if as_json:
        print_json(found)
        return
    for kind in _CATALOG:
        rows = [(item["name"], item["summary"], ", ".join(item["options"])) for item in found[kind]]
        print_table([kind, "", "options"], rows)
        say()
        if checks := [(item["name"], item["checked"]) for item in found[kind] if item["checked"]]:
            print_table([kind, "checked against"], checks)
            say()


def recipes(
    name: Annotated[str | None, typer.Argument(help="Print this recipe's spec.")] = None,
    as_json: AsJson = False,
) -> None:
    """List ready specs for the tables and figures of both papers. `run NAME` runs one."""
    from stabgap import recipes as shipped

    known = shipped.recipes()
    if name is not None and name not in known:
        raise StabgapError(f"no recipe is named {name!r}; {suggest(name, known)}")
    if as_json:
        print_json(vars(known[name]) if name else [vars(recipe) for recipe in known.values()])
    elif name:
        print(known[name].text, end="")
    else:
        print_table(["recipe", "reproduces"], [(r.name, r.summary) for r in known.values()])


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{n} {status}" for status, n in counts.items() if n)
