"""stabgap beside the textbook loop, and optionally Avalanche, on the same work in one run."""

import argparse
import os
import tempfile

from workload import WORKLOADS, hardware, timed

ALL = ("head", "nmc", "nmc_oracle")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="paper")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--head-only", action="store_true")
    parser.add_argument("--avalanche", metavar="PYTHON", help="an interpreter with avalanche-lib")
    options = parser.parse_args()
    print(f"{options.workload} on {options.device}; {hardware()}", flush=True)

    def show(what, ours, name, theirs):
        print(
            f"{what:<18} stabgap {ours:6.1f} s  {name} {theirs:6.1f} s  {theirs / ours:.2f}×",
            flush=True,
        )

    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        os.environ["STABGAP_CACHE"] = cache
        work = (options.workload, folder)
        WORKLOADS[options.workload].write(folder)
        head = timed("ours.py", *work, "head", options.device)
        textbook = timed("textbook.py", *work, "head", options.device)
        show("head", head, "textbook ", textbook)
        if not options.head_only:
            textbook += sum(timed("textbook.py", *work, name, options.device) for name in ALL[1:])
            show(
                "three classifiers",
                timed("ours.py", *work, ",".join(ALL), options.device),
                "textbook ",
                textbook,
            )
        if python := options.avalanche:
            show("head", head, "Avalanche", timed("peer.py", *work, "finetune", python=python))
        if python and not options.head_only:
            icarl = timed("ours.py", *work, "nmc", options.device, "icarl")
            show("iCaRL", icarl, "Avalanche", timed("peer.py", *work, "icarl", python=python))


if __name__ == "__main__":
    main()
