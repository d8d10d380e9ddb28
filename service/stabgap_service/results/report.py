"""The report on one or several experiments: opening sentences, means, differences, warnings."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import Column, ColumnElement, Connection, func, select

from stabgap.errors import SpecError, some
from stabgap_service.results import comparisons, conditions
from stabgap_service.results.classifiers import labels_of, shown_names
from stabgap_service.results.comparisons import Pair
from stabgap_service.results.frame import Frame, missed, read_frame
from stabgap_service.results.inventory import data_used
from stabgap_service.results.labels import counted, few, in_a_row
from stabgap_service.results.makeup import what_differs
from stabgap_service.results.measures import (
    MEASURES,
    PARTS,
    SCALAR,
    SHARES,
    STEP,
    averaged_in,
    measure_named,
    papers_measures,
    spread,
)
from stabgap_service.results.pivot import Axes, pivot_of
from stabgap_service.results.reading import of_runs, scalar_names
from stabgap_service.results.sentences import Fall, opening
from stabgap_service.results.shapes import FLAGS, Minima, Report, SummaryRow
from stabgap_service.results.tables import Findings, compared, usual_tables
from stabgap_service.results.variants import Cohort, experiment_names, picked, read_cohorts
from stabgap_service.store import experiments
from stabgap_service.tables import (
    ACTIVE,
    CANCELLED,
    FAILED,
    HALVED,
    INCOMPLETE,
    confusion,
    run_classes,
    runs,
)

_UNEQUAL_IMAGES = 1.25
_AVERAGED = {source: averaged_in(source) for source in FLAGS}
_COMPARED = ("acc", "drop", "lowest")
"""The measures whose differences are shown, unless others are asked for."""


def build_report(
    conn: Connection,
    ids: Sequence[int],
    *,
    minima: Minima = "in_task",
    compare: Sequence[str] = (),
    against: str | None = None,
    classifiers: Sequence[str] = (),
    variants: Sequence[str] = (),
    best: bool = False,
    axes: Axes | None = None,
) -> Report:
    """Report on some experiments.

    Args:
        conn: The database.
        ids: The experiments.
        minima: The window of min-ACC and WC-ACC.
        compare: Two variants to pair by seed.
        against: A variant to pair every other with, or else a classifier.
        classifiers: Show only these.
        variants: Show only these.
        best: Show only each group's best variant.
        axes: Give one pivoted table in place of the usual ones. Its measures are those compared.
    """
    names = experiment_names(conn, ids)
    asked = picked(read_cohorts(conn, names), variants)
    cohorts = [cohort for cohort in asked if cohort.statuses[HALVED] < len(cohort.runs)] or asked
    measures = _measures_named(conn, cohorts, axes.measures) if axes else []
    frame = read_frame(conn, cohorts, measures)
    listed = (
        e for cohort in cohorts for e in frame.classifiers(cohort) or cohort.setup.classifiers
    )
    known = shown_names(entry.label for entry in listed)
    chosen = labels_of(classifiers, known)
    kept = {None, *(chosen or known)}
    sentences: list[str] = []
    if best:
        rivals, cohorts = cohorts, frame.best(cohorts, chosen)
        sentences += _how_chosen(frame, rivals, cohorts, chosen, known)
    pairs = _pairs(frame, cohorts, compare, against, chosen, known)
    pairs = [pair for pair in pairs if {side.classifier for side in pair} <= kept]
    in_runs = [name for name in measures if name not in SHARES]
    paired_in = list(dict.fromkeys([*papers_measures(minima), *_COMPARED, *in_runs]))
    summary = [row for cohort in cohorts for row in _summary(frame, cohort, measures)]
    findings = Findings(
        frame,
        {cohort.label: cohort for cohort in cohorts},
        [row for row in summary if row["classifier"] in kept],
        comparisons.differences(frame, pairs, paired_in),
        data_used(conn, cohorts),
        minima,
        unequal_tasks=_has_unequal_tasks(conn, cohorts),
        chosen=chosen,
    )
    if axes:
        axes = replace(axes, measures=tuple(measures or ["acc"]))
    layout = pivot_of(conn, findings, axes, names) if axes else usual_tables(findings)
    falls = [_fall(frame, cohort, chosen) for cohort in cohorts]
    sentences += opening(falls, named=len(cohorts) > 1)
    if pairs and (compare or against):
        table, conclusion = compared(findings, in_runs or _COMPARED)
        layout.tables.append(table)
        sentences.append(conclusion)
        if shares := [name for name in measures if name in SHARES]:
            layout.warnings.append(f"{shares[0]} is a ratio of means, so no seed has one to pair.")
    elif compare or against:
        layout.warnings.append("nothing is paired, since one side has no results here.")
    overrides = {cohort.origin.label: cohort.origin.overrides for cohort in cohorts}
    shown = [experiments.require(conn, number) for number in names]
    return {
        "experiments": [{"id": row["id"], "name": row["name"]} for row in shown],
        "variants": {cohort.key: cohort.label for cohort in cohorts if frame.classifiers(cohort)},
        "what_differs": what_differs(conn, names, cohorts),
        "minima": minima,
        "unequal_tasks": findings.unequal_tasks,
        "summary": findings.summary,
        "differences": findings.differences,
        "verdict": "\n".join(sentences) or None,
        "warnings": [
            *layout.warnings,
            *_selection_warnings(asked, best=best),
            *_comparison_warnings(cohorts),
            *_run_warnings(cohorts),
        ],
        "best": list(overrides.values()) if best else None,
        "data": findings.data,
        "evaluated": findings.evaluated(cohorts),
        "title": ", ".join(f"{row['name']} (experiment {row['id']})" for row in shown),
        "tables": layout.tables,
        "notes": layout.notes if findings.done else ["No run has succeeded."],
        "pivot": layout.numbers,
    }


def specs_of(conn: Connection, ids: Sequence[int]) -> list[tuple[str, Any]]:
    """Return each experiment's spec as posted, and each variant's as resolved, with titles."""
    names = experiment_names(conn, ids)
    labels = {cohort.first.id: cohort.label for cohort in read_cohorts(conn, names)}
    query = select(runs.c.id, runs.c.spec)
    resolved = {row.id: row.spec for row in of_runs(conn, query, runs.c.id, list(labels))}
    found = [(f"{names[n]}, as posted", experiments.require(conn, n)["spec"]) for n in names]
    return found + [(f"{labels[run]}, as run {run} resolved it", resolved[run]) for run in labels]


def _measures_named(conn: Connection, cohorts: list[Cohort], typed: Sequence[str]) -> list[str]:
    """Find measures and scalars by name. A view's name stands for all of its parts."""
    typed = [name for word in typed for name in PARTS.get(word, [word])]
    ids = [run.id for cohort in cohorts for run in cohort.succeeded]
    scalars = () if set(typed) <= set(MEASURES) else scalar_names(conn, ids)
    return list(dict.fromkeys(measure_named(name, scalars) for name in typed))


def _summary(frame: Frame, cohort: Cohort, asked: Sequence[str]) -> Iterator[SummaryRow]:
    count, head = cohort.statuses, frame.head(cohort)
    predictor = cohort.setup.predictor or head or frame.deciding(cohort)
    labels: list[str | None] = [entry.label for entry in frame.classifiers(cohort)]
    for classifier in labels or [None]:
        finals = list(frame.finals(cohort, classifier).values())
        row: SummaryRow = {
            "experiment_id": cohort.origin.experiment_id,
            "variant": cohort.origin.name,
            "label": cohort.label,
            "split": cohort.first.split,
            "classifier": classifier,
            "n": len(finals),
            "failed": count[FAILED],
            "cancelled": count[CANCELLED],
            "unfinished": sum(count[status] for status in (*ACTIVE, INCOMPLETE)),
        }
        scalars = [name for name in asked if name.startswith(SCALAR)]
        for source, flags in FLAGS.items():
            for measure in [*_AVERAGED[source], *(scalars if source == "epoch" else ())]:
                found = spread([values.get(measure) for values in finals])
                row |= {f"{measure}_{part}": value for part, value in found.items()}
            row |= {flag: sum(bool(values.get(flag)) for values in finals) for flag in flags}
            if source == "step":
                row["step_missed"] = missed(row["step_fall_mean"], row["step_fall_by_epoch_mean"])
            if source != "switches":
                prefix = STEP if source == "step" else ""
                is_head = head is not None and classifier == head
                row[f"{prefix}head_share"] = frame.head_share(cohort, prefix) if is_head else None
        yield row | {"predictor": classifier == predictor}


def _pairs(
    frame: Frame,
    cohorts: list[Cohort],
    compare: Sequence[str],
    against: str | None,
    chosen: Sequence[str],
    classifiers: dict[str, str],
) -> list[Pair]:
    """Return what is paired. Unasked, the JSON has each classifier against the head."""
    if compare and against is not None:
        raise SpecError("against", "it and compare both say what to pair; keep one.")
    if compare:
        return comparisons.two_variants(frame, cohorts, compare)
    if against is None:
        return comparisons.against_classifier(frame, cohorts)
    is_variant = any(against in cohort.names for cohort in cohorts)
    if not is_variant and against in (*classifiers, *classifiers.values()):
        return comparisons.against_classifier(frame, cohorts, *labels_of([against], classifiers))
    baseline = comparisons.named(cohorts, against, "against")
    return comparisons.against_variant(frame, cohorts, baseline, chosen)


def _fall(frame: Frame, cohort: Cohort, chosen: Sequence[str]) -> Fall:
    values, series = [frame.values[run.id] for run in cohort.succeeded], cohort.densest_series
    classifier, evaluated = frame.deciding(cohort, chosen), cohort.cadences[series]
    scored_by = "the score" if conditions.has_only_scores(cohort.facts) else "accuracy"
    return Fall(cohort.label, cohort.setup, values, classifier, series, evaluated, scored_by)


def _how_chosen(
    frame: Frame,
    rivals: list[Cohort],
    winners: list[Cohort],
    chosen: Sequence[str],
    names: dict[str, str],
) -> Iterator[str]:
    """Say which variants are the best, and by which classifiers they were ranked."""
    if not winners:
        return
    ranked_by = defaultdict(list)
    for cohort in rivals:
        if frame.finals(cohort, classifier := cohort.deciding_classifier(chosen)):
            ranked_by[names[classifier]].append(cohort.label)
    ranked = sum(map(len, ranked_by.values()))
    judges = [
        f"the classifier {name}" + (f" for {few(labels)}" if len(ranked_by) > 1 else "")
        for name, labels in ranked_by.items()
    ]
    best = "the best is" if len(winners) == 1 else "the best of their groups are"
    text = (
        f"Of {counted(ranked, 'variant')}, {best} {few([cohort.label for cohort in winners])}, by "
        f"the final validation ACC of {', and of '.join(judges)}."
    )
    yield " ".join(text.split())  # a paragraph is one line, whatever a label holds


def _selection_warnings(cohorts: list[Cohort], *, best: bool) -> Iterator[str]:
    if best:
        yield (
            "these are the validation figures by which the variants were chosen, so they flatter "
            "them; `stabgap rerun ID --best` trains them for the test split."
        )
        if any(cohort.statuses[status] for cohort in cohorts for status in ACTIVE):
            yield "some runs have not ended, so the best may still change."
    if halved := sum(cohort.statuses[HALVED] for cohort in cohorts):
        yield f"halving stopped {counted(halved, 'run')} early; none is counted."


def _comparison_warnings(cohorts: list[Cohort]) -> Iterator[str]:
    """Explain what the tables keep apart."""
    done = [cohort for cohort in cohorts if cohort.succeeded]
    by_variant = defaultdict(list)
    for cohort in done:
        by_variant[cohort.origin.label].append(cohort.facts)
    for label, groups in by_variant.items():
        if len(groups) > 1:
            # Only a plug-in's fact has a space in its name, as in `method mine`.
            names = conditions.differences(groups)
            differing = some((f"the code of the plug-in {n}" if " " in n else n for n in names), 5)
            yield f"{_runs_of(label)} differ in {differing}, so they are not averaged together."
    if len(found := conditions.regimes(cohort.setup for cohort in cohorts)) > 1:
        yield (
            f"these variants are of different scenarios ({in_a_row(found)}), "
            "so their figures answer different questions."
        )
    elif len(by_variant) > 1 and len({cohort.data_group for cohort in done}) > 1:
        data = [conditions.about_data(cohort.facts) for cohort in done]
        yield (
            f"these variants differ in {some(conditions.differences(data), 5)}; only those with "
            "the same data and tasks are ranked or paired."
        )
    if len({tuple(cohort.cadences.values()) for cohort in done}) > 1:
        yield (
            "these runs were evaluated at different cadences, and more evaluations find lower "
            "minima; drops, SG and minima are compared only within one cadence."
        )


def _run_warnings(cohorts: list[Cohort]) -> Iterator[str]:
    for cohort in (cohort for cohort in cohorts if cohort.succeeded):
        if changed := conditions.changed_on_resuming(cohort.facts):
            yield f"the {in_a_row(changed)} changed between attempts of {_runs_of(cohort.label)}."


def _runs_of(label: str) -> str:
    return "the runs" if label == "default" else f"the runs of {label}"


def _has_unequal_tasks(conn: Connection, cohorts: list[Cohort]) -> bool:
    """Tell whether tasks differ in classes, or by so many images that pooling them matters."""
    last_tasks = {c.first.id: c.tasks for c in cohorts if c.succeeded and c.tasks}

    def uneven(task: Column[int], amount: ColumnElement[int], most: float, *where: Any) -> bool:
        run_id, sizes = task.table.c.run_id, defaultdict(list)
        query = select(run_id, task, amount).where(*where).group_by(run_id, task)
        for run, number, size in of_runs(conn, query, run_id, list(last_tasks)):
            if number <= last_tasks[run]:  # a run may stop early
                sizes[run].append(size)
        return any(max(found) > most * min(found) for found in sizes.values())

    # A task's images are counted once by each classifier when it ends, so the ratios hold.
    ended = confusion.c.task == confusion.c.true_task
    return uneven(run_classes.c.task, func.count(), 1) or uneven(
        confusion.c.true_task, func.sum(confusion.c.images), _UNEQUAL_IMAGES, ended
    )
