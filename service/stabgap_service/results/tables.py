"""A report's numbers as titled tables of text, which every format then shows alike."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

from stabgap.runs.events import Cadence
from stabgap_service.results.classifiers import shown_names
from stabgap_service.results.conditions import evaluation_text
from stabgap_service.results.frame import Frame
from stabgap_service.results.labels import counted, in_a_row
from stabgap_service.results.measures import (
    CONFIDENCE,
    MEASURES,
    NEAR_ZERO,
    SHARES,
    Interval,
    headline,
    series_of,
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

RESTS_ON_LITTLE, NEGATIVE, MISSING = "†", "‡", "–"
_MARKS = {
    RESTS_ON_LITTLE: f"In some run, divided by an accuracy under {NEAR_ZERO:.0%}.",
    NEGATIVE: "Negative in some run.",
}
_MOST_SETTINGS = 2
_PROBED = ("probe_first", "probe_delta")
_DE_LANGE = ("step_acc", "step_min_acc", "step_wc_acc", "step_wf10")
_STEP_GAP = ("step_sg", "step_fall", "step_fall_by_epoch", "step_missed", "step_head_share")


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

    @cached_property
    def done(self) -> list[SummaryRow]:
        return [row for row in self.summary if row["n"]]

    @cached_property
    def names(self) -> dict[str, str]:
        """What the tables call each classifier."""
        return shown_names(row["classifier"] for row in self.done)

    @cached_property
    def has_variants(self) -> bool:
        return set(self.cohorts) != {"default"}

    def by_cadence(self, rows: list[SummaryRow], series: Cadence) -> dict[str, list[SummaryRow]]:
        """Group rows by how they were evaluated. One with no result joins the first group."""
        cadences = {label: cohort.cadences[series] for label, cohort in self.cohorts.items()}
        known = list(dict.fromkeys(cadences[row["label"]] for row in rows if row["n"])) or [""]
        groups: dict[str, list[SummaryRow]] = {cadence: [] for cadence in known}
        for row in rows:
            groups.get(cadences[row["label"]], groups[known[0]]).append(row)
        return groups

    @staticmethod
    def evaluated(cohorts: Sequence[Cohort]) -> dict[str, str]:
        """Say how each series was evaluated."""
        setups = [cohort.setup for cohort in cohorts]
        found = {"epoch": evaluation_text(setups, "epoch")}
        found["step"] = evaluation_text([setup for setup in setups if setup.every_steps], "step")
        return {series: text for series, text in found.items() if text}


class Layout(NamedTuple):
    tables: list[TextTable]
    notes: list[str]
    warnings: list[str]
    numbers: NumberTable | None = None
    """A pivoted table, unrounded."""


def lay_out(findings: Findings, pivoted: Layout | None) -> Layout:
    """Return the usual tables, or else the pivoted one, and then any table of differences."""
    layout = pivoted or _usual_tables(findings)
    # Unasked, a difference is worth its lines only once it has an interval.
    pairs = [
        pair
        for pair in findings.differences
        if _is_asked(pair) or (pair["acc"]["n"] > 1 and not pivoted)
    ]
    by_cadence = defaultdict(list)
    for pair in pairs:
        by_cadence[findings.cohorts[pair["first"]].cadences["epoch"]].append(pair)
    for cadence, alike in by_cadence.items():
        said = cadence if len(by_cadence) > 1 else ""
        layout.tables.append(_table_of_differences(findings, alike, said))
    return layout if findings.done else layout._replace(notes=["No run has succeeded."])


def _usual_tables(findings: Findings) -> Layout:
    """Make several tables, since one would not fit a page, and keep each cadence's minima apart."""
    done, tables, shown = findings.done, [], []

    def add(name: str, title: str, rows: list[SummaryRow], measures: Sequence[str]) -> None:
        title = f"{title}, {units(rows or findings.summary)}"
        measures = _with_values(rows, measures) or ["acc"]
        tables.append(_table_of_means(findings, name, title, rows, measures))
        shown.extend(measures)

    def add_timed(name: str, title: str, rows: list[SummaryRow], measures: Sequence[str]) -> None:
        series = series_of(measures[0])
        groups = findings.by_cadence(rows, series)
        for cadence, alike in groups.items():
            said = f"{title}, {cadence}" if len(groups) > 1 or series == "step" else title
            add(f"{name} {cadence}" if len(groups) > 1 else name, said, alike, measures)

    name = "final" if findings.minima == "in_task" else "final-whole-run"
    add_timed(name, "At the end of training", findings.summary, [*headline(findings.minima), "ltb"])
    pooled, probed = ["acc_pooled"] if findings.unequal_tasks else [], _with_values(done, _PROBED)
    if pooled or "probe_delta" in probed:
        add("overall", "Over all images and tasks", done, [*pooled, "avg_inc_acc", *probed])
    shares = _with_values(done, ["head_share"]) if findings.has_variants else []
    adds = (row["sg_points_n"] or row["avg_sg_mean"] not in (None, row["sg_mean"]) for row in done)
    if shares or any(adds):
        add_timed("gap", "The stability gap", done, ["sg", "sg_points", "avg_sg", *shares])
    if stepped := [row for row in done if row["step_acc_n"]]:
        add_timed("steps", "At the end of training", stepped, _DE_LANGE)
        if _with_values(stepped, _STEP_GAP):
            add_timed("step-gap", "The stability gap", stepped, _STEP_GAP)
    return Layout(tables, notes_on(shown), list(explained_marks(done, shown)))


def _table_of_means(
    findings: Findings, name: str, title: str, summary: list[SummaryRow], measures: Sequence[str]
) -> TextTable:
    labels = ["classifier"]
    if len({row["split"] for row in summary}) > 1:
        labels.insert(0, "split")
    if findings.has_variants:
        labels.insert(0, "variant")
    rows, previous = [], None
    by_classifier: dict[str, dict[int, SummaryRow]] = defaultdict(dict)
    for number, row in enumerate(summary):
        by_classifier[row["classifier"]][number] = row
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
    cells = (row[len(labels) :] for row in rows)
    return {
        "name": name,
        "title": title,
        "caption": caption(findings, title, summary, measures, cells),
        "header": [*labels, *(MEASURES[measure].heading for measure in measures), "n"],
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
    comparable: dict[tuple[int, str], dict[int, SummaryRow]] = defaultdict(dict)
    for key, row in rows.items():
        if MEASURES[measure].better and spread_of(row, measure)["mean"] is not None:
            cohort = findings.cohorts[row["label"]]
            cadence = cohort.cadences[series_of(measure)] if MEASURES[measure].timed else ""
            comparable[cohort.data_group, cadence][key] = row
    found = []
    for rivals in comparable.values():
        best = max(rivals, key=lambda k: MEASURES[measure].better * rows[k][f"{measure}_mean"])
        row = rivals.pop(best)
        clear = all(_clearly_beats(row, rival, measure) for rival in rivals.values())
        if rivals and clear and _is_sound(findings, row, measure):
            found.append(best)
    return found


def _clearly_beats(row: SummaryRow, rival: SummaryRow, measure: str) -> bool:
    """Tell whether a row leads by more than both deviations, and not by having less to lose."""
    if (deviation := row[f"{measure}_std"]) is None:
        return False
    if level := MEASURES[measure].level:
        left, rivals_left = row[f"{level}_mean"], rival[f"{level}_mean"]
        if None not in (left, rivals_left) and left < rivals_left:
            return False
    other = rival[f"{measure}_std"]
    lead = MEASURES[measure].better * (row[f"{measure}_mean"] - rival[f"{measure}_mean"])
    margin = deviation + (deviation if other is None else other)
    return bool(lead > max(margin, 0.001))  # figures that print alike tie


def _is_sound(findings: Findings, row: SummaryRow, measure: str) -> bool:
    """Tell whether a mean is of every seed that ended, and rests on nothing that could mislead."""
    cohort = findings.cohorts[row["label"]]
    if row["failed"] or row[f"{measure}_n"] < row["n"]:
        return False
    if MEASURES[measure].timed and series_of(measure) == "epoch" and cohort.sees_only_task_ends:
        return False
    if gap := MEASURES[measure].gap:
        partial = gap.removeprefix("avg_") + "_partial"
        leaves_out_tasks = findings.frame.by_seed(cohort, row["classifier"], partial).values()
        return not (_marks(row, gap) or any(leaves_out_tasks))
    return True


def _table_of_differences(findings: Findings, pairs: list[Difference], cadence: str) -> TextTable:
    subject, said = _sides(findings, pairs)
    title = f"paired by seed, in points, with {CONFIDENCE:.0%} intervals"
    title = f"{subject}: differences {title}" if subject else f"Differences {title}"
    title += f", {cadence}" if cadence else ""
    by_side = {(row["label"], row["classifier"]): row for row in findings.done}

    def compared(pair: Difference) -> list[SummaryRow]:
        first = by_side[pair["first"], pair["first_classifier"]]
        return [first, by_side[pair["second"], pair["second_classifier"]]]

    def cell(pair: Difference, measure: str) -> str:
        marked = measure == "sg" and any(row["sg_near_zero"] for row in compared(pair))
        return _interval(pair, measure) + (f" {RESTS_ON_LITTLE}" if marked else "")

    both = [row for pair in pairs for row in compared(pair)]
    measures = _with_values(both, [m for m in headline(findings.minima) if m in pairs[0]])
    figures = [[*(cell(pair, m) for m in measures), str(pair["acc"]["n"])] for pair in pairs]
    name = "differences-whole-run" if findings.minima == "whole_run" else "differences"
    splits = " and ".join(sorted({row["split"] for row in both}))
    return {
        "name": f"{name} {subject if _is_asked(pairs[0]) else cadence}".strip(),
        "title": title,
        "caption": caption(findings, f"{title}, on the {splits} split", both, measures, figures),
        "header": [*said, *(MEASURES[measure].heading for measure in measures), "n"],
        "labels": len(said),
        "rows": [[*words, *cells] for cells, *words in zip(figures, *said.values(), strict=True)],
    }


def _sides(findings: Findings, pairs: list[Difference]) -> tuple[str | None, dict[str, list[str]]]:
    """Return what all the differences share, and the columns that tell them apart."""
    firsts = [findings.names[pair["first_classifier"]] for pair in pairs]
    seconds = [findings.names[pair["second_classifier"]] for pair in pairs]
    less = [f"{first} − {second}" for first, second in zip(firsts, seconds, strict=True)]
    variants = [pair["first"] for pair in pairs]
    if _is_asked(pairs[0]):
        return f"{pairs[0]['first']} − {pairs[0]['second']}", {"classifier": firsts}
    if not findings.has_variants:
        return None, {"difference": less}
    if len(set(less)) == 1:
        return less[0], {"variant": variants}
    once = ["" if n and name == variants[n - 1] else name for n, name in enumerate(variants)]
    return None, {"variant": once, "difference": less}


def _is_asked(pair: Difference) -> bool:
    """Tell whether a difference is of two variants, and not of two classifiers."""
    return pair["first_classifier"] == pair["second_classifier"]


def _interval(pair: Difference, measure: str) -> str:
    found = cast("Mapping[str, Interval]", pair)[measure]
    if found["mean"] is None:
        return MISSING
    text = f"{100 * found['mean']:+z.1f}"
    if found["low"] is not None and found["high"] is not None:
        text += f" [{100 * found['low']:z.1f}, {100 * found['high']:z.1f}]"
    return text + (f" (n={found['n']})" if found["n"] < pair["acc"]["n"] else "")


def figure(row: SummaryRow, measure: str, seeds: int) -> str:
    """Return a cell's text, with its own count of values if that is under `seeds`."""
    found = spread_of(row, measure)
    if found["mean"] is None:
        return "" if measure in SHARES else MISSING
    parts = [format(100 * found["mean"], "z.0f" if measure in SHARES else "z.1f")]
    if found["std"] is not None:
        parts.append(f"± {100 * found['std']:.1f}")
    if found["n"] < seeds and measure not in SHARES:
        parts.append(f"(n={found['n']})")
    return " ".join([*parts, _marks(row, measure)]).rstrip()


def _marks(row: SummaryRow, measure: str) -> str:
    if measure.endswith("head_share"):  # it is as doubtful as the SG that it divides by
        near_zero, negative = row[measure.replace("head_share", "sg_near_zero")], 0
    else:
        near_zero, negative = row.get(f"{measure}_near_zero"), row.get(f"{measure}_negative", 0)
    return (RESTS_ON_LITTLE if near_zero else "") + (NEGATIVE if negative else "")


def explained_marks(rows: Sequence[SummaryRow], measures: Iterable[str]) -> Iterator[str]:
    used = "".join(_marks(row, measure) for measure in measures for row in rows)
    if RESTS_ON_LITTLE in used:
        older = any(row["sg_points_n"] < row["sg_n"] for row in rows)
        yield (
            f"{RESTS_ON_LITTLE} marks an SG that in some run is divided by an old task's accuracy "
            f"under {NEAR_ZERO:.0%}, so that a few images swing it. SG points is not divided"
            + (", but runs stored before that column existed lack it." if older else ".")
        )
    if NEGATIVE in used:
        yield (
            f"{NEGATIVE} marks an SG that is negative in some run: old tasks stayed above where "
            "they began, and that gain offsets any drop in the mean."
        )


def units(rows: Iterable[SummaryRow]) -> str:
    return f"on the {' and '.join(sorted({row['split'] for row in rows}))} split, in % (mean ± std)"


def notes_on(measures: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, (MEASURES[measure].note for measure in measures))))


def caption(
    findings: Findings,
    title: str,
    rows: Sequence[SummaryRow],
    measures: Sequence[str],
    cells: Iterable[Sequence[str]],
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
    evaluated = findings.evaluated([findings.cohorts[label] for label in by_label])
    cadences = [evaluated[s] for s in dict.fromkeys(map(series_of, measures)) if s in evaluated]
    written = "".join(cell for row in cells for cell in row)
    marks = [f"{mark} {meaning}" for mark, meaning in _MARKS.items() if mark in written]
    stated = "; ".join(fact for fact in (*settings, over, *cadences) if fact not in title)
    return " ".join([f"{title}: {stated}.", *notes_on(measures), *marks])


def _with_values(rows: Sequence[SummaryRow], measures: Iterable[str]) -> list[str]:
    """Leave out measures that are NULL throughout, such as LTB where tasks share their classes."""
    return [m for m in measures if any(spread_of(row, m)["mean"] is not None for row in rows)]
