"""A row of `switches`: how far old accuracy fell when a task began, and when it came back."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from stabgap.runs.events import Cadence, MetricsRow, SwitchRow, TaskMetricsRow

_RECOVERED_WITHIN = 0.1
"""As a share of the drop."""
_ROUNDING = 1e-12
"""Two means that differ by less are equal, whichever tasks the right answers fell in."""


def switch_row(
    classifier: str,
    cadence: Cadence,
    task: int,
    before: float,
    curve: Iterable[tuple[int, float]],
    so_far: SwitchRow | None = None,
) -> SwitchRow:
    """Describe a switch by old accuracy through time, the mean over the tasks before `task`.

    Args:
        classifier: Whose accuracy it is.
        cadence: The series that it belongs to.
        task: The task that began, from 2.
        before: Old accuracy at the end of the task before.
        curve: For each evaluation in the task, in order, the updates since the switch and the
            old accuracy. The last is taken for the task's end.
        so_far: The row of the task's earlier evaluations, if `curve` continues them. The result
            does not depend on how a curve is cut, so a caller need keep only the row.
    """
    lowest, lowest_step, recovery_steps, after = before, 0, None, before
    if so_far:
        lowest, lowest_step = so_far["lowest"], so_far["lowest_step"]
        recovery_steps, after = so_far["recovery_steps"], so_far["after"]
    for updates, after in curve:
        is_back = before - after <= _RECOVERED_WITHIN * (before - lowest) + _ROUNDING
        if after < lowest - _ROUNDING:
            lowest_step, recovery_steps = updates, None
        elif is_back and recovery_steps is None:
            recovery_steps = updates
        lowest = min(lowest, after)
    return SwitchRow(
        classifier=classifier,
        cadence=cadence,
        task=task,
        before=before,
        lowest=lowest,
        after=after,
        lowest_step=lowest_step,
        recovery_steps=recovery_steps,
    )


def switches_from_rows(
    metrics: Iterable[MetricsRow], task_metrics: Iterable[TaskMetricsRow]
) -> list[SwitchRow]:
    """Describe the switches of a run that stored none, as a run of an earlier release did.

    Args:
        metrics: At least the rows that end each of the tasks, and the task before it.
        task_metrics: The rows of the tasks that are to be described, in any order.
    """
    ends = {(r["classifier"], r["cadence"], r["task"]): r for r in metrics if r["task_end"]}
    scored: dict[tuple[str, Cadence, int], dict[tuple[int, int], list[float]]]
    scored = defaultdict(lambda: defaultdict(list))
    for row in task_metrics:
        if row["eval_task"] < row["task"]:
            switch = row["classifier"], row["cadence"], row["task"]
            scored[switch][row["step"], row["epoch"]].append(row["acc"])
    rows = []
    for (classifier, cadence, task), moments in scored.items():
        start = ends.get((classifier, cadence, task - 1))
        if start and (classifier, cadence, task) in ends:
            curve = [(at[0] - start["step"], fmean(moments[at])) for at in sorted(moments)]
            rows.append(switch_row(classifier, cadence, task, start["acc"], curve))
    return rows
