"""Times the commands that read data, queue runs or use stored weights, on small and large inputs.

Times are the wall seconds of a whole `stabgap` command, with its start, beside a running service.
"""

import argparse
import json
from dataclasses import dataclass, replace

import numpy as np

import stabgap
from servers import database_settings, service_for
from workload import Workload, hardware, seconds


@dataclass(frozen=True)
class Size:
    work: Workload
    variants: int
    """Each has five seeds."""


_SMALL = Workload(tasks=2, classes_per_task=5, train_per_class=50, test_per_class=10, epochs=1)
SIZES = {
    "small": Size(_SMALL, variants=2),
    "large": Size(
        replace(_SMALL, classes_per_task=25, train_per_class=200, test_per_class=50), 200
    ),
}


def measure(service, size):
    """Yield each command's name and seconds."""

    def command(*words):
        done = service.cli(*words)
        assert done.returncode == 0, done.stderr

    size.work.write(service.folder)
    spec = size.work.spec(service.folder)
    (service.folder / "spec.json").write_text(json.dumps(spec))
    yield "data check", seconds(command, "data", "check", "spec.json")

    trained = service.finish(spec)
    for kind in ("probe", "cka", "tsne"):
        yield f"analyze -a {kind}", seconds(command, "analyze", trained["id"], "-a", kind)
    run = trained["runs"][0]["id"]
    yield "export", seconds(command, "export", run)
    model_file = service.folder / f"run-{run}.safetensors"
    yield "stabgap.load", seconds(stabgap.load, model_file)
    images = np.load(service.folder / "images.npz")["x_test"]
    yield "predict, on the test images", seconds(stabgap.load(model_file).predict, images)

    # No node has a GPU, so these runs stay in the queue.
    rates = np.geomspace(0.001, 0.1, size.variants).tolist()
    sweep = {"sweep": {"training.lr": rates}, "seeds": [*range(5)], "resources": {"gpus": 1}}
    (service.folder / "sweep.json").write_text(json.dumps(spec | sweep))
    yield "submit --dry-run", seconds(command, "submit", "sweep.json", "--dry-run")
    yield "submit", seconds(command, "submit", "sweep.json")
    for name, *options in (["show"], ["cancel"], ["retry"], ["cancel"], ["delete", "--yes"]):
        yield name, seconds(command, name, trained["id"] + 1, *options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", choices=["sqlite", "postgresql"], default="sqlite")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    options = parser.parse_args()
    print(hardware())
    for name in options.sizes:
        with database_settings(options.database) as settings, service_for(**settings) as service:
            for feature, took in measure(service.start().ready(), SIZES[name]):
                print(f"{name:6} {feature:30}{took:7.2f} s", flush=True)


if __name__ == "__main__":
    main()
