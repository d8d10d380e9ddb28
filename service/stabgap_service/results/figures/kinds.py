"""The kinds of figure: how each is drawn, what it takes, and whether some runs have its data."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Select, Table, false, select, true
from typing_extensions import TypedDict

from stabgap_service import tables
from stabgap_service.results.figures import analyses, curves, finals, why
from stabgap_service.results.figures.chart import Chart
from stabgap_service.results.figures.subject import Subject
from stabgap_service.results.reading import TASK_END
from stabgap_service.results.variants import Cohort
from stabgap_service.tables import metrics, probes, task_metrics

Stored = Callable[[Subject, Cohort], Select[Any]]
"""It selects the rows that a figure reads. Their one column is the task that `task` chooses."""


class Kind(NamedTuple):
    title: str
    group: str
    make: Callable[[Subject], Chart]
    stored: Stored
    needs: str
    """What to do, or to wait for, while it has no data."""
    takes: tuple[str, ...] = ()
    """Which of `task_aware`, `classifier`, `cadence` and `view` can be chosen."""
    usual_task: str | None = None
    """What it shows unless a `task` is chosen, if one can be."""
    minima: bool = False
    """Whether it shows minima, which are compared only at one cadence."""


class OfferedFigure(TypedDict):
    kind: str
    title: str
    group: str
    needs: str | None
    """How to get its data. It is None if there is something to draw."""


class Offer(TypedDict):
    figures: list[OfferedFigure]
    variants: dict[str, str]
    """The label of every variant, by a key that `variant` takes too."""
    chosen: list[str]
    """The keys of those that were chosen, by `variant` or `best`, and have a run to draw."""


def _rows_of(table: Table, *where: ColumnElement[bool], task: str = "task") -> Stored:
    query = select(table.c[task]).where(*where)
    return lambda _, cohort: query.where(table.c.run_id.in_(cohort.ids))


def _in_series(table: Table, value: str, task: str = "task") -> Stored:
    """Select the rows that have a value, in the series that a curve would follow."""
    stored = _rows_of(table, table.c[value].is_not(None), task=task)
    return lambda subject, cohort: stored(subject, cohort).filter_by(cadence=subject.series)


def _layered(subject: Subject, cohort: Cohort) -> Select[Any]:
    has_layers = any(entry.layer is not None for entry in cohort.setup.classifiers)
    gaps = _rows_of(metrics, *_ENDED, metrics.c.sg.is_not(None), true() if has_layers else false())
    return gaps(subject, cohort)


def _swept(subject: Subject, cohort: Cohort) -> Select[Any]:
    compared = subject.swept and len(subject.everything) > 1 and cohort.succeeded
    return _rows_of(metrics, *_ENDED, true() if compared else false())(subject, cohort)


def _analysis(name: str) -> str:
    return f"add {name} to the spec's analysis list, or analyze a run that has succeeded"


_FALL, _ACCURACY, _BIAS = "the fall", "accuracy", "bias"
_TRAINING, _FEATURES = "training", "features"
_FIRST, _LAST, _ALL_SWITCHES = "Task 1", "The last task", "All switches"
_ENDED = (metrics.c.cadence == "epoch", TASK_END)
_OLD_BY_UPDATE = (task_metrics.c.cadence == "step", task_metrics.c.eval_task < task_metrics.c.task)
_EVALUATION = "training has not reached an evaluation"
_TASK_END = "no task has ended"
_OWN_CLASSES = "in a scenario whose tasks have classes of their own"
_STEPS = "it needs evaluation.first_steps or evaluation.every_steps, and a second task"

KINDS = {
    "why": Kind(
        "why it falls",
        _FALL,
        why.why,
        why.stored,
        "it needs a second task, and the classifiers head and nmc_oracle; the view cause needs "
        "evaluation.explain",
        ("view",),
        usual_task=_ALL_SWITCHES,
    ),
    "accuracy": Kind(
        "accuracy on one task",
        _ACCURACY,
        curves.accuracy,
        _in_series(task_metrics, "acc", task="eval_task"),
        _EVALUATION,
        ("task_aware", "classifier", "cadence"),
        usual_task=_FIRST,
    ),
    "average": Kind(
        "average accuracy",
        _ACCURACY,
        curves.average,
        _in_series(metrics, "acc"),
        _EVALUATION,
        ("task_aware", "classifier", "cadence"),
    ),
    "seen": Kind(
        "after each task",
        _ACCURACY,
        curves.seen,
        _rows_of(metrics, *_ENDED, metrics.c.acc_pooled.is_not(None)),
        _TASK_END,
        ("task_aware", "classifier"),
    ),
    "matrix": Kind(
        "task by task",
        _ACCURACY,
        finals.matrix,
        _rows_of(metrics, *_ENDED),
        _TASK_END,
        ("task_aware", "classifier"),
    ),
    "gap": Kind(
        "stability gap",
        _FALL,
        curves.gap,
        _in_series(metrics, "sg"),
        "it starts with the second task",
        ("classifier", "cadence"),
        minima=True,
    ),
    "layers": Kind(
        "by layer",
        _FALL,
        finals.layers,
        _layered,
        "it needs a classifier with a layer in evaluation.classifiers, and the second task's end",
        ("classifier",),
        usual_task=_LAST,
        minima=True,
    ),
    "ltb": Kind(
        "latest-task bias",
        _BIAS,
        curves.ltb,
        _in_series(metrics, "ltb"),
        f"it starts with the second task, {_OWN_CLASSES}",
        ("classifier", "cadence"),
    ),
    "loss": Kind(
        "loss",
        _TRAINING,
        curves.loss,
        _rows_of(tables.losses, tables.losses.c.value.is_not(None)),
        "no epoch has ended, or the run recorded no losses",
    ),
    "scalars": Kind(
        "scalars",
        _TRAINING,
        curves.scalars,
        _rows_of(tables.scalars, tables.scalars.c.value.is_not(None)),
        "it needs evaluation.metrics, or a method that logs",
        ("classifier", "cadence"),
    ),
    "steps": Kind(
        "by update",
        _FALL,
        curves.steps,
        _rows_of(task_metrics, *_OLD_BY_UPDATE, task="eval_task"),
        _STEPS,
        ("task_aware", "classifier"),
        usual_task=_FIRST,
    ),
    "boundary": Kind(
        "around the switches",
        _FALL,
        curves.boundary,
        _rows_of(task_metrics, *_OLD_BY_UPDATE),
        _STEPS,
        ("task_aware", "classifier"),
        usual_task=_ALL_SWITCHES,
    ),
    "confusion": Kind(
        "confusion",
        _BIAS,
        finals.confusion,
        _rows_of(tables.confusion),
        f"it needs a task's end, {_OWN_CLASSES}",
        ("classifier",),
        usual_task=_LAST,
    ),
    "sweep": Kind(
        "against a swept setting",
        _ACCURACY,
        finals.sweep,
        _swept,
        "it needs variants of a sweep that have succeeded, or a key to draw against",
        ("task_aware", "classifier"),
    ),
    "probe": Kind(
        "probe",
        _FEATURES,
        analyses.probe,
        _rows_of(probes, probes.c.eval_task == 0),
        _analysis("probe"),
    ),
    "probe-tasks": Kind(
        "probe by task",
        _FEATURES,
        analyses.probe_tasks,
        _rows_of(probes, probes.c.eval_task > 0),
        _analysis("probe"),
    ),
    "cka": Kind(
        "CKA", _FEATURES, analyses.cka, analyses.stored_cka, _analysis("cka"), usual_task=_LAST
    ),
    "tsne": Kind("t-SNE", _FEATURES, analyses.tsne, _rows_of(tables.tsne), _analysis("tsne")),
}


def offer(subject: Subject) -> Offer:
    """Say which figures have something to draw, without drawing any."""
    return {
        "figures": [
            {
                "kind": name,
                "title": subject.titled(kind.title),
                "group": subject.titled(kind.group),
                "needs": None if _has_data(kind, subject) else f"{kind.needs}.",
            }
            for name, kind in KINDS.items()
        ],
        "variants": subject.variants,
        "chosen": [cohort.key for cohort in subject.everything],
    }


def tasks_of(kind: Kind, subject: Subject) -> list[int]:
    """Return the values of `task` for which a figure has data."""
    if not kind.usual_task:
        return []
    queries = (kind.stored(subject, cohort).distinct() for cohort in subject.cohorts)
    return sorted({task for query in queries for task in subject.conn.scalars(query)})


def _has_data(kind: Kind, subject: Subject) -> bool:
    queries = (kind.stored(subject, cohort).limit(1) for cohort in subject.cohorts)
    return any(subject.conn.execute(query).first() for query in queries)
