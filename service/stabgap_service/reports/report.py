"""The report on one or several experiments, as data. `layout` makes tables of it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, cast

from sqlalchemy import Column, ColumnElement, Connection, func, select

from stabgap.errors import SpecError, some, suggest
from stabgap.rows import Cadence
from stabgap_service.reports.best import cautions, winners
from stabgap_service.reports.inventory import data_used
from stabgap_service.reports.labels import counted, experiment_names, in_a_row, picked
from stabgap_service.reports.measures import OF_STEPS
from stabgap_service.reports.reading import of_runs
from stabgap_service.reports.setups import evaluation_text, regimes
from stabgap_service.reports.shapes import (
    MEASURES,
    STEP_MEASURES,
    Difference,
    Findings,
    Minima,
    SummaryRow,
    headline,
)
from stabgap_service.reports.statistics import paired, spread
from stabgap_service.reports.updates import missed
from stabgap_service.reports.variants import HALVED, Final, Variant, read_variants, succeeded_ids
from stabgap_service.reports.verdict import gaps_of, verdict
from stabgap_service.results.classifiers import labels_of, shown_names
from stabgap_service.store import experiments
from stabgap_service.tables import (
    CANCELLED,
    FAILED,
    QUEUED,
    RUNNING,
    attempts,
    confusion,
    run_classes,
)

_UNEQUAL_IMAGES = 1.25
_Side = tuple[Variant, str]


def build_report(
    conn: Connection,
    ids: Sequence[int],
    minima: Minima = "in_task",
    compare: Sequence[str] = (),
    classifiers: Sequence[str] = (),
    only: Sequence[str] = (),
    *,
    best: bool = False,
) -> Findings:
    """With `classifiers`, or variants in `only`, just their rows and differences are kept."""
    shown = [experiments.require(conn, number) for number in dict.fromkeys(ids)]
    variants = read_variants(conn, experiment_names(conn, ids))
    wanted = picked([(own.label, own.name) for own in variants], only)
    variants = [own for own in variants if own.label in wanted]
    halved = sum(own.statuses[HALVED] for own in variants)
    variants = [own for own in variants if own.statuses[HALVED] < len(own.runs)] or variants
    listed = (entry.label for own in variants for entry in own.classifiers or own.setup.classifiers)
    names = shown_names(listed)
    kept = {None, *(labels_of(classifiers, names) or names)}
    unfinished = any(own.statuses[QUEUED] + own.statuses[RUNNING] for own in variants)
    variants = winners(variants, labels_of(classifiers, names)) if best else variants
    compared = headline(minima)
    pairs = _two_variants(variants, compare) if compare else _against_the_head(variants)
    return {
        "experiments": [{"id": row["id"], "name": row["name"]} for row in shown],
        "minima": minima,
        "unequal_tasks": _has_unequal_tasks(conn, variants),
        "summary": [row for own in variants for row in _summary(own) if row["classifier"] in kept],
        "differences": [
            _difference(*pair, compared) for pair in pairs if {pair[0][1], pair[1][1]} <= kept
        ],
        "verdict": verdict(variants),
        "warnings": [
            *(cautions(variants, unfinished) if best else ()),
            *[f"halving stopped {counted(halved, 'run')} early; none is counted."] * bool(halved),
            *_unlike_scenarios(variants),
            *_blind_online(variants),
            *_shortfalls(variants),
            *_mixed_plugins(conn, variants),
        ],
        "best": [own.overrides for own in variants] if best else None,
        "data": data_used(conn, variants),
        "evaluated": _evaluated(variants),
    }


def _summary(variant: Variant) -> Iterator[SummaryRow]:
    count = variant.statuses
    labels: list[str | None] = [entry.label for entry in variant.classifiers]
    for classifier in labels or [None]:
        finals, steps = (
            list(series.get(classifier or "", {}).values())
            for series in (variant.finals, variant.step_finals)
        )
        row: dict[str, Any] = {"experiment_id": variant.experiment_id, "variant": variant.name}
        row |= {"label": variant.label, "split": variant.split, "classifier": classifier}
        row |= {"n": len(finals), "failed": count[FAILED], "cancelled": count[CANCELLED]}
        row["unfinished"] = count[QUEUED] + count[RUNNING]
        row |= _spreads(finals, MEASURES)
        row["avg_sg_near_zero"] = sum(final.avg_sg_near_zero for final in finals)
        row["avg_sg_negative"] = sum((final.values["avg_sg"] or 0) < 0 for final in finals)
        row["head_share"] = _head_share(variant, classifier, "epoch")
        row |= {OF_STEPS + key: value for key, value in _spreads(steps, STEP_MEASURES).items()}
        row["step_missed"] = missed(row["step_fall_mean"], row["step_fall_by_epoch_mean"])
        row["step_head_share"] = _head_share(variant, classifier, "step")
        yield cast("SummaryRow", row)


def _spreads(finals: list[Final], measures: Sequence[str]) -> dict[str, object]:
    """Each measure's mean, deviation and count, and in how many runs the SG could mislead."""
    found = {
        f"{measure}_{part}": value
        for measure in measures
        for part, value in spread([final.values[measure] for final in finals]).items()
    }
    found["sg_near_zero"] = sum(final.sg_near_zero for final in finals)
    return found | {"sg_negative": sum((final.values["sg"] or 0) < 0 for final in finals)}


def _head_share(variant: Variant, classifier: str | None, cadence: Cadence) -> float | None:
    gaps = gaps_of(variant, cadence) if classifier == variant.head else None
    return gaps.share if gaps else None


def _evaluated(variants: list[Variant]) -> dict[str, str]:
    setups = [variant.setup for variant in variants]
    found = {"epoch": evaluation_text(setups, "epoch")}
    found["step"] = evaluation_text((own for own in setups if own.every_steps), "step")
    return {cadence: text for cadence, text in found.items() if text}


def _against_the_head(variants: list[Variant]) -> list[tuple[_Side, _Side]]:
    """Every classifier but the oracle NMC, of which the verdict speaks."""
    return [
        ((variant, entry.label), (variant, head))
        for variant in variants
        if (head := variant.head) is not None
        for entry in variant.classifiers
        if entry.label != head and not entry.is_oracle
    ]


def _two_variants(variants: list[Variant], compare: Sequence[str]) -> list[tuple[_Side, _Side]]:
    """Under each classifier that both have."""
    known = {v.name: v for v in variants} | {v.label: v for v in variants}
    if len(compare) != 2:
        raise SpecError("compare", "name exactly two variants.")
    for name in compare:
        if name not in known:
            raise SpecError("compare", f"no variant is labelled {name!r}; {suggest(name, known)}")
        if sum(name == v.name for v in variants) > 1:
            labels = [v.label for v in variants if v.name == name]
            raise SpecError("compare", f"{name!r} is in several experiments; use {labels}.")
    first, second = (known[name] for name in compare)
    if first is second:
        raise SpecError("compare", "both names are of one variant; name two.")
    shared = [entry.label for entry in first.classifiers if entry.label in second.finals]
    return [((first, label), (second, label)) for label in shared]


def _difference(first: _Side, second: _Side, measures: Sequence[str]) -> Difference:
    (one, own), (other, others) = first, second
    sides = {"first": one.label, "first_classifier": own}
    sides |= {"second": other.label, "second_classifier": others}
    found = {m: paired(one.values(own, m), other.values(others, m)) for m in measures}
    return cast("Difference", {**sides, **found})


def _unlike_scenarios(variants: list[Variant]) -> Iterator[str]:
    if len(found := regimes(variant.setup for variant in variants)) > 1:
        yield (
            f"these variants are of different scenarios ({in_a_row(found)}), "
            "so their figures answer different questions."
        )


def _blind_online(variants: list[Variant]) -> Iterator[str]:
    blind = [v.label for v in variants if v.finals and v.setup.online and not v.setup.every_steps]
    if blind:
        where = f" in {some(blind, 3)}" * (len(variants) > 1)
        yield (
            f"online training{where} was evaluated only at each task's end, so its minima and SG "
            "miss the gap; set evaluation.every_steps."
        )


def _shortfalls(variants: list[Variant]) -> Iterator[str]:
    names = shown_names(entry.label for variant in variants for entry in variant.classifiers)
    for variant in variants:
        for entry in variant.classifiers:
            finals = variant.finals[entry.label].values()
            if short := sum(f.values["sg_tasks"] not in (None, f.task - 1) for f in finals):
                where = "" if variant.label == "default" else f" of {variant.label}"
                yield (
                    f"in {short} of {len(finals)} runs{where}, the {names[entry.label]}'s "
                    "SG leaves out old tasks whose accuracy was already 0."
                )


def _mixed_plugins(conn: Connection, variants: list[Variant]) -> Iterator[str]:
    labels = {run_id: variant.label for variant in variants for run_id in variant.succeeded}
    seen: dict[tuple[str, str], set[str]] = defaultdict(set)
    query = select(attempts.c.run_id, attempts.c.plugins)
    for run_id, plugins in of_runs(conn, query, attempts.c.run_id, succeeded_ids(variants)):
        for plugin, digest in (plugins or {}).items():
            seen[labels[run_id], plugin].add(digest)
    for (label, plugin), digests in seen.items():
        if len(digests) > 1:
            whose = "the runs" if label == "default" else f"the runs of {label}"
            yield f"{whose} used {len(digests)} versions of the plug-in behind the {plugin}."


def _has_unequal_tasks(conn: Connection, variants: list[Variant]) -> bool:
    """In classes, or by far in images; a few images more or less leave both means alike."""
    finals = (next(iter(own.values())) for variant in variants for own in variant.finals.values())
    last_tasks = {final.run_id: final.task for final in finals}

    def uneven(task: Column[int], amount: ColumnElement[int], most: float, *where: Any) -> bool:
        run_id, sizes = task.table.c.run_id, defaultdict(list)
        query = select(run_id, task, amount).where(*where).group_by(run_id, task)
        for run, number, size in of_runs(conn, query, run_id, list(last_tasks)):
            if number <= last_tasks[run]:  # a run may stop early
                sizes[run].append(size)
        return any(max(own) > most * min(own) for own in sizes.values())

    # A task's images are counted once by each classifier when it ends, so the ratios hold.
    ended = confusion.c.task == confusion.c.true_task
    return uneven(run_classes.c.task, func.count(), 1) or uneven(
        confusion.c.true_task, func.sum(confusion.c.images), _UNEQUAL_IMAGES, ended
    )
