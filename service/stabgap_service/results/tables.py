"""A report's numbers as titled tables of text, which every format then shows alike."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from stabgap.errors import some
from stabgap_service.results.classifiers import shown_names
from stabgap_service.results.comparisons import conclusion
from stabgap_service.results.conditions import OBSERVED
from stabgap_service.results.frame import Frame
from stabgap_service.results.labels import counted, in_a_row
from stabgap_service.results.measures import (
    CONFIDENCE,
    NEAR_ZERO,
    SHARES,
    Interval,
    described,
    headings,
    papers_measures,
)
from stabgap_service.results.shapes import (
    LEFT_OUT,
    DataUsed,
    Difference,
    Minima,
    NumberTable,
    SummaryRow,
    TextTable,
    spread_of,
)
from stabgap_service.results.variants import Cohort

MISSING = "–"
_MOST_SETTINGS = 2
_PROBED = ("probe_first", "probe_delta")
_GAP = ("before", "lowest", "after", "drop", "recovered")
_DE_LANGE = ("step_acc", "step_min_acc", "step_wc_acc", "step_wf10")


@dataclass(frozen=True)
class Findings:
    """What a report has found, before it is laid out."""

    frame: Frame
    cohorts: dict[str, Cohort]
    """By label."""
    summary: list[SummaryRow]
    differences: list[Difference]
    data: list[DataUsed]
    minima: Minima
    unequal_tasks: bool
    chosen: Sequence[str]
    """The classifiers that were asked for."""

    @cached_property
    def done(self) -> list[SummaryRow]:
        return [row for row in self.summary if row["n"]]

    @cached_property
    def deciding(self) -> list[SummaryRow]:
        """The row of each cohort that stands for it."""
        labels = {label: self.frame.deciding(cohort) for label, cohort in self.cohorts.items()}
        return [row for row in self.done if row["classifier"] == labels[row["label"]]]

    @cached_property
    def names(self) -> dict[str, str]:
        """What the tables call each classifier."""
        return shown_names(row["classifier"] for row in self.done)

    @cached_property
    def has_variants(self) -> bool:
        return set(self.cohorts) != {"default"}

    def by_cadence(self, rows: list[SummaryRow], measure: str) -> dict[str, list[SummaryRow]]:
        """Group rows by how a measure was evaluated. One with no result joins the first group."""
        cadences = {label: c.cadence_of(described(measure)) for label, c in self.cohorts.items()}
        known = list(dict.fromkeys(cadences[row["label"]] for row in rows if row["n"])) or [""]
        groups: dict[str, list[SummaryRow]] = {cadence: [] for cadence in known}
        for row in rows:
            groups.get(cadences[row["label"]], groups[known[0]]).append(row)
        return groups

    @staticmethod
    def evaluated(cohorts: Sequence[Cohort]) -> dict[str, str]:
        """Say how each series was evaluated."""
        found = {
            series: " or ".join(filter(None, dict.fromkeys(c.cadences[series] for c in cohorts)))
            for series in OBSERVED
        }
        return {series: text for series, text in found.items() if text}


class Layout(NamedTuple):
    tables: list[TextTable]
    notes: list[str]
    warnings: list[str]
    numbers: NumberTable | None = None
    """A pivoted table, unrounded."""


def usual_tables(findings: Findings) -> Layout:
    """Make the tables of results, of the gap and of the papers. Each cadence has its own minima."""
    layout = Layout([], [], [])

    def add(name: str, title: str, rows: list[SummaryRow], wanted: Sequence[str]) -> None:
        measures = _with_values(rows, wanted)
        if layout.tables and not measures:
            return
        measures = measures or ["acc"]  # the first table stays, to count the unfinished runs
        groups = findings.by_cadence(rows, measures[0])
        for cadence, alike in groups.items():
            said = f"{title}, {cadence}" if len(groups) > 1 else title
            said += f", {units(alike or findings.summary, measures)}"
            unique = f"{name} {cadence}" if len(groups) > 1 else name
            layout.tables.append(_table_of_means(findings, unique, said, alike, measures))
        if fresh := [note for note in notes_on(measures) if note not in " ".join(layout.notes)]:
            layout.notes.append(" ".join(fresh))
        layout.warnings.extend(doubts(findings, rows, measures))

    rows = findings.summary
    if len(findings.cohorts) > 1 and not findings.chosen:
        # A row for each variant. The paper's table has the other classifiers.
        deciding = {row["label"]: row for row in findings.deciding}
        rows = [row for row in rows if deciding.get(row["label"], row) is row]
    pooled = ["acc_pooled"] if findings.unequal_tasks else []
    results = ["acc", *pooled, "avg_inc_acc", "forgetting", *_PROBED]
    add("results", "Results at the end of training", rows, results)
    add("gap", "The gap at a task switch", [row for row in rows if row["drop_n"]], _GAP)
    papers = [*papers_measures(findings.minima), "ltb", "head_share"]
    if _with_values(findings.done, papers) not in ([], ["acc"]):
        name = "final" if findings.minima == "in_task" else "final-whole-run"
        add(name, "The measures of Łapacz et al.", findings.done, papers)
    stepped = [row for row in findings.done if row["step_acc_n"]]
    add("steps", "The measures of De Lange et al.", stepped, _DE_LANGE)
    return layout


def _table_of_means(
    findings: Findings, name: str, title: str, summary: list[SummaryRow], measures: Sequence[str]
) -> TextTable:
    labels = ["classifier"]
    if len({row["split"] for row in summary}) > 1:
        labels.insert(0, "split")
    if findings.has_variants:
        labels.insert(0, "variant")
    rows, previous = [], None
    by_classifier: dict[str | None, dict[int, SummaryRow]] = defaultdict(dict)
    one_each = len({row["label"] for row in summary}) == len(summary)
    for number, row in enumerate(summary):
        by_classifier[None if one_each else row["classifier"]][number] = row
        first, previous = row["label"] != previous, row["label"]
        said = {"variant": row["label"] if first else "", "split": row["split"] if first else ""}
        said["classifier"] = findings.names.get(row["classifier"], MISSING)
        # A probe scores the features, so it is the same for every classifier.
        figures = [
            figure(row, measure, row["n"]) if first or measure not in _PROBED else ""
            for measure in measures
        ]
        missing = ", ".join(f"{row[why]} {why}" for why in LEFT_OUT if row[why])
        count = f"{row['n']} ({missing})" if missing and first else str(row["n"])
        rows.append([*(said[label] for label in labels), *figures, count])
    return {
        "name": name,
        "title": title,
        "caption": caption(findings, title, summary, measures),
        "header": [*labels, *(described(measure).heading for measure in measures), "n"],
        "labels": len(labels),
        "rows": rows,
        "ahead": [
            (number, column)
            for rivals in by_classifier.values()
            for column, measure in enumerate(measures, len(labels))
            for number in leaders(findings, rivals, measure)
        ],
    }


def leaders(findings: Findings, rows: Mapping[int, SummaryRow], measure: str) -> list[int]:
    """Return the keys of the rows to set in bold: the clear best of each comparable set."""
    better = described(measure).better
    comparable: dict[tuple[int, str], dict[int, SummaryRow]] = defaultdict(dict)
    for key, row in rows.items():
        if better and spread_of(row, measure)["mean"] is not None:
            cohort = findings.cohorts[row["label"]]
            comparable[cohort.data_group, cohort.cadence_of(described(measure))][key] = row
    found = []
    for rivals in comparable.values():
        best = max(rivals, key=lambda k: better * rows[k][f"{measure}_mean"])
        row = rivals.pop(best)
        clear = all(_clearly_beats(row, rival, measure) for rival in rivals.values())
        if rivals and clear and _is_sound(findings, row, measure):
            found.append(best)
    return found


def _clearly_beats(row: SummaryRow, rival: SummaryRow, measure: str) -> bool:
    """Tell whether a row leads by more than both deviations, and not by having less to lose."""
    if (deviation := row[f"{measure}_std"]) is None:
        return False
    if level := described(measure).level:
        left, rivals_left = row[f"{level}_mean"], rival[f"{level}_mean"]
        if None not in (left, rivals_left) and left < rivals_left:
            return False
    other = rival[f"{measure}_std"]
    lead = described(measure).better * (row[f"{measure}_mean"] - rival[f"{measure}_mean"])
    margin = deviation + (deviation if other is None else other)
    return bool(lead > max(margin, 0.001))  # figures that print alike tie


def _is_sound(findings: Findings, row: SummaryRow, measure: str) -> bool:
    """Tell whether a mean is of every seed that ended, and rests on nothing that could mislead."""
    cohort, about = findings.cohorts[row["label"]], described(measure)
    if row["failed"] or row[f"{measure}_n"] < row["n"]:
        return False
    if about.timed and cohort.series_of(about) == "epoch" and cohort.sees_only_task_ends:
        return False
    return not about.gap or not (row[f"{about.gap}_negative"] or _erratic(findings, row, about.gap))


def _erratic(findings: Findings, row: SummaryRow, gap: str) -> bool:
    """Tell whether an SG divides by an accuracy near 0 in some run, or leaves out one at 0."""
    partial = f"{gap.removeprefix('avg_')}_partial"
    by_seed = findings.frame.by_seed(findings.cohorts[row["label"]], row["classifier"], partial)
    return bool(row[f"{gap}_near_zero"] or any(by_seed.values()))


def doubts(findings: Findings, rows: Sequence[SummaryRow], measures: Sequence[str]) -> list[str]:
    """Return a warning if an SG among the measures should not be published."""
    gaps = [name for name in measures if described(name).gap == name]
    erratic = [row for row in rows if row["n"] and any(_erratic(findings, row, g) for g in gaps)]
    if not erratic:
        return []
    labels = dict.fromkeys(row["label"] for row in erratic)
    whose = some(dict.fromkeys(findings.names[row["classifier"]] for row in erratic), 3)
    where = f" in {some(labels, 3)}" if len(findings.cohorts) > 1 else ""
    return [
        f"SG is erratic for {whose}{where}, since it divides by an old task's accuracy under "
        f"{NEAR_ZERO:.0%} or leaves out one at 0; use the drop."
    ]


def compared(findings: Findings, wanted: Sequence[str]) -> tuple[TextTable, str]:
    """Return the table of differences, and the sentence that says what it shows."""
    pairs = findings.differences
    by_side = {(row["label"], row["classifier"]): row for row in findings.done}
    both = [
        by_side[pair[side], pair[f"{side}_classifier"]]
        for pair in pairs
        for side in ("first", "second")
    ]
    measures = [m for m in wanted if any(m in pair and pair[m]["n"] for pair in pairs)] or ["acc"]
    baseline, labels = _sides(findings, pairs)
    figures = [
        [*(text for m in measures for text in _interval(pair, m)), str(pair["acc"]["n"])]
        for pair in pairs
    ]
    unit = ", in points" if all(described(m).percent for m in measures) else ""
    title = (
        f"Differences from {baseline}, paired by seed{unit}, with {CONFIDENCE:.0%} intervals and "
        "Holm-corrected p-values"
    )
    splits = " and ".join(sorted({row["split"] for row in both}))
    table: TextTable = {
        "name": f"differences {baseline}",
        "title": title,
        "caption": caption(findings, f"{title}, on the {splits} split", both, measures),
        "header": [*labels, *(text for name in headings(measures) for text in (name, "p")), "n"],
        "labels": len(labels),
        "rows": [[*words, *cells] for cells, *words in zip(figures, *labels.values(), strict=True)],
    }
    names = [" under ".join(words) for words in zip(*labels.values(), strict=True)]
    variants = [pair["first"] for pair in pairs]
    if len(set(variants)) == len(pairs) and pairs[0]["first"] != pairs[0]["second"]:
        names = variants
    return table, conclusion(pairs, names, measures, baseline)


def _sides(findings: Findings, pairs: list[Difference]) -> tuple[str, dict[str, list[str]]]:
    """Return what all the differences are taken from, and the columns that tell them apart."""
    firsts = [findings.names[pair["first_classifier"]] for pair in pairs]
    seconds = [findings.names[pair["second_classifier"]] for pair in pairs]
    labels = {"variant": [pair["first"] for pair in pairs]} if findings.has_variants else {}
    if pairs[0]["first"] == pairs[0]["second"]:
        return seconds[0], labels | {"classifier": firsts}
    less = [a if a == b else f"{a} − {b}" for a, b in zip(firsts, seconds, strict=True)]
    return pairs[0]["second"], labels | {"classifier": less}


def _interval(pair: Difference, measure: str) -> tuple[str, str]:
    """Return the cells of a difference and of its p-value."""
    found: Interval | None = pair.get(measure)
    if found is None or found["mean"] is None:
        return MISSING, MISSING
    about, p = described(measure), found["p_holm"]
    text = about.text(found["mean"], "+")
    if found["low"] is not None and found["high"] is not None:
        text += f" [{about.text(found['low'])}, {about.text(found['high'])}]"
    text += f" (n={found['n']})" if found["n"] < pair["acc"]["n"] else ""
    if p is None:
        return text, MISSING
    return text, "<0.001" if p < 0.001 else f"{p:.3f}"


def figure(row: SummaryRow, measure: str, seeds: int) -> str:
    """Return a cell's text, with its own count of values if that is under `seeds`."""
    found, about = spread_of(row, measure), described(measure)
    if measure in SHARES:
        return "" if found["mean"] is None else f"{100 * found['mean']:z.0f}"
    if found["mean"] is None:
        return MISSING
    text = about.text(found["mean"])
    text += "" if found["std"] is None else f" ± {about.text(found['std'])}"
    return text + (f" (n={found['n']})" if found["n"] < seeds else "")


def units(rows: Iterable[SummaryRow], measures: Iterable[str]) -> str:
    fractions = {described(measure).percent for measure in measures}
    unit = ", in %" if fractions == {True} else ", with accuracies in %" * (True in fractions)
    return f"on the {' and '.join(sorted({row['split'] for row in rows}))} split{unit} (mean ± std)"


def notes_on(measures: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, (described(measure).note for measure in measures))))


def caption(
    findings: Findings, title: str, rows: Sequence[SummaryRow], measures: Sequence[str]
) -> str:
    """Return all that a table must say when it stands alone in a paper."""
    if not (seeds := sorted({row["n"] for row in rows} - {0})):
        return f"{title}. No run has succeeded."
    by_label = {row["label"]: row for row in rows}
    used = (data for data in findings.data if not by_label.keys().isdisjoint(data["labels"]))
    settings = list(dict.fromkeys(filter(None, (data["setting"] for data in used))))
    if len(settings) > _MOST_SETTINGS:
        settings = [f"{len(settings)} settings of data and tasks"]
    over = (f"{seeds[0]} to " if len(seeds) > 1 else "") + counted(seeds[-1], "seed")
    lost = {why: sum(row[why] for row in by_label.values()) for why in LEFT_OUT}
    if words := [counted(n, f"{why} run") for why, n in lost.items() if n]:
        over += f", without {in_a_row(words)}"
    cohorts = [findings.cohorts[label] for label in by_label]
    cadences = (c.cadences[c.series_of(described(m))] for m in measures for c in cohorts)
    facts = (*settings, over, *filter(None, dict.fromkeys(cadences)))
    stated = "; ".join(fact for fact in facts if fact not in title)
    return " ".join([f"{title}: {stated}.", *notes_on(measures), *doubts(findings, rows, measures)])


def _with_values(rows: Sequence[SummaryRow], measures: Iterable[str]) -> list[str]:
    """Leave out measures that are NULL throughout, such as LTB where tasks share their classes."""
    return [m for m in measures if any(spread_of(row, m)["mean"] is not None for row in rows)]
