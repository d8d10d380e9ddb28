"""What the service costs beside `stabgap.train`, and what a shared first task saves."""

import argparse
import tempfile
import time
from datetime import datetime
from statistics import median

import stabgap
from servers import runs, service_for
from workload import WORKLOADS, hardware, seconds


def finish(service, spec):
    assert service.finish(spec)["status"] == "succeeded"


def long_run(service, pairs=3):
    """From submission to the end, on a warm actor, against a warm process."""
    with tempfile.TemporaryDirectory() as folder:
        WORKLOADS["paper"].write(folder)
        spec = WORKLOADS["paper"].spec(folder) | {"resources": {"cpus": 2}}
        ways = (lambda spec: list(stabgap.train(spec)), lambda spec: finish(service, spec))
        for way in ways:
            way(spec | {"scenario": {"tasks": 5, "stop_after_task": 1}})
        times = [[seconds(lambda way=way: way(spec)) for way in ways] for _ in range(pairs)]
    alone, served = map(median, zip(*times, strict=True))
    print(
        f"in process {alone:.1f} s, through the service {served:.1f} s: {served / alone - 1:+.1%}"
    )


def sweep(service):
    spec = {"data": "digits", "training": {"epochs": 10}, "resources": {"cpus": 1}}
    experiment = service.finish(spec | {"seeds": list(range(40))})
    begun, ended = (
        [datetime.fromisoformat(run[key]).timestamp() for run in experiment["runs"]]
        for key in ("started_at", "finished_at")
    )
    slots, held = 2 * (max(ended) - min(begun)), sum(ended) - sum(begun)
    query = (
        "SELECT sum(train_seconds + eval_seconds) AS n FROM stages"
        " JOIN runs ON id = run_id WHERE experiment_id = :id"
    )
    working = service.rows(query, id=experiment["id"])[0]["n"]
    print(
        f"40 runs of {held / 40:.1f} s on 2 slots: {held / slots:.0%} of slot time in runs, "
        f"{working / slots:.0%} in training and evaluation"
    )


def latency(service):
    """Upper bounds: each is until a client sees the row."""

    def visible(table, run_id):
        while not service.rows(f"SELECT 1 FROM {table} WHERE run_id = :id LIMIT 1", id=run_id):
            time.sleep(0.005)
        return time.time()

    finish(service, runs.tiny())
    to_step, to_row = [], []
    for _ in range(9):
        posted = time.time()
        run_id = service.submit(runs.tiny())
        to_step.append(visible("losses", run_id) - posted)
        service.ended(run_id)
        # The gate holds the first task's last step, which its last evaluation follows at once.
        gate = runs.Gate(service.folder, in_task=1, after_steps=8)
        run_id = service.submit(gate.spec)
        gate.reached()
        time.sleep(0.3)
        opened = time.time()
        gate.open()
        to_row.append(visible("confusion", run_id) - opened)
        service.ended(run_id)
    for name, times in (
        ("submission to first epoch's row", to_step),
        ("evaluation to row", to_row),
    ):
        print(f"{name}: median {median(times):.2f} s, worst {max(times):.2f} s")


def commands(service):
    def show(name, *words):
        print(f"{name}: {median(seconds(lambda: service.cli(*words)) for _ in range(9)):.2f} s")

    show("stabgap --help", "--help")
    show("stabgap list", "list")
    service.stop()
    show("stabgap list, with no service up", "list")
    service.start()


def sharing(_):
    spec = {"data": "digits", "scenario": {"tasks": 4, "first_task_classes": 4}}
    spec |= {"training": {"epochs": 40}, "sweep": {"memory.per_class": [1, 2, 5, 10, 20]}}
    times = []
    for shared in (False, True):
        with service_for(cpus=1, share_first_task=shared) as service:
            finish(service.start(), runs.tiny())
            times.append(seconds(lambda: finish(service, spec)))
    print(f"5 memory sizes: {times[0]:.1f} s, sharing {times[1]:.1f} s: {times[0] / times[1]:.2f}×")


def main():
    parts = {part.__name__: part for part in (sharing, long_run, sweep, latency, commands)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    chosen = parser.parse_args().only
    print(hardware())
    with service_for(share_first_task=False, idle_seconds=1800) as service:
        service.start().ready()
        for name in chosen:
            parts[name](service)


if __name__ == "__main__":
    main()
