"""What a figure is asked to show, and its points, averaged over seeds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from sqlalchemy import ColumnElement, Connection, Table, func, select

from stabgap.errors import SpecError, some
from stabgap.runs.events import Cadence
from stabgap_service.results.classifiers import labels_of, scored, shown_names
from stabgap_service.results.conditions import has_only_scores
from stabgap_service.results.frame import read_measures
from stabgap_service.results.measures import NEAR_ZERO, View
from stabgap_service.results.reading import near_zero_gaps
from stabgap_service.results.variants import Cohort, experiment_names, picked, read_cohorts
from stabgap_service.store import runs as run_store

Point = dict[str, Any]
"""A row of a figure's dataset, such as a variant, a classifier, `x`, `mean`, `low` and `high`."""
Bounds = tuple[float, float]
ANY: Bounds = (-math.inf, math.inf)
MOST_VARIANTS = 10
"""As many as can be told apart by colour."""


@dataclass(frozen=True)
class Subject:
    """What a figure is asked to show."""

    conn: Connection
    everything: list[Cohort]
    """Those that were chosen and have a run to draw."""
    variants: dict[str, str]
    """The label of every cohort by its key, chosen or not."""
    experiments: dict[int, str]
    best: bool = False
    """Whether `everything` is only each sweep's best."""
    task: int | None = None
    task_aware: bool = False
    key: str | None = None
    reference_run: int | None = None
    classifiers: Sequence[str] = ()
    """Only these, by label or shown name."""
    cadence: Cadence | None = None
    view: View | None = None

    @property
    def cohorts(self) -> list[Cohort]:
        return self.everything[:MOST_VARIANTS]

    @property
    def ids(self) -> list[int]:
        return [run for cohort in self.cohorts for run in cohort.ids]

    @cached_property
    def names(self) -> Mapping[str, str]:
        """What the figure calls each classifier, chosen or not."""
        listed = (entry for cohort in self.everything for entry in cohort.setup.classifiers)
        return shown_names(entry.label for entry in listed)

    @cached_property
    def chosen(self) -> list[str]:
        """The labels of the classifiers that were asked for."""
        return labels_of(self.classifiers, self.names) if self.everything else []

    @property
    def has_step_series(self) -> bool:
        return all(cohort.has_whole_step_series for cohort in self.cohorts)

    @property
    def series(self) -> Cadence:
        """The one that was asked for, or else the step series if every variant's is whole."""
        return self.cadence or ("step" if self.has_step_series else "epoch")

    @property
    def swept(self) -> list[str]:
        sweeps = (cohort.origin.overrides["sweep"] for cohort in self.everything)
        return list(dict.fromkeys(key for sweep in sweeps for key in sweep))

    def name(self, classifier: str) -> str:
        return self.names.get(classifier) or shown_names([classifier])[classifier]

    def only_chosen(self, classifier: ColumnElement[Any]) -> list[ColumnElement[bool]]:
        return [classifier.in_(self.chosen)] if self.chosen else []

    def accuracy(self, table: Table) -> ColumnElement[Any]:
        return table.c.acc_task_aware if self.task_aware else table.c.acc

    @cached_property
    def has_only_scores(self) -> bool:
        """Whether another's loop gave a score for each task, which need not be an accuracy."""
        return any(has_only_scores(cohort.facts) for cohort in self.cohorts)

    def titled(self, words: str) -> str:
        """Return a title in which `accuracy` is said to be task-aware or a score, if it is."""
        if self.has_only_scores:
            words = words.replace("accuracy", "score")
        elif self.task_aware:
            words = words.replace("accuracy", "task-aware accuracy")
        is_name = any(map(str.isupper, words))  # such as t-SNE
        return words if is_name else words.capitalize()

    def only_the_best(self) -> Self:
        """Keep each sweep's best variant, as the report does."""
        frame = read_measures(self.conn, self.everything, ["acc"])
        return replace(self, everything=frame.best(self.everything, self.chosen), best=True)

    def at_one_cadence(self, series: Cadence) -> tuple[Self, list[str]]:
        """For a figure of minima: keep those evaluated as the first was, and note the others."""
        first = next(filter(None, (cohort.cadences[series] for cohort in self.everything)), "")
        kept = [cohort for cohort in self.everything if cohort.cadences[series] in (first, "")]
        others = [c.label for c in self.everything if c.cadences[series] not in (first, "")]
        notes = [f"without {some(others, 3)}, evaluated at another cadence"] if others else []
        return replace(self, everything=kept), notes


def choose(
    conn: Connection, experiment_ids: Sequence[int], run_id: int | None, variants: Sequence[str]
) -> Subject:
    """Return the subject of a figure of some experiments' variants, or else of one run."""
    if (run_id is None) == (not experiment_ids):
        raise SpecError("experiment", "say which experiments to draw, or else which run.")
    if run_id is not None:
        experiment_ids = [run_store.require(conn, run_id)["experiment_id"]]
    names = experiment_names(conn, experiment_ids)
    cohorts = read_cohorts(conn, names, run_id)
    drawn = [cohort for cohort in picked(cohorts, variants) if cohort.shown]
    return Subject(conn, drawn, {cohort.key: cohort.label for cohort in cohorts}, names)


def over_seeds(
    subject: Subject,
    cohort: Cohort,
    table: Table,
    value: ColumnElement[Any],
    keys: Sequence[str],
    *where: ColumnElement[bool],
    bounds: Bounds = (0, 100),
) -> list[Point]:
    """Return, for each key in order, the mean of `value` over the cohort's runs, with its band.

    Classifiers come in the spec's order, under the names that the figure shows.
    """
    points: list[Point] = []
    columns = [table.c[key] for key in keys]
    query = select(*columns, func.avg(value), func.avg(value * value), func.count(value))
    query = query.where(table.c.run_id.in_(cohort.ids), value.is_not(None), *where)
    if "classifier" in keys:
        query = query.where(*subject.only_chosen(table.c.classifier))
    for *key, mean, square, n in subject.conn.execute(query.group_by(*columns).order_by(*columns)):
        variance = max(float(square) - float(mean) ** 2, 0) * n / (n - 1) if n > 1 else 0
        point = dict(zip(keys, key, strict=True), variant=cohort.label, seeds=n)
        points.append(point | band(float(mean), math.sqrt(variance), bounds))
    if "classifier" in keys:
        listed = scored(cohort.setup.classifiers, (point["classifier"] for point in points))
        places = {entry.label: place for place, entry in enumerate(listed)}
        points.sort(key=lambda point: places[point["classifier"]])
        for point in points:
            point["classifier"] = subject.name(point["classifier"])
    return points


def band(mean: float, std: float, bounds: Bounds = (0, 100)) -> Point:
    """Return a mean with one deviation either way, cut at what the measure cannot pass."""
    low, high = max(mean - std, bounds[0]), min(mean + std, bounds[1])
    return {"mean": round(mean, 5), "low": round(low, 5), "high": round(high, 5)}


def last_task(
    subject: Subject, cohort: Cohort, table: Table, *where: ColumnElement[bool]
) -> int | None:
    """Return the task that was asked for, or else the last that the table has."""
    newest = select(func.max(table.c.task)).where(table.c.run_id.in_(cohort.ids), *where)
    return subject.task or subject.conn.scalar(newest)


def near_zero_notes(
    subject: Subject, drawn: Sequence[Point], cadence: Cadence = "epoch"
) -> list[str]:
    """Return a note if any SG among the points is one that the report would mark."""
    shown = {(point["variant"], point["classifier"], point["task"]) for point in drawn}
    doubtful = (
        (cohort.label, subject.name(classifier), task)
        for cohort in subject.cohorts
        for _, classifier, task in near_zero_gaps(subject.conn, cohort.ids, cadence)
    )
    if shown.isdisjoint(doubtful):
        return []
    measure = "scores" if subject.has_only_scores else "accuracy"
    return [f"some SGs rest on {measure} under {NEAR_ZERO:.0%}"]


def which_task(rows: Sequence[Point]) -> str:
    """Name the one task that the rows are of. Variants may differ in which is their last."""
    tasks = {row["task"] for row in rows}
    return f"task {tasks.pop()}" if len(tasks) == 1 else "the last task"
