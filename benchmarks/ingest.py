"""The real dispatcher and API, fed by 200 simulated actors that replay a real evaluation."""

import argparse
import threading
import time
from itertools import count
from statistics import median
from types import SimpleNamespace

import stabgap
from servers import database_settings, free_port, runs, service_for
from stabgap_service.db.schema import open_database
from stabgap_service.dispatch.dispatcher import Dispatcher
from stabgap_service.store import leader
from stabgap_workers.actor import Reply

RUNS, SECONDS = 200, 15


class Actor:
    def __init__(self, pool):
        self.ready = SimpleNamespace(remote=lambda: lambda: "node")
        self.pull = SimpleNamespace(remote=lambda _, stored, __: lambda: pool.reply(stored))


class Pool:
    """A call is a function, and every one is answered at once."""

    def __init__(self, evaluation, per_second):
        self.evaluation, self.per_second, self.since = evaluation, per_second, None
        self.numbers = count()

    def reply(self, stored):
        made = int((time.monotonic() - self.since) * self.per_second) if self.since else 0
        events = [
            (
                n,
                "evaluation",
                {t: [row | {"epoch": n} for row in rows] for t, rows in self.evaluation.items()},
            )
            for n in range(stored + 1, min(made, stored + 500) + 1)
        ]
        return Reply(events, made, time.monotonic())

    def create(self, *_):
        return f"actor-{next(self.numbers)}", Actor(self)

    def names(self):
        return []

    def answered(self, calls, _):
        return set(calls)

    def answer(self, call):
        return call()

    def workers(self):
        return {}

    def nodes(self):
        return [{"id": "node", "host": "simulated", "cpus": RUNS, "gpus": 0}]


def measure(service, evaluation, offered):
    database, each = open_database(service.database.settings), sum(map(len, evaluation.values()))
    with database.write() as conn:
        leader.hold(conn, "benchmark", 3600, take_over=True)
    service.start().submit(runs.tiny(seeds=list(range(RUNS))))
    pool = Pool(evaluation, offered / RUNS / each)
    dispatcher, done, waits = Dispatcher(database, "benchmark", pool), threading.Event(), []
    while sum(bool(slot.claim) for slot in dispatcher.slots.values()) < RUNS:
        dispatcher.tick()

    def ask():
        while not done.wait(0.2):
            waits.append(service.http.get("/v1/runs").raise_for_status().elapsed.total_seconds())

    def stored():
        return sum(service.rows(f"SELECT count(*) AS n FROM {t}")[0]["n"] for t in evaluation)

    (asking := threading.Thread(target=ask)).start()
    pool.since = time.monotonic()
    while (seconds := time.monotonic() - pool.since) < SECONDS:
        dispatcher.tick()
    done.set()
    asking.join()
    rate, behind = stored() / seconds, seconds - stored() / offered
    return (
        f"{rate:,.0f} rows/s of {offered:,} offered ({rate / each:,.0f} evaluations/s), "
        f"{behind:.1f} s behind; a page of runs meanwhile: "
        f"median {median(waits) * 1e3:.0f} ms, worst {max(waits) * 1e3:.0f} ms"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--offered", type=int, default=30_000, help="rows a second")
    offered = parser.parse_args().offered
    events = stabgap.train(runs.tiny("scenario.tasks=5"))
    # Within task 5: 3 rows of `metrics` and 15 of `task_metrics`.
    data = [event.data for event in events if event.kind == "evaluation"][-2]
    evaluation = {table: data[table] for table in ("metrics", "task_metrics")}
    no_ray = {"ray_address": f"127.0.0.1:{free_port()}"}
    for kind in ("sqlite", "postgresql"):
        with database_settings(kind) as stated, service_for(**stated, **no_ray) as service:
            print(f"{kind}: {measure(service, evaluation, offered)}", flush=True)


if __name__ == "__main__":
    main()
