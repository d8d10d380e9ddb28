"""A report as titled tables of text and notes, which every format then shows alike."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import cast

from stabgap_service.reports import cells
from stabgap_service.reports.measures import KNOWN
from stabgap_service.reports.pivot import Pivot
from stabgap_service.reports.pivot_table import pivot_numbers, pivot_table
from stabgap_service.reports.shapes import (
    Difference,
    Findings,
    Interval,
    Report,
    SummaryRow,
    TextTable,
    headline,
)
from stabgap_service.reports.statistics import CONFIDENCE
from stabgap_service.results.classifiers import shown_names

_PROBED = ("probe_first", "probe_delta")
_DE_LANGE = ("step_acc", "step_min_acc", "step_wc_acc", "step_wf10")
_STEP_GAP = ("step_sg", "step_fall", "step_fall_by_epoch", "step_missed", "step_head_share")


@dataclass(frozen=True)
class _Words:
    """What every table of one report says in its first columns."""

    names: Mapping[str, str]
    has_variants: bool


@dataclass(frozen=True)
class _Plan:
    """A table of means."""

    name: str
    title: str
    rows: list[SummaryRow]
    measures: list[str]


def lay_out(report: Findings, pivot: Pivot | None = None) -> Report:
    """Adds `title`, `tables` and `notes`, and a warning for each mark in the tables."""
    summary = report["summary"]
    done = [row for row in summary if row["n"]]
    words = _Words(
        shown_names(row["classifier"] for row in summary if row["classifier"] is not None),
        has_variants={row["label"] for row in summary} != {"default"},
    )
    if pivot:
        tables, marked, measures = [pivot_table(report, pivot)], pivot.summary, pivot.measures
    else:
        plans = list(_plans(report, done, words))
        tables, marked = [_means(report, plan, words) for plan in plans], done
        measures = [measure for plan in plans for measure in plan.measures]
    notes = cells.notes_on(measures) + (pivot.notes if pivot else [])
    # Unasked, a difference is worth its lines only once it has an interval.
    pairs = [d for d in report["differences"] if _is_asked(d) or (d["acc"]["n"] > 1 and not pivot)]
    if pairs:
        tables.append(_differences(report, pairs, words, done))
    names = (f"{row['name']} (experiment {row['id']})" for row in report["experiments"])
    return {
        **report,
        "warnings": [*cells.explained_marks(marked, measures), *report["warnings"]],
        "title": ", ".join(names),
        "tables": tables,
        "notes": notes if done else ["No run has succeeded."],
        "pivot": pivot_numbers(pivot) if pivot else None,
    }


def _plans(report: Findings, done: list[SummaryRow], words: _Words) -> Iterator[_Plan]:
    """Several tables, since one for all measures would not fit a page."""
    units = cells.units(report["summary"])

    def plan(name: str, title: str, rows: list[SummaryRow], measures: Sequence[str]) -> _Plan:
        return _Plan(name, f"{title}, {units}", rows, cells.with_values(rows, measures) or ["acc"])

    name = "final" if report["minima"] == "in_task" else "final-whole-run"
    yield plan(
        name, "At the end of training", report["summary"], [*headline(report["minima"]), "ltb"]
    )
    pooled, probed = ["acc_pooled"] * report["unequal_tasks"], cells.with_values(done, _PROBED)
    if pooled or "probe_delta" in probed:
        yield plan("overall", "Over all images and tasks", done, [*pooled, "avg_inc_acc", *probed])
    shares = cells.with_values(done, ["head_share"] * words.has_variants)
    adds = (row["sg_points_n"] or row["avg_sg_mean"] not in (None, row["sg_mean"]) for row in done)
    if shares or any(adds):
        yield plan("gap", "The stability gap", done, ["sg", "sg_points", "avg_sg", *shares])
    if stepped := [row for row in done if row["step_acc_n"]]:
        evaluated = report["evaluated"]["step"]
        yield plan("steps", f"At the end of training, {evaluated}", stepped, _DE_LANGE)
        if cells.with_values(stepped, _STEP_GAP):
            yield plan("step-gap", f"The stability gap, {evaluated}", stepped, _STEP_GAP)


def _means(report: Findings, plan: _Plan, words: _Words) -> TextTable:
    mixed = len({row["split"] for row in plan.rows}) > 1
    labels = ["variant"] * words.has_variants + ["split"] * mixed + ["classifier"]
    rows, previous = [], None
    for row in plan.rows:
        first, previous = row["label"] != previous, row["label"]
        said = {"variant": row["label"] if first else "", "split": row["split"] if first else ""}
        said["classifier"] = words.names.get(row["classifier"] or "", cells.MISSING)
        # A probe scores the features, so it is the same for every classifier.
        figures = [
            cells.figure(row, measure, row["n"]) if first or measure not in _PROBED else ""
            for measure in plan.measures
        ]
        rows.append([*(said[label] for label in labels), *figures, _count(row, first)])
    figures_only = (row[len(labels) :] for row in rows)
    return {
        "name": plan.name,
        "title": plan.title,
        "caption": cells.caption(report, plan.title, plan.rows, plan.measures, figures_only),
        "header": [*labels, *(KNOWN[measure].heading for measure in plan.measures), "n"],
        "labels": len(labels),
        "rows": rows,
        "ahead": [(row, len(labels) + column) for row, column in _ahead(plan)],
    }


def _ahead(plan: _Plan) -> Iterator[tuple[int, int]]:
    rivals: dict[tuple[str | None, str], dict[int, SummaryRow]] = defaultdict(dict)
    for number, row in enumerate(plan.rows):
        rivals[row["classifier"], row["split"]][number] = row
    for rows, (column, measure) in product(rivals.values(), enumerate(plan.measures)):
        yield from ((number, column) for number in cells.best(rows, measure))


def _count(row: SummaryRow, first: bool) -> str:
    missing = [f"{row.get(why)} {why}" for why in cells.LEFT_OUT if row.get(why)]
    return str(row["n"]) + (f" ({', '.join(missing)})" if missing and first else "")


def _differences(
    report: Findings, pairs: list[Difference], words: _Words, summary: list[SummaryRow]
) -> TextTable:
    subject, said = _sides(pairs, words)
    title = f"Differences paired by seed, in points, with {CONFIDENCE:.0%} intervals"
    title = f"{subject}: {title[0].lower()}{title[1:]}" if subject else title
    by_side = {(row["label"], row["classifier"]): row for row in summary}

    def compared(pair: Difference) -> list[SummaryRow]:
        first = by_side[pair["first"], pair["first_classifier"]]
        return [first, by_side[pair["second"], pair["second_classifier"]]]

    def cell(pair: Difference, measure: str) -> str:
        marked = measure == "sg" and any(row["sg_near_zero"] for row in compared(pair))
        return _interval(pair, measure) + f" {cells.RESTS_ON_LITTLE}" * marked

    both = [row for pair in pairs for row in compared(pair)]
    measures = cells.with_values(both, headline(report["minima"]))
    figures = [[*(cell(pair, m) for m in measures), str(pair["acc"]["n"])] for pair in pairs]
    splits = " and ".join(sorted({row["split"] for row in both}))
    whole_run = "-whole-run" * (report["minima"] == "whole_run")
    return {
        "name": f"differences{whole_run}" + f" {subject}" * _is_asked(pairs[0]),
        "title": title,
        "caption": cells.caption(
            report, f"{title}, on the {splits} split", both, measures, figures
        ),
        "header": [*said, *(KNOWN[measure].heading for measure in measures), "n"],
        "labels": len(said),
        "rows": [[*labels, *own] for own, *labels in zip(figures, *said.values(), strict=True)],
    }


def _sides(pairs: list[Difference], words: _Words) -> tuple[str | None, dict[str, list[str]]]:
    """What all the differences share, and the columns that tell them apart."""
    firsts = [words.names[pair["first_classifier"]] for pair in pairs]
    seconds = [words.names[pair["second_classifier"]] for pair in pairs]
    less = [f"{first} − {second}" for first, second in zip(firsts, seconds, strict=True)]
    variants = [pair["first"] for pair in pairs]
    if _is_asked(pairs[0]):
        return f"{pairs[0]['first']} − {pairs[0]['second']}", {"classifier": firsts}
    if not words.has_variants:
        return None, {"difference": less}
    if len(set(less)) == 1:
        return less[0], {"variant": variants}
    once = [name * (n == 0 or name != variants[n - 1]) for n, name in enumerate(variants)]
    return None, {"variant": once, "difference": less}


def _is_asked(pair: Difference) -> bool:
    """Of two variants, not of two classifiers."""
    return pair["first_classifier"] == pair["second_classifier"]


def _interval(pair: Difference, measure: str) -> str:
    found = cast("Mapping[str, Interval]", pair)[measure]
    if found["mean"] is None:
        return cells.MISSING
    text = f"{100 * found['mean']:+z.1f}"
    if found["low"] is not None and found["high"] is not None:
        text += f" [{100 * found['low']:z.1f}, {100 * found['high']:z.1f}]"
    return text + (f" (n={found['n']})" if found["n"] < pair["acc"]["n"] else "")
