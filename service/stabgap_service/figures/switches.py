"""What old tasks go through when a new one starts, update by update."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from stabgap_service.figures.data import ANY, MOST_POINTS, Point
from stabgap_service.figures.pens import (
    by_classifier,
    classifier_pens,
    has_too_many_classifiers,
    variant_pens,
)
from stabgap_service.figures.stretches import (
    Stretch,
    averaged,
    from_switch,
    mean_of,
    read_stretches,
)
from stabgap_service.figures.style import (
    Chart,
    Spec,
    banded,
    channel,
    counting_axis,
    distinct,
    uprights,
)
from stabgap_service.figures.subject import Group, Subject
from stabgap_service.reports.labels import counted
from stabgap_service.tables import metrics, task_metrics

_LEAD = 5
"""Evaluations shown before a switch."""
_MOST_LINEAR = 50
"""Updates. On a longer linear axis the drop would be one upright stroke."""


def steps(subject: Subject) -> Chart:
    """An old task's accuracy during each later task; update 0 is the end of the task before."""
    shown = subject.task or 1
    rows = [point for group in subject.groups for point in _later(subject, group, shown)]
    pens = classifier_pens(subject, rows)
    columns = len(distinct(rows, "task")) if len(subject.groups) > 1 else None
    rows.sort(key=lambda row: (subject.variants.index(row["variant"]), row["task"]))
    if has_too_many_classifiers(rows):
        rows.sort(key=lambda row: row["task"])
        for row in rows:
            row["panel"] = f"{row['classifier']}, task {row['task']}"
        pens, columns = variant_pens(subject, rows), None
    x = _update_axis("Updates into the task", rows)
    layers = banded(x, "Accuracy (%)", pens, ("classifier", "task", "update"), dots=False)
    title = f"{'Task-aware accuracy' if subject.task_aware else 'Accuracy'} on task {shown}"
    return Chart(f"{title}, update by update", rows, layers, "panel", columns, cadence="step")


def boundary(subject: Subject) -> Chart:
    """Each run's switches are averaged first, so the band is still over seeds."""
    rows = [point for group in subject.groups for point in _around(subject, group)]
    pens, panel = by_classifier(subject, rows)
    x = _update_axis("Updates since the switch", rows)
    told = ("variant",) * (len(subject.groups) > 1) + ("classifier", "update")
    x["scale"]["domain"] = [pick(distinct(rows, "update"), default=0) for pick in (min, max)]
    layers = [uprights(x, "[0]"), *banded(x, "Change (points)", pens, told, dots=False)]
    when = f"the switch to task {subject.task}" if subject.task else "a task switch"
    title = f"Old tasks' {'task-aware ' * subject.task_aware}accuracy around {when}"
    most = max(distinct(rows, "switches"), default=1)
    notes = [f"mean of {counted(most, 'switch', 'switches')}"] * (most > 1)
    return Chart(title, rows, layers, panel, notes=notes, cadence="step")


def _later(subject: Subject, group: Group, shown: int) -> Iterator[Point]:
    value, own = 100 * subject.accuracy(task_metrics), task_metrics.c.eval_task == shown
    for classifier, tasks in read_stretches(subject, group, task_metrics, value, own).items():
        for task, runs in tasks.items():
            before = tasks.get(task - 1, {})
            seeds = [from_switch(group, runs[run], before[run]) for run in runs if run in before]
            if any(len(seed.updates) > 1 for seed in seeds):
                where: Point = {"variant": group.label, "classifier": classifier, "task": task}
                where["panel"] = subject.panel(group, f"during task {task}")
                yield from (where | p for p in averaged(seeds, MOST_POINTS, (0, 100), log=True))


def _around(subject: Subject, group: Group) -> Iterator[Point]:
    own = task_metrics.c
    where = [own.eval_task < own.task, *([own.task == subject.task] if subject.task else [])]
    old = read_stretches(subject, group, task_metrics, 100 * subject.accuracy(task_metrics), *where)
    # Until the switch, the tasks that it makes old are all the tasks.
    seen = read_stretches(subject, group, metrics, 100 * subject.accuracy(metrics))
    for classifier, tasks in old.items():
        by_run: dict[int, list[Stretch]] = defaultdict(list)
        for task, runs in tasks.items():
            for run, before in seen.get(classifier, {}).get(task - 1, {}).items():
                if run in runs and (switch := _switch(group, runs[run], before)):
                    by_run[run].append(switch)
        if by_run:
            whose: Point = {"variant": group.label, "classifier": classifier}
            whose["switches"] = max(map(len, by_run.values()))
            seeds = [mean_of(switches) for switches in by_run.values()]
            yield from (whose | point for point in averaged(seeds, MOST_POINTS, ANY, log=True))


def _switch(group: Group, during: Stretch, before: Stretch) -> Stretch | None:
    """Less the accuracy at the switch. None if no update after it was evaluated."""
    after = from_switch(group, during, before)
    if len(after.updates) < 2:
        return None
    lead = slice(-_LEAD - 1, -1) if group.setup.every_steps else slice(0)
    updates = np.r_[before.updates[lead] - before.updates[-1], after.updates]
    values = np.r_[before.values[lead], after.values] - before.values[-1]
    return Stretch(updates, values, after.ended)


def _update_axis(title: str, rows: list[Point]) -> Spec:
    updates = distinct(rows, "update")
    if max(updates, default=0) <= _MOST_LINEAR:
        return counting_axis("update", title, rows)
    # Linear up to the first evaluation, before which there is nothing to spread out.
    spacing = min(update for update in updates if update > 0)
    powers = [10**n for n in range(len(str(max(updates)))) if 10**n >= spacing]
    ticks = [-tick for tick in reversed(powers) if -tick >= min(updates)] + [0, *powers]
    scale = {"type": "symlog", "constant": spacing, "nice": False}
    axis = {"values": ticks, "labelExpr": "datum.value", "grid": False, "labelOverlap": "greedy"}
    return channel("update", "quantitative", f"{title} (log scale)", scale=scale, axis=axis)
