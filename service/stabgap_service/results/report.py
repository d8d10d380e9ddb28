"""The report on one or several experiments: means, differences, a closing sentence and warnings."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, cast

from sqlalchemy import Column, ColumnElement, Connection, func, select

from stabgap.errors import SpecError, some, suggest
from stabgap.runs.events import Cadence
from stabgap_service.results import conditions
from stabgap_service.results.classifiers import labels_of, shown_names
from stabgap_service.results.frame import Frame, missed, read_drops, read_frame
from stabgap_service.results.inventory import data_used
from stabgap_service.results.labels import counted, in_a_row
from stabgap_service.results.measures import MEASURES, STEP, averaged_in, headline, paired, spread
from stabgap_service.results.pivot import Axes, pivot_of
from stabgap_service.results.reading import of_runs
from stabgap_service.results.shapes import FLAGS, Difference, Minima, Report, SummaryRow
from stabgap_service.results.tables import Findings, lay_out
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
_MOST_IN_A_SENTENCE = 6
_AVERAGED = {series: averaged_in(series) for series in FLAGS}
_Compared = tuple[Cohort, str]
"""A cohort and one of its classifiers."""


def build_report(
    conn: Connection,
    ids: Sequence[int],
    *,
    minima: Minima = "in_task",
    compare: Sequence[str] = (),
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
        compare: Two variants to pair by seed. Without them, classifiers are paired with the head.
        classifiers: Show only these.
        variants: Show only these.
        best: Show only each group's best variant.
        axes: Give one pivoted table in place of the usual ones.
    """
    names = experiment_names(conn, ids)
    asked = picked(read_cohorts(conn, names), variants)
    cohorts = [cohort for cohort in asked if cohort.statuses[HALVED] < len(cohort.runs)] or asked
    frame = read_frame(conn, cohorts)
    listed = (
        e for cohort in cohorts for e in frame.classifiers(cohort) or cohort.setup.classifiers
    )
    known = shown_names(entry.label for entry in listed)
    chosen = labels_of(classifiers, known)
    kept = {None, *(chosen or known)}
    if best:
        cohorts = frame.best(cohorts, chosen)
    pairs = _two_variants(frame, cohorts, compare) if compare else _against_the_head(frame, cohorts)
    summary = [row for cohort in cohorts for row in _summary(frame, cohort)]
    findings = Findings(
        frame,
        {cohort.label: cohort for cohort in cohorts},
        [row for row in summary if row["classifier"] in kept],
        [_difference(frame, a, b, minima) for a, b in pairs if {a[1], b[1]} <= kept],
        data_used(conn, cohorts),
        minima,
        unequal_tasks=_has_unequal_tasks(conn, cohorts),
    )
    layout = lay_out(findings, pivot_of(conn, findings, axes, names, chosen) if axes else None)
    overrides = {cohort.origin.label: cohort.origin.overrides for cohort in cohorts}
    shown = [experiments.require(conn, number) for number in names]
    return {
        "experiments": [{"id": row["id"], "name": row["name"]} for row in shown],
        "minima": minima,
        "unequal_tasks": findings.unequal_tasks,
        "summary": findings.summary,
        "differences": findings.differences,
        "verdict": _closing_sentences(conn, frame, cohorts),
        "warnings": [
            *layout.warnings,
            *_selection_warnings(asked, best=best),
            *_comparison_warnings(cohorts),
            *_run_warnings(frame, cohorts, known),
        ],
        "best": list(overrides.values()) if best else None,
        "data": findings.data,
        "evaluated": findings.evaluated(cohorts),
        "title": ", ".join(f"{row['name']} (experiment {row['id']})" for row in shown),
        "tables": layout.tables,
        "notes": layout.notes,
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


def _summary(frame: Frame, cohort: Cohort) -> Iterator[SummaryRow]:
    count, head = cohort.statuses, frame.head(cohort)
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
        for series, flags in FLAGS.items():
            for measure in _AVERAGED[series]:
                found = spread([values.get(measure) for values in finals])
                row |= {f"{measure}_{part}": value for part, value in found.items()}
            row |= {flag: sum(bool(values.get(flag)) for values in finals) for flag in flags}
            prefix = STEP if series == "step" else ""
            if prefix:
                row["step_missed"] = missed(row["step_fall_mean"], row["step_fall_by_epoch_mean"])
            is_head = head is not None and classifier == head
            row[f"{prefix}head_share"] = frame.head_share(cohort, prefix) if is_head else None
        yield row


def _against_the_head(frame: Frame, cohorts: list[Cohort]) -> list[tuple[_Compared, _Compared]]:
    """Pair every classifier with the head, but for the oracle NMC, which is no real rival."""
    return [
        ((cohort, entry.label), (cohort, head))
        for cohort in cohorts
        if (head := frame.head(cohort)) is not None
        for entry in frame.classifiers(cohort)
        if entry.label != head and not entry.is_oracle
    ]


def _two_variants(
    frame: Frame, cohorts: list[Cohort], compare: Sequence[str]
) -> list[tuple[_Compared, _Compared]]:
    """Pair two variants under each classifier that both have."""
    if len(compare) != 2:
        raise SpecError("compare", "name exactly two variants.")
    first, second = (_named(cohorts, name) for name in compare)
    if first is second:
        raise SpecError("compare", "both names are of one variant; name two.")
    data = [conditions.about_data(cohort.facts) for cohort in (first, second)]
    if differing := conditions.differences(data):
        raise SpecError(
            "compare",
            f"{first.label!r} and {second.label!r} differ in {some(differing, 5)}, so their runs "
            "cannot be paired; compare variants that share their data and tasks.",
        )
    shared = [e.label for e in frame.classifiers(first) if frame.finals(second, e.label)]
    return [((first, label), (second, label)) for label in shared]


def _named(cohorts: list[Cohort], name: str) -> Cohort:
    found = [cohort for cohort in cohorts if name == cohort.label] or [
        cohort for cohort in cohorts if name in (cohort.origin.label, cohort.origin.name)
    ]
    if not found:
        known = {word for cohort in cohorts for word in (cohort.label, cohort.origin.name)}
        raise SpecError("compare", f"no variant is labelled {name!r}; {suggest(name, known)}")
    if len(found) > 1:
        labels = [cohort.label for cohort in found]
        raise SpecError("compare", f"{name!r} stands for several rows; use one of {labels}.")
    return found[0]


def _difference(frame: Frame, first: _Compared, second: _Compared, minima: Minima) -> Difference:
    found: dict[str, Any] = {"first": first[0].label, "first_classifier": first[1]}
    found |= {"second": second[0].label, "second_classifier": second[1]}
    one_cadence = first[0].cadences["epoch"] == second[0].cadences["epoch"]
    for measure in headline(minima):
        if one_cadence or not MEASURES[measure].timed:
            found[measure] = paired(frame.by_seed(*first, measure), frame.by_seed(*second, measure))
    return cast("Difference", found)


def _closing_sentences(conn: Connection, frame: Frame, cohorts: list[Cohort]) -> str | None:
    """Say how far old tasks fall, by the step series if all have it, since epochs miss troughs."""
    done = [cohort for cohort in cohorts if frame.head(cohort)]
    if len(done) > _MOST_IN_A_SENTENCE:
        return None
    series: Cadence = "step" if all(cohort.setup.every_steps for cohort in done) else "epoch"
    by_cadence = defaultdict(list)
    for cohort in done:
        first = cohort.setup.from_task
        when = [cohort.cadences[series], f"from task {first}" if first > 2 else ""]
        by_cadence[", ".join(filter(None, when))].append(cohort)

    def falls(classifiers: list[tuple[Cohort, str | None]]) -> list[str]:
        return [
            f"{100 * fmean(drops):.1f} points on average ({100 * max(drops):.1f} at most)"
            + (f" in {cohort.label}" if len(cohorts) > 1 else "")
            for cohort, label in classifiers
            if label and (drops := read_drops(conn, cohort, label, series))
        ]

    sentences = []
    for cadence, alike in by_cadence.items():
        if heads := falls([(cohort, frame.head(cohort)) for cohort in alike]):
            lead = f"{cadence[0].upper()}{cadence[1:]}, the" if cadence else "The"
            sentences.append(
                f"{lead} head's accuracy on an old task falls after a task switch by "
                f"{in_a_row(heads)}."
            )
            if oracles := falls([(cohort, frame.oracle(cohort)) for cohort in alike]):
                sentences.append(
                    f"An oracle NMC's, on the same features, falls by {in_a_row(oracles)}."
                )
    return " ".join(sentences) or None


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
    if len({cohort.cadences["epoch"] for cohort in done}) > 1:
        yield (
            "these runs were evaluated at different cadences, and more evaluations find lower "
            "minima; SG and minima are compared only within one cadence."
        )


def _run_warnings(frame: Frame, cohorts: list[Cohort], names: dict[str, str]) -> Iterator[str]:
    done = [cohort for cohort in cohorts if cohort.succeeded]
    if blind := [c.label for c in done if c.setup.online and not c.setup.every_steps]:
        where = f" in {some(blind, 3)}" if len(cohorts) > 1 else ""
        yield (
            f"online training{where} was evaluated only at each task's end, so its minima and SG "
            "miss the gap; set evaluation.every_steps."
        )
    for cohort in done:
        where = "" if cohort.label == "default" else f" of {cohort.label}"
        for entry in frame.classifiers(cohort):
            partial = frame.by_seed(cohort, entry.label, "sg_partial")
            if short := sum(map(bool, partial.values())):
                yield (
                    f"in {short} of {len(partial)} runs{where}, the {names[entry.label]}'s "
                    "SG leaves out old tasks whose accuracy was already 0."
                )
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
