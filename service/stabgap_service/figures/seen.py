"""The accuracy over everything seen, after each task: the curve that most papers show."""

from itertools import accumulate

from sqlalchemy import func, select

from stabgap_service.figures.data import over_seeds
from stabgap_service.figures.pens import by_classifier
from stabgap_service.figures.style import Chart, banded, counting_axis
from stabgap_service.figures.subject import Group, Subject
from stabgap_service.tables import metrics, run_classes

_BY_CLASSES = (None, "class", "task")
"""The scenarios in which a task is its new classes. A user's own loop names none."""


def seen(subject: Subject) -> Chart:
    own, rows = metrics.c, []
    value = 100 * (own.acc_task_aware if subject.task_aware else own.acc_pooled)
    ended = (own.cadence == "epoch", own.task_end)
    for group in subject.groups:
        classes = _classes_so_far(subject, group)
        for point in over_seeds(subject, group, metrics, value, ("classifier", "task"), *ended):
            if point["task"] in classes:
                point["classes"] = classes[point["task"]]
            rows.append(point)
    by_classes = all("classes" in row for row in rows)
    x = counting_axis(
        *(("classes", "Classes seen") if by_classes else ("task", "After task")), rows
    )
    pens, panel = by_classifier(subject, rows)
    told = ("variant",) * (len(subject.groups) > 1) + ("classifier", "task")
    title = "Task-aware accuracy" if subject.task_aware else "Accuracy"
    title += f" over the {'classes' if by_classes else 'tasks'} seen, after each task"
    return Chart(title, rows, banded(x, "Accuracy (%)", pens, told, dots=True), panel)


def _classes_so_far(subject: Subject, group: Group) -> dict[int, int]:
    if group.setup.scenario not in _BY_CLASSES:
        return {}
    task = run_classes.c.task
    query = select(task, func.count()).where(run_classes.c.run_id == group.ids[0])
    new = dict(subject.conn.execute(query.group_by(task).order_by(task)).all())
    return dict(zip(new, accumulate(new.values()), strict=True))
