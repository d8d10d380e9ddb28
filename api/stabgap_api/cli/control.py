"""Commands that change experiments: cancel, retry, seeds, variants, delete and analyze."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from stabgap.errors import StabgapError
from stabgap.runs.events import ENDED
from stabgap_api.cli.common import (
    AsJson,
    ExperimentArgument,
    ExperimentId,
    RunOption,
    Yes,
    connected,
    count_runs,
    get,
    route,
)
from stabgap_api.cli.output import complain, print_json, say
from stabgap_api.cli.progress import how_to_follow, runs_of


def cancel(
    experiment: ExperimentArgument = None, run: RunOption = None, as_json: AsJson = False
) -> None:
    """Stop the runs that have not ended. Their rows and checkpoints stay."""
    with connected() as client:
        found = client.request("POST", f"{route(experiment, run)}/cancel").json()
    if as_json:
        print_json(found)
    else:
        say(f"{'Experiment' if run is None else 'Run'} {found['id']}: {found['status']}.")


def retry(
    experiment: ExperimentArgument = None, run: RunOption = None, as_json: AsJson = False
) -> None:
    """Resume failed and cancelled runs from their checkpoints."""
    _queue(f"{route(experiment, run)}/retry", None, as_json)


def seeds(
    experiment: ExperimentId,
    seeds: Annotated[list[int], typer.Argument(help="The seeds; a variant skips any that it has.")],
    as_json: AsJson = False,
) -> None:
    """Add seeds to every variant of an experiment."""
    _queue(f"/v1/experiments/{experiment}/seeds", {"seeds": seeds}, as_json)


def variants(
    experiment: ExperimentId,
    stated: Annotated[
        str,
        typer.Argument(metavar="VARIANTS", help="As in a spec: '{lwf: {method: lwf}}', or a file."),
    ],
    as_json: AsJson = False,
) -> None:
    """Add named variants to an experiment, with its sweep, seeds and stored code."""
    from stabgap.spec.parse import read

    found = read(stated if ":" in stated else Path(stated))
    body = found if found.keys() == {"variants"} else {"variants": found}
    _queue(f"/v1/experiments/{experiment}/variants", body, as_json)


def delete(experiment: ExperimentId, yes: Yes = False) -> None:
    """Remove an experiment's rows and files for good."""
    with connected() as client:
        found = client.experiment(experiment)
        if not yes and sys.stdin.isatty():
            typer.confirm(
                f"Delete experiment {experiment} and its {count_runs(len(found['runs']))}?",
                abort=True,
            )
        client.request("DELETE", f"/v1/experiments/{experiment}")
    say(f"Deleted experiment {experiment}.")


def analyze(
    experiment: ExperimentArgument = None,
    run: RunOption = None,
    analysis: Annotated[
        list[str] | None,
        typer.Option("--analysis", "-a", help="Make only this analysis: probe, cka or tsne."),
    ] = None,
    against: Annotated[
        int | None, typer.Option(metavar="RUN", help="Compare features with this run's, by CKA.")
    ] = None,
    against_task: Annotated[
        int | None, typer.Option(help="Compare with this task's features, not the last task's.")
    ] = None,
    options: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Override a field of analysis_options."),
    ] = None,
    wait: Annotated[
        bool, typer.Option(help="Wait for the analyses, starting a service if none is running.")
    ] = True,
    as_json: AsJson = False,
) -> None:
    """Analyse succeeded runs from their stored weights, without training again."""
    from stabgap.spec.parse import parse_value

    kinds = [kind for words in analysis or [] for kind in words.split(",")]
    pairs = (option.removeprefix("analysis_options.").partition("=") for option in options or [])
    body = {
        "analysis": kinds or (["cka"] if against or against_task else ["probe", "cka", "tsne"]),
        "options": {key: parse_value(value) for key, _, value in pairs},
        "reference_run_id": against,
        "reference_task": against_task,
    }
    with connected(dispatch=wait) as client:
        found = get(client, route(experiment, run))
        ids = [each["id"] for each in runs_of(found) if each["status"] == "succeeded" or run]
        if not ids:
            raise StabgapError(f"experiment {experiment} has no succeeded run to analyse.")
        queued = [client.request("POST", f"/v1/runs/{n}/analyses", json=body).json() for n in ids]
        for place, job in enumerate(queued):
            while wait and job["status"] not in ENDED:
                time.sleep(0.25)
                job = queued[place] = next(
                    a for a in client.run(job["run_id"])["analyses"] if a["id"] == job["id"]
                )
            if not as_json:
                say(f"Run {job['run_id']}, {', '.join(job['kinds'])}: {job['status']}.")
    if as_json:
        print_json(queued)
    for job in queued:
        if job["status"] in ("failed", "cancelled"):
            complain(f"the analysis of run {job['run_id']} {job['status']}: {job['reason']}")
            raise typer.Exit(1)


def _queue(path: str, body: object, as_json: bool) -> None:
    with connected() as client:
        found = client.request("POST", path, json=body).json()
    waiting = sum(run["status"] not in ENDED for run in runs_of(found))
    if as_json:
        print_json(found)
    elif waiting:
        experiment = runs_of(found)[0]["experiment_id"]
        say(f"{count_runs(waiting)} to do. {how_to_follow(experiment)}")
    else:
        say("Nothing to do.")
