"""Times what measures, stores and reads results, through each interface, from small to large.

Nothing is trained: a `Monitor` scores generated features. The service runs in this process.
"""

import argparse
import json
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import get_args
from uuid import uuid4

import numpy as np
from typer.testing import CliRunner

import stabgap
from servers import database_settings
from stabgap_api.cli.main import app
from stabgap_api.figure_kinds import FigureKind
from stabgap_api.server import serving
from stabgap_service.settings import Settings
from workload import hardware, seconds

CLASSES_PER_TASK, PER_CLASS, WIDTH = 10, 5, 64
QUERY = "SELECT * FROM summary"


@dataclass(frozen=True)
class Size:
    tasks: int = 10
    steps_per_task: int = 16
    """Every one of them is scored."""
    variants: int = 1
    seeds: int = 1


SIZES = {
    "small": Size(),
    "100 tasks": Size(tasks=100),
    "50,000 steps": Size(tasks=5, steps_per_task=10_000),
    "100 runs": Size(tasks=5, variants=20, seeds=5),
}


def monitor(folder, name, size):
    """Score three classifiers after each task's first update, and at its end."""
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(size.tasks * CLASSES_PER_TASK, WIDTH)).astype(np.float32)
    with stabgap.Monitor(folder, name=name, step_series={"every_steps": 1}) as watching:
        for task in range(size.tasks):
            classes, switch = (task + 1) * CLASSES_PER_TASK, task * size.steps_per_task
            watching.begin_task(range(classes - CLASSES_PER_TASK, classes))
            labels = np.repeat(np.arange(classes), PER_CLASS)
            for updates, noise in ((1, 3), (size.steps_per_task, 2)):
                shifts = rng.standard_normal((2, len(labels), WIDTH), np.float32)
                test, train = centres[labels] + noise * shifts
                watching.observe(
                    step=switch + updates,
                    cadence="step",
                    task_end=updates > 1,
                    test=(test, labels),
                    logits=test @ centres[:classes].T,
                    available=(train, labels),
                    seen=(train, labels),
                )


def multiply(folder, out, size):
    """Copy a run to each variant and seed, with a task's first rows repeated for its updates."""
    lines = []
    for line in (folder / "events.jsonl").read_bytes().splitlines(keepends=True):
        lines.append(line)
        rows = json.loads(line)["data"].get("metrics")
        if rows and not rows[0]["task_end"]:
            first = rows[0]["step"]
            for step in range(first + 1, first + size.steps_per_task - 1):
                lines.append(line.replace(b'"step":%d,' % first, b'"step":%d,' % step))
    header = json.loads((folder / "stabgap-run.json").read_text())
    for variant, seed in np.ndindex(size.variants, size.seeds):
        (copy := out / f"{variant}-{seed}").mkdir(parents=True)
        place = {"uuid": str(uuid4()), "variant": f"v{variant}", "seed": seed}
        (copy / "stabgap-run.json").write_text(json.dumps(header | place))
        (copy / "events.jsonl").write_bytes(b"".join(lines))


@contextmanager
def interfaces(home, database):
    """Yield a client of a service in this process, and a function that runs a command there."""
    with (
        database_settings(database) as settings,
        serving(Settings(home=home, **settings), dispatch=False, quiet=True) as service,
        stabgap.Client(service.url, service.token) as client,
    ):

        def command(*words):
            variables = {"STABGAP_URL": service.url, "STABGAP_TOKEN": service.token}
            done = CliRunner().invoke(app, map(str, words), env=variables, catch_exceptions=False)
            assert done.exit_code == 0, done.output

        yield client, command


def readings(client, command, scratch):
    """Return each way to read the newest experiment, by name."""
    experiment = next(client.pages("/v1/experiments"))["id"]
    run = client.experiment(experiment)["runs"][0]["id"]

    def get(path, **parameters):
        return partial(client.request, "GET", f"/v1/{path}", params=parameters)

    found = {f"REST {path}": get(path) for path in ("experiments", "runs", "disk", "cluster")}
    for part in ("", "/results", "/spec", "/settings"):
        found[f"REST experiment{part}"] = get(f"experiments/{experiment}{part}")
    for part in ("", "/metrics", "/class_metrics", "/switches", "/drop_parts", "/logs"):
        found[f"REST run{part}"] = get(f"runs/{run}{part}")
    for form in ("json", "markdown", "latex", "csv", "html"):
        found[f"REST report, {form}"] = get(f"experiments/{experiment}/report", format=form)
    for kind in get_args(FigureKind):
        if kind != "sweep":  # these runs have no settings to sweep
            found[f"REST figure {kind}"] = get(f"figures/{kind}", experiment=experiment)
    for name in ("metrics", "class_metrics", "switches", "drop_parts"):
        found[f"Python {name}"] = partial(getattr(client, name), run)
    for name in ("results", "report", "figure"):
        found[f"Python {name}"] = partial(getattr(client, name), experiment)
    found["Python follow"] = lambda: sum(1 for _ in client.follow(run))
    found["Python sql"] = partial(client.sql, QUERY)
    for words in (
        ["list"],
        ["show", experiment],
        ["logs", experiment],
        ["report", experiment],
        ["plot", experiment, "--kind", "why", "--output", scratch / "why.png"],
        ["sql", QUERY],
        ["bundle", experiment, "--out", scratch / "bundle"],
        ["sync", experiment, "tensorboard", "--to", scratch / "board"],
        ["delete", experiment, "--yes"],
    ):
        found[f"stabgap {words[0]}"] = partial(command, *words)
    return found


def measure(client, command, name, size):
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        times = {"Monitor": seconds(partial(monitor, scratch / "run", name, size))}
        multiply(scratch / "run", scratch / "runs", size)
        for feature in ("stabgap import", "stabgap import, unchanged"):
            times[feature] = seconds(partial(command, "import", scratch / "runs"))
        for feature, read in readings(client, command, scratch).items():
            times[feature] = seconds(read)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--database", choices=["sqlite", "postgresql"], default="sqlite")
    options = parser.parse_args()
    names, database = options.sizes, options.database
    with tempfile.TemporaryDirectory() as home, interfaces(home, database) as (client, command):
        measure(client, command, "warm-up", Size(tasks=2))  # so that no import is timed
        columns = [measure(client, command, name, SIZES[name]) for name in names]
    print(hardware())
    print(f"{'':30}", *(f"{name:>13}" for name in names))
    for feature in columns[0]:
        print(f"{feature:30}", *(f"{times[feature]:13.2f}" for times in columns))


if __name__ == "__main__":
    main()
