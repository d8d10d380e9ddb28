"""What the service costs beside `stabgap.train`, and what a shared first task saves."""

import argparse
import tempfile
import time
from datetime import datetime
from statistics import median

import psutil

import stabgap
from servers import runs, service_for
from stabgap import resource_limits
from stabgap.runtime import cpu_has_bf16
from stabgap.spec.rewrite import with_overrides
from stabgap_workers.node import descendants
from workload import Workload, hardware, seconds

CPUS = min(2, resource_limits.cpus())
LONG_RUN = Workload(train_per_class=(190 if cpu_has_bf16() else 95) * CPUS)
"""It takes just over a minute, in either precision."""
_WARM_UP = ["scenario.stop_after_task=1", "training.epochs=1", "data.train_per_class=20"]


def finish(service, spec):
    assert service.finish(spec)["status"] == "succeeded"


def in_process(spec, warm_up):
    """Return the seconds of a run in this process, and those in training and evaluation."""
    list(stabgap.train(warm_up))
    stages = []
    events = stabgap.train(spec)
    whole = seconds(stages.extend, (row for e in events for row in e.data.get("stages", ())))
    return whole, working_seconds(stages)


def through_the_service(spec, warm_up):
    """Do the same from submission until a waiting client returns, with the default settings."""
    with service_for(cpus=CPUS) as service:
        finish(service.start().ready(), warm_up)
        processes = psutil.Process(service.process.pid).children(recursive=True)
        (actor,) = descendants(service.process.pid, "ray::Slot")
        helpers = [psutil.Process(), psutil.Process(service.process.pid), *processes]
        helpers.remove(actor)
        before = cpu_seconds(helpers)
        whole = seconds(finish, service, spec)
        share = (cpu_seconds(helpers) - before) / whole
        print(f"    the client, the service and Ray took {share:.1%} of a core")
        return whole, working_seconds(service.client.run(2)["stages"])


def working_seconds(stages):
    return sum(row["train_seconds"] + row["eval_seconds"] for row in stages)


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def one_round(number):
    """Time a long run both ways. No service is up beside the one in this process."""
    ways, times = (in_process, through_the_service), {}
    with tempfile.TemporaryDirectory() as folder:
        LONG_RUN.write(folder)
        spec = LONG_RUN.spec(folder) | {"resources": {"cpus": CPUS}}
        warm_up = with_overrides(spec, _WARM_UP)
        for way in reversed(ways) if number % 2 else ways:
            times[way], working = way(spec, warm_up)
            print(
                f"{way.__name__}: {times[way]:.1f} s, {working:.1f} s of them at work", flush=True
            )
    return times[through_the_service] / times[in_process] - 1


def long_run():
    least, middle, most = sorted(map(one_round, range(3)))
    print(f"the service adds {middle:.1%} ({least:.1%} to {most:.1%})")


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


def sharing():
    spec = {"data": "digits", "scenario": {"tasks": 4, "first_task_classes": 4}}
    spec |= {"training": {"epochs": 40}, "sweep": {"memory.per_class": [1, 2, 5, 10, 20]}}
    times = []
    for shared in (False, True):
        with service_for(cpus=1, share_first_task=shared) as service:
            finish(service.start(), runs.tiny())
            times.append(seconds(lambda: finish(service, spec)))
    print(f"5 memory sizes: {times[0]:.1f} s, sharing {times[1]:.1f} s: {times[0] / times[1]:.2f}×")


def main():
    with_service = {part.__name__: part for part in (sweep, latency, commands)}
    alone = {part.__name__: part for part in (long_run, sharing)}
    names = [*alone, *with_service]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    chosen = parser.parse_args().only
    print(hardware())
    for name in (name for name in alone if name in chosen):
        alone[name]()
    if parts := [part for name, part in with_service.items() if name in chosen]:
        with service_for(share_first_task=False, idle_seconds=1800) as service:
            service.start().ready()
            for part in parts:
                part(service)


if __name__ == "__main__":
    main()
