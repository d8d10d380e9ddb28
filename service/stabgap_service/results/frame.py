"""The long frame of values: one for each succeeded run, classifier and measure.

Every mean of final results, and the choice of a best variant, is taken from it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from sqlalchemy import Connection, and_, case, func, literal_column, select

from stabgap.errors import SpecError
from stabgap.runs.events import Cadence
from stabgap_service.results.classifiers import ListedClassifier, scored
from stabgap_service.results.falls import FallRows, fall_values
from stabgap_service.results.measures import SCALAR, STEP, RunValues, averaged_in
from stabgap_service.results.reading import MOMENT, TASK_END, in_batches, near_zero_gaps, of_runs
from stabgap_service.results.variants import Cohort
from stabgap_service.tables import (
    FAILED,
    drop_parts,
    metrics,
    results,
    scalars,
    stages,
    switches,
    task_metrics,
)

_Values = dict[str, float | None]
_LEAST_GAP = 0.01


@dataclass(frozen=True)
class Frame:
    values: dict[int, RunValues]
    """By run, classifier and measure. A name such as `sg_near_zero` holds a flag, 0 or 1."""

    def classifiers(self, cohort: Cohort) -> list[ListedClassifier]:
        """Return those with results, in the spec's order."""
        labels = {label for run in cohort.succeeded for label in self.values[run.id]}
        return scored(cohort.setup.classifiers, labels)

    def head(self, cohort: Cohort) -> str | None:
        return next((entry.label for entry in self.classifiers(cohort) if entry.is_head), None)

    def oracle(self, cohort: Cohort) -> str | None:
        return next((entry.label for entry in self.classifiers(cohort) if entry.is_oracle), None)

    def deciding(self, cohort: Cohort, asked: Sequence[str] = ()) -> str:
        """Return the classifier that stands for a cohort or, if it has no results, one that has."""
        labels = [entry.label for entry in self.classifiers(cohort)]
        wanted = cohort.deciding_classifier([label for label in asked if label in labels])
        return wanted if wanted in labels or not labels else labels[0]

    def finals(self, cohort: Cohort, classifier: str | None) -> dict[int, _Values]:
        """Return each seed's values."""
        return {
            run.seed: self.values[run.id][classifier]
            for run in cohort.succeeded
            if classifier in self.values[run.id]
        }

    def by_seed(self, cohort: Cohort, classifier: str, measure: str) -> dict[int, float | None]:
        finals = self.finals(cohort, classifier)
        return {seed: values.get(measure) for seed, values in finals.items()}

    def head_share(self, cohort: Cohort, prefix: str = "") -> float | None:
        """Compare the head's mean SG with the oracle NMC's, where both cover every old task."""
        heads = self.finals(cohort, self.head(cohort))
        oracles = self.finals(cohort, self.oracle(cohort))
        pairs = [
            (head.get(f"{prefix}whole_sg"), oracles[seed].get(f"{prefix}whole_sg"))
            for seed, head in heads.items()
            if seed in oracles
        ]
        whole = [(head, oracle) for head, oracle in pairs if None not in (head, oracle)]
        if not whole:
            return None
        head, oracle = (fmean(gaps) for gaps in zip(*whole, strict=True))
        return 1 - oracle / head if head >= _LEAST_GAP else None

    def best(self, cohorts: Sequence[Cohort], classifiers: Sequence[str]) -> list[Cohort]:
        """Return each group's cohort with the highest final ACC. The earlier wins a tie."""
        if any(run.split != "validation" for cohort in cohorts for run in cohort.runs):
            raise SpecError(
                "best",
                "these variants were scored on test data, which must not choose among them; "
                "tune with evaluation.split: validation.",
            )
        leaders: dict[tuple[int, str | None, int], tuple[float, Cohort]] = {}
        for cohort in cohorts:
            by_seed = self.by_seed(cohort, cohort.deciding_classifier(classifiers), "acc")
            if not by_seed:
                continue
            # As in halving, a failed seed counts as 0, since the others alone would flatter.
            score = fmean([*(acc or 0 for acc in by_seed.values()), *[0] * cohort.statuses[FAILED]])
            group = (cohort.origin.experiment_id, cohort.origin.rivals, cohort.data_group)
            if group not in leaders or score > leaders[group][0]:
                leaders[group] = (score, cohort)
        return [cohort for _, cohort in leaders.values()]


def read_measures(conn: Connection, cohorts: Sequence[Cohort], measures: Sequence[str]) -> Frame:
    """Return a frame of some columns of the view `results`, and of the last `task`."""
    values: dict[int, RunValues] = {run.id: {} for c in cohorts for run in c.succeeded}
    names = ["task", *measures]
    query = select(*(results.c[name] for name in ("run_id", "classifier", *names)))
    for run, classifier, *found in of_runs(conn, query, results.c.run_id, list(values)):
        values[run][classifier] = dict(zip(names, found, strict=True))
    return Frame(values)


def read_frame(conn: Connection, cohorts: Sequence[Cohort], asked: Sequence[str] = ()) -> Frame:
    """Return a frame of every measure, of the scalars among `asked`, and of SG's flags."""
    frame = read_measures(conn, cohorts, averaged_in("epoch"))
    _add_gap_flags(conn, frame.values, "epoch")
    stepped = [run.id for cohort in cohorts if cohort.setup.every_steps for run in cohort.succeeded]
    _add_step_series(conn, frame, stepped)
    _add_falls(conn, frame, cohorts)
    if names := [name.removeprefix(SCALAR) for name in asked if name.startswith(SCALAR)]:
        _add_scalars(conn, frame, names)
    return frame


def missed(fall: float | None, by_epoch: float | None) -> float | None:
    """Return the share of a fall that epochs' ends do not show."""
    if fall is None or by_epoch is None or fall < _LEAST_GAP:
        return None
    return 1 - max(by_epoch, 0) / fall


def _add_falls(conn: Connection, frame: Frame, cohorts: Sequence[Cohort]) -> None:
    switch_rows, part_rows = defaultdict[int, list[Any]](list), defaultdict[int, list[Any]](list)
    for series in ("step", "epoch"):
        alike = [cohort for cohort in cohorts if cohort.densest_series == series]
        ids = [run.id for cohort in alike for run in cohort.succeeded]
        query = select(switches).where(switches.c.cadence == series)
        for row in of_runs(conn, query, switches.c.run_id, ids):
            switch_rows[row.run_id].append(row._mapping)
        heads = set(filter(None, map(frame.head, alike)))
        for row in _parts_at_lowest_steps(conn, ids, series, heads):
            part_rows[row.run_id].append(row._mapping)
    for cohort in cohorts:
        rows = [FallRows(switch_rows[run.id], part_rows[run.id]) for run in cohort.succeeded]
        found = fall_values(rows, cohort.densest_series, cohort.setup.from_task, frame.head(cohort))
        for run, falls in zip(cohort.succeeded, found, strict=True):
            for classifier, values in frame.values[run.id].items():
                values |= falls.get(classifier, {})


def _parts_at_lowest_steps(
    conn: Connection, ids: list[int], series: Cadence, heads: set[str]
) -> Iterator[Any]:
    """Read only these rows of `drop_parts`, since a run may have them for every update."""
    switch, ended, lowest = switches.c, metrics.alias("ended"), metrics.alias("lowest")
    series_keys = ("run_id", "cadence", "classifier")
    start = select(ended.c.step).where(
        *(ended.c[key] == switch[key] for key in series_keys),
        ended.c.task == switch.task - 1,
        literal_column("ended.task_end"),
    )
    troughs = (
        select(
            *switch[*series_keys, "task"],
            (start.scalar_subquery() + switch.lowest_step).label("step"),
        )
        .where(switch.cadence == series, switch.classifier.in_(heads))
        .where(switch.lowest < switch.before)
    )
    for batch in in_batches(ids):
        at = troughs.where(switch.run_id.in_(batch)).cte().prefix_with("MATERIALIZED")
        evaluation = [lowest.c[key] == at.c[key] for key in (*series_keys, "task", "step")]
        its_parts = [drop_parts.c[key] == lowest.c[key] for key in MOMENT if key != "classifier"]
        joined = at.join(lowest, and_(*evaluation)).join(drop_parts, and_(*its_parts))
        yield from conn.execute(select(drop_parts).select_from(joined)).all()


def _add_scalars(conn: Connection, frame: Frame, names: Sequence[str]) -> None:
    """Add each scalar's last value, which is the epoch series' if that has it.

    One that belongs to no classifier counts for all of them.
    """
    row = scalars.c
    last_task = select(func.max(stages.c.task)).where(stages.c.run_id == row.run_id)
    query = select(row.run_id, row.classifier, row.name, row.value)
    query = query.where(row.name.in_(names), row.task == last_task.scalar_subquery())
    query = query.order_by(row.cadence.desc(), row.epoch, row.step)
    for run, classifier, name, value in of_runs(conn, query, row.run_id, list(frame.values)):
        for label, values in frame.values[run].items():
            if classifier in (None, label):
                values[SCALAR + name] = value


def _add_gap_flags(conn: Connection, runs: dict[int, RunValues], series: Cadence) -> None:
    near_zero = near_zero_gaps(conn, list(runs), series)
    ever_near_zero = {(run, classifier) for run, classifier, _ in near_zero}
    for run, classifiers in runs.items():
        for classifier, values in classifiers.items():
            old_tasks = (values["task"] or 1) - 1
            values["sg_near_zero"] = (run, classifier, values["task"]) in near_zero
            values["sg_negative"] = (values["sg"] or 0) < 0
            values["sg_partial"] = values["sg_tasks"] not in (None, old_tasks)
            values["whole_sg"] = values["sg"] if values["sg_tasks"] == old_tasks else None
            values["avg_sg_near_zero"] = (run, classifier) in ever_near_zero
            values["avg_sg_negative"] = (values.get("avg_sg") or 0) < 0


def _add_step_series(conn: Connection, frame: Frame, ids: list[int]) -> None:
    """Add where each whole step series ends, under names that start with `step_`."""
    row, ends = metrics.c, defaultdict[int, RunValues](dict)
    stored = [name.removeprefix(STEP) for name in averaged_in("step")]
    names = ["task", "sg_tasks", *(name for name in stored if name in row)]
    query = select(row.run_id, row.classifier, *(row[name] for name in names))
    query = query.where(row.cadence == "step", TASK_END).order_by(row.task)
    for run, classifier, *found in of_runs(conn, query, row.run_id, ids):
        ends[run][classifier] = dict(zip(names, found, strict=True))
    _add_gap_flags(conn, ends, "step")
    by_epoch = _at_epochs_ends(conn, ids)
    for run, classifiers in ends.items():
        for classifier, values in classifiers.items():
            if (old_tasks := by_epoch.get((run, classifier))) and values["min_acc"] is not None:
                learned, lowest = (fmean(column) for column in zip(*old_tasks, strict=True))
                values |= {"fall": learned - values["min_acc"], "fall_by_epoch": learned - lowest}
            if classifier in frame.values[run]:
                frame.values[run][classifier] |= {STEP + name: values[name] for name in values}


def _at_epochs_ends(
    conn: Connection, ids: list[int]
) -> dict[tuple[int, str], list[tuple[float, float]]]:
    """Return each old task's accuracy at its own end, and its lowest at a later epoch's end.

    Both are from the step series, since the epoch series scores other images.
    """
    found, overall, each = defaultdict(list), metrics.c, task_metrics.c
    epoch = [overall[key] for key in MOMENT[:-1]]
    for batch in in_batches(ids):
        ends = (
            select(
                *epoch,
                func.max(overall.step).label("step"),
                func.count(case((overall.task_end, 1))).label("task_ends"),
            )
            .where(overall.run_id.in_(batch), overall.cadence == "step")
            .group_by(*epoch)
            .subquery()
        )
        at_its_end = and_(each.task == each.eval_task, ends.c.task_ends > 0)
        learned = func.min(case((at_its_end, each.acc)))
        lowest = func.min(case((each.task > each.eval_task, each.acc)))
        query = select(each.run_id, each.classifier, learned, lowest)
        query = query.join_from(
            ends, task_metrics, and_(*(each[key] == ends.c[key] for key in MOMENT))
        ).group_by(each.run_id, each.classifier, each.eval_task)
        for run, label, *pair in conn.execute(query):
            if None not in pair:
                found[run, label].append((pair[0], pair[1]))
    return found
