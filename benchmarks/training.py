"""Whole runs of stabgap, beside the textbook loop, Avalanche and tuned stock torch."""

import argparse
import os
import tempfile
from functools import partial

import stabgap
import textbook
from workload import WORKLOADS, hardware, racing, seconds, show

THREE = ["head", "nmc", "nmc_oracle"]
EIGHT = [*THREE, "nmc_euclidean", "knn", "fecam", "slda", "ridge"]


def train(spec, device):
    for _ in stabgap.train(spec, device=device):
        pass


def precision_of(spec, device):
    """Return the precision that `auto` gives this run, from its first event."""
    return next(stabgap.train(spec, device=device)).data["precision"]


def compare(race, name, folder, options):
    work, device = WORKLOADS[name], options.device
    work.write(folder)
    precision = precision_of(work.spec(folder), device)

    def ours(classifiers):
        return partial(seconds, train, work.spec(folder, classifiers), device)

    def usual(classifier, tuned_for=None):
        return partial(seconds, textbook.run, work, folder, classifier, device, tuned_for)

    head = {
        "stabgap": ours(["head"]),
        "textbook": usual("head"),
        "Avalanche": partial(seconds, textbook.run_avalanche, work, folder, device),
        "textbook, tuned": usual("head", precision),
    }
    more = {}
    if options.classifiers >= 3:
        more = {"stabgap, three": ours(THREE)} | {kind: usual(kind) for kind in THREE[1:]}
    if options.classifiers == 8:
        more["stabgap, eight"] = ours(EIGHT)
    times = race(head | more)

    show(f"{name} in {precision}, the head", {who: times[who] for who in head})
    if more:
        trainings = zip(times["textbook"], times["nmc"], times["nmc_oracle"], strict=True)
        whole = {who: times[who] for who in more if who.startswith("stabgap")}
        whole["textbook, three trainings"] = [sum(three) for three in trainings]
        show(f"{name} in {precision}, more classifiers", whole, "stabgap, three")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument(
        "--classifiers", type=int, choices=(1, 3, 8), default=1, help="also time runs with so many"
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{options.device}; {hardware()}", flush=True)
    with tempfile.TemporaryDirectory() as root:
        os.environ["STABGAP_CACHE"] = root
        with racing(options.rounds, "avalanche.training") as race:
            for name in options.workloads:
                compare(race, name, tempfile.mkdtemp(dir=root), options)


if __name__ == "__main__":
    main()
