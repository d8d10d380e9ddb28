"""Experiments written straight into a database, with figures that a test chooses."""

from collections import defaultdict
from datetime import UTC, datetime
from statistics import fmean

import numpy as np
from sqlalchemy import insert

from stabgap.evaluation.metrics import Counts, Series
from stabgap.runs.switches import switch_row
from stabgap_service import tables
from stabgap_service.store.adding import param_rows

NOW = datetime(2025, 1, 1, tzinfo=UTC)
HOSTILE = '=<img src=x onerror="alert(1)"> \\input{x} & 100% $a_b$ | [a](b) **#'


def add_experiment(conn, name="test", spec=None):
    row = {"name": name, "tags": [], "spec": spec or {}, "created_at": NOW}
    return conn.scalar(insert(tables.experiments).returning(tables.experiments.c.id), row)


def run_row(experiment, variant="default", seed=0, status="succeeded", split="test", **more):
    row = {"experiment_id": experiment, "variant": variant, "seed": seed, "status": status}
    row |= {"method": "finetune", "dataset": "digits", "backbone": "small", "split": split}
    row |= {"spec": {}, "created_at": NOW, "priority": 0, "cpus": 1, "cpus_auto": False}
    return row | more


def listing(*classifiers):
    """A spec as partial as a Monitor's."""
    return {"evaluation": {"classifiers": list(classifiers)}}


def resolved(scenario="class", online=False, **evaluation):
    """The parts of a resolved spec that reports read."""
    usual = {"classifiers": ["head", "nmc_oracle"], "every_epochs": 1, "step_test_per_class": 50}
    spec = {"scenario": {"name": scenario}, "training": {"online": online}}
    return spec | {"evaluation": usual | evaluation}


def with_rate(rate):
    return resolved() | {"training": {"online": False, "lr": rate}}


def add_run(conn, experiment, final=None, classes=(2, 2), images=(70, 72), plugins=None, **run):
    """`final` maps classifiers to the values of their last row."""
    run_id = conn.scalar(
        insert(tables.runs).returning(tables.runs.c.id), run_row(experiment, **run)
    )

    def add(table, rows):
        for row in rows:
            conn.execute(insert(table), row | {"run_id": run_id})

    add(tables.attempts, [{"number": 1, "started_at": NOW, "plugins": plugins}])
    tasks = [task for task, size in enumerate(classes, 1) for _ in range(size)]
    add(tables.run_classes, [{"label": n, "task": t, "name": str(n)} for n, t in enumerate(tasks)])
    last = len(classes)
    costs = ("parameters", "gmacs", "memory_images", "train_seconds", "eval_seconds")
    add(tables.stages, [{"task": last} | dict.fromkeys(costs, 1)])
    for classifier, values in (final or {}).items():
        key = {"classifier": classifier, "cadence": "epoch", "task": last, "epoch": 1, "step": 9}
        usual = {"phase": "main", "task_end": True, "acc": 0.5, "acc_pooled": 0.501}
        add(tables.metrics, [key | usual | {"sg": 0.5, "sg_tasks": last - 1} | values])
        cells = [
            {"task": t, "true_task": t, "predicted_task": t, "images": n}
            for t, n in enumerate(images, 1)
        ]
        add(tables.confusion, [cell | {"classifier": classifier} for cell in cells])
    return run_id


def add_task_end(conn, run_id, accuracies, classifier="head", sg=None):
    """The end of an earlier task, given the accuracy on each task so far."""
    key = {"run_id": run_id, "classifier": classifier, "cadence": "epoch", "task": len(accuracies)}
    key |= {"epoch": 1, "step": len(accuracies)}
    conn.execute(insert(tables.metrics), key | {"phase": "main", "task_end": True, "sg": sg})
    rows = [key | {"eval_task": n, "acc": acc} for n, acc in enumerate(accuracies, 1)]
    conn.execute(insert(tables.task_metrics), rows)


def add_curve(conn, run_id, accuracies, task=1, classifier="head"):
    """The accuracy on task 1 at each epoch of `task`."""
    key = {"run_id": run_id, "classifier": classifier, "cadence": "epoch", "task": task}
    key["eval_task"] = 1
    rows = [key | {"epoch": n, "step": n, "acc": acc} for n, acc in enumerate(accuracies, 1)]
    conn.execute(insert(tables.task_metrics), rows)


def add_settings(conn, run_id, spec):
    conn.execute(insert(tables.run_params), param_rows(run_id, spec))


def add_variants(conn, name, specs, **run):
    """An experiment with one finished run of each spec. `specs` is by the variants' names."""
    experiment = add_experiment(conn, name)
    for variant, spec in specs.items():
        run_id = add_run(conn, experiment, {"head": {}}, variant=variant, spec=spec, **run)
        add_settings(conn, run_id, spec)
    return experiment


def add_trained(conn, experiment, curves, epoch_steps=2, every=1, **run):
    """A run with both series, whose rows come from the library's own formulas.

    `curves` maps a classifier to its tasks. A task is a list with an item for each update: the
    accuracy on each task so far, in thousandths.
    """
    tasks = len(next(iter(curves.values())))
    run.setdefault("spec", resolved(classifiers=list(curves), every_steps=every))
    run_id = add_run(conn, experiment, classes=(2,) * tasks, **run)
    rows = {tables.metrics: [], tables.task_metrics: []}
    for classifier, curve in curves.items():
        series, step = {"step": Series(), "epoch": Series()}, 0
        for task, updates in enumerate(curve, 1):
            for update, right in enumerate(updates, 1):
                step, end = step + 1, update == len(updates)
                due = {"step": step % every == 0, "epoch": update % epoch_steps == 0}
                key = {"run_id": run_id, "classifier": classifier, "task": task, "step": step}
                key["epoch"] = -(-update // epoch_steps)
                for cadence in (name for name in series if due[name] or end):
                    values, each = _evaluated(series[cadence], right, step, end)
                    at = key | {"cadence": cadence}
                    rows[tables.metrics].append(at | values | {"phase": "main", "task_end": end})
                    rows[tables.task_metrics] += [
                        at | row | {"eval_task": n} for n, row in enumerate(each, 1)
                    ]
    for table, added in rows.items():
        conn.execute(insert(table), added)
    for row in _switches(rows[tables.task_metrics]):
        conn.execute(insert(tables.switches), row | {"run_id": run_id})
    return run_id


def add_parts(conn, run_id, view, parts, task, step, cadence="step", epoch_steps=2, start=0):
    """The parts of the fall at one evaluation, `step - start` updates into its task."""
    at = {"run_id": run_id, "cadence": cadence, "task": task, "step": step, "view": view}
    at["epoch"] = -(-(step - start) // epoch_steps)
    conn.execute(
        insert(tables.drop_parts), [at | {"part": k, "value": v} for k, v in parts.items()]
    )


def _switches(task_rows):
    by_task = defaultdict(lambda: defaultdict(list))
    for row in task_rows:
        by_task[row["classifier"], row["cadence"], row["task"]][row["step"]].append(row["acc"])
    for (classifier, cadence, task), evaluations in by_task.items():
        if task > 1:
            start, ended = max(by_task[classifier, cadence, task - 1].items())
            curve = [(step - start, fmean(each[:-1])) for step, each in evaluations.items()]
            yield switch_row(classifier, cadence, task, fmean(ended), curve)


def _evaluated(series, right, step, task_end):
    """Return the values of `metrics`, and those of `task_metrics` for each task."""
    correct = np.array([right])
    counts = Counts(correct, correct, 1000 - correct, np.full(len(right), 1000))
    overall, by_task = series.extend(counts, [step], task_end=task_end)

    def row(columns, *place):
        values = {name: column[place].item() for name, column in columns.items()}
        return {name: None if np.isnan(value) else value for name, value in values.items()}

    return row(overall, 0), [row(by_task, 0, task) for task in range(len(right))]
