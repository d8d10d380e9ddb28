"""The report on one or several experiments, as data. `render` lays it out."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal

from sqlalchemy import Column, ColumnElement, Connection, Select, func, select

from stabgap.errors import SpecError, suggest
from stabgap.events import Row
from stabgap.metrics import CLASSIFIERS, COLUMNS
from stabgap_service.db.rows import rows_of
from stabgap_service.reports.layout import CLASSIFIER_NAMES
from stabgap_service.reports.statistics import paired, spread
from stabgap_service.store import experiments
from stabgap_service.tables import (
    CANCELLED,
    FAILED,
    QUEUED,
    RUNNING,
    SUCCEEDED,
    attempts,
    confusion,
    results,
    run_classes,
    runs,
)

Minima = Literal["in_task", "whole_run"]
_MEASURES = (*COLUMNS, "avg_inc_acc", "probe_first", "probe_last", "probe_delta")
_LEAST_GAP = 0.01
_IDS_AT_ONCE = 5000
_UNEQUAL_IMAGES = 1.25


@dataclass
class _Variant:
    experiment_id: int
    name: str
    label: str
    split: str
    statuses: Counter[str] = field(default_factory=Counter)
    succeeded: list[int] = field(default_factory=list)
    rows: dict[str, dict[int, Row]] = field(default_factory=lambda: defaultdict(dict))
    """Results by classifier, then seed."""

    def values(self, classifier: str, measure: str) -> dict[int, float | None]:
        return {seed: row[measure] for seed, row in self.rows.get(classifier, {}).items()}


def build_report(
    conn: Connection, ids: Sequence[int], minima: Minima = "in_task", compare: Sequence[str] = ()
) -> Row:
    shown = [experiments.require(conn, number) for number in dict.fromkeys(ids)]
    variants = _variants(conn, experiment_names(conn, ids))
    suffix = "_in_task" if minima == "in_task" else ""
    compared = (f"wc_acc{suffix}", f"min_acc{suffix}", "sg", "acc")
    return {
        "experiments": [{"id": row["id"], "name": row["name"]} for row in shown],
        "minima": minima,
        "unequal_tasks": _has_unequal_tasks(conn, variants),
        "summary": [row for variant in variants for row in _summary(variant)],
        "differences": list(_differences(variants, compare, compared)),
        "verdict": _verdict(variants),
        "warnings": [*_shortfalls(variants), *_mixed_plugins(conn, variants)],
    }


def experiment_names(conn: Connection, ids: Sequence[int]) -> dict[int, str]:
    """Names that tell the experiments apart."""
    names = {number: experiments.require(conn, number)["name"] for number in ids}
    if len(set(names.values())) < len(names):
        return {number: f"{name} #{number}" for number, name in names.items()}
    return names


def variant_label(names: dict[int, str], experiment_id: int, variant: str) -> str:
    if len(names) == 1:
        return variant
    return names[experiment_id] + ("" if variant == "default" else f" / {variant}")


def of_runs(
    conn: Connection, query: Select[*tuple[Any, ...]], run_id: ColumnElement[Any], ids: list[int]
) -> Iterator[Row]:
    """By primary key, which no planner turns into a join over every run."""
    for start in range(0, len(ids), _IDS_AT_ONCE):
        yield from rows_of(conn, query.where(run_id.in_(ids[start : start + _IDS_AT_ONCE])))


def _ids(variants: Iterable[_Variant]) -> list[int]:
    return [run_id for variant in variants for run_id in variant.succeeded]


def _variants(conn: Connection, names: dict[int, str]) -> list[_Variant]:
    found: dict[tuple[int, str], _Variant] = {}
    query = select(runs.c.id, runs.c.experiment_id, runs.c.variant, runs.c.split, runs.c.status)
    for run in conn.execute(query.where(runs.c.experiment_id.in_(names)).order_by(runs.c.id)):
        if (key := (run.experiment_id, run.variant)) not in found:
            label = variant_label(names, *key)
            found[key] = _Variant(*key, label, run.split)
        found[key].statuses[run.status] += 1
        found[key].succeeded += [run.id] if run.status == SUCCEEDED else []
    for row in of_runs(conn, select(results), results.c.run_id, _ids(found.values())):
        found[row["experiment_id"], row["variant"]].rows[row["classifier"]][row["seed"]] = row
    return sorted(found.values(), key=lambda variant: list(names).index(variant.experiment_id))


def _summary(variant: _Variant) -> Iterator[Row]:
    count = variant.statuses
    present: list[str | None] = [name for name in CLASSIFIERS if name in variant.rows]
    for classifier in present or [None]:
        row: Row = {"experiment_id": variant.experiment_id, "variant": variant.name}
        row |= {"label": variant.label, "split": variant.split, "classifier": classifier}
        row |= {"n": len(variant.rows.get(classifier or "", ())), "failed": count[FAILED]}
        row |= {"cancelled": count[CANCELLED], "unfinished": count[QUEUED] + count[RUNNING]}
        for measure in _MEASURES:
            found = spread(variant.values(classifier or "", measure).values())
            row |= {f"{measure}_{name}": value for name, value in found.items()}
        yield row


def _differences(
    variants: list[_Variant], compare: Sequence[str], measures: Sequence[str]
) -> Iterator[Row]:
    """Two variants under each classifier if asked for; otherwise NMC against the head."""
    pairs = [(v, "nmc", v, "head") for v in variants]
    if compare:
        known = {v.name: v for v in variants} | {v.label: v for v in variants}
        if len(compare) != 2:
            raise SpecError("compare", "name exactly two variants.")
        for name in compare:
            if name not in known:
                raise SpecError(
                    "compare", f"no variant is labelled {name!r}; {suggest(name, known)}"
                )
            if sum(name == v.name for v in variants) > 1:
                labels = [v.label for v in variants if v.name == name]
                raise SpecError("compare", f"{name!r} is in several experiments; use {labels}.")
        first, second = (known[name] for name in compare)
        if first is second:
            raise SpecError("compare", "both names are of one variant; name two.")
        pairs = [(first, name, second, name) for name in CLASSIFIERS]
    for first, one, second, other in pairs:
        if one in first.rows and other in second.rows:
            row: Row = {"first": first.label, "first_classifier": one}
            row |= {"second": second.label, "second_classifier": other}
            yield row | {m: paired(first.values(one, m), second.values(other, m)) for m in measures}


def _verdict(variants: list[_Variant]) -> str | None:
    """How much of the gap is the head's: what an oracle NMC on the same features does not show."""
    gaps = {}
    partial = False
    for variant in variants:
        heads, oracle = variant.rows.get("head", {}), variant.rows.get("nmc_oracle", {})
        pairs = [
            (row["sg"], oracle[seed]["sg"])
            for seed, row in heads.items()
            if seed in oracle and row["sg_tasks"] == oracle[seed]["sg_tasks"] == row["task"] - 1
        ]
        partial |= len(pairs) < len(heads)
        if pairs:
            gaps[variant.label] = (fmean(a for a, _ in pairs), fmean(b for _, b in pairs))
    if not gaps:
        if not any(variant.rows for variant in variants):
            return None
        return "The head's share of the gap needs its SG and an oracle NMC's over every old task."
    shares = {label: 1 - low / top for label, (top, low) in gaps.items() if top >= _LEAST_GAP}
    # Or the sentence would seem to contradict the table, whose means are over every run.
    lead = "In the runs whose SG covers every old task, the head" if partial else "The head"
    if not shares:
        return f"{lead}'s stability gap is under 1%, so there is none to apportion."
    least, most = min(shares, key=shares.__getitem__), max(shares, key=shares.__getitem__)

    def percent(label: str) -> str:
        return f"{min(max(shares[label], 0), 1):.0%}"

    if least != most:
        return (
            f"{lead} accounts for between {percent(least)} ({least}) and {percent(most)} ({most}) "
            "of the stability gap; the rest remains under an oracle NMC on the same features."
        )
    where = f" in {most}" if len(variants) > 1 else ""
    return (
        f"{lead} accounts for {percent(most)} of the stability gap{where}: its SG is "
        f"{gaps[most][0]:.1%}, and an oracle NMC's on the same features is {gaps[most][1]:.1%}."
    )


def _shortfalls(variants: list[_Variant]) -> Iterator[str]:
    for variant in variants:
        for classifier, rows in sorted(variant.rows.items()):
            short = sum(r["sg_tasks"] not in (None, r["task"] - 1) for r in rows.values())
            if short:
                where = "" if variant.label == "default" else f" of {variant.label}"
                yield (
                    f"in {short} of {len(rows)} runs{where}, the {CLASSIFIER_NAMES[classifier]}'s "
                    "SG leaves out old tasks whose accuracy was already 0."
                )


def _mixed_plugins(conn: Connection, variants: list[_Variant]) -> Iterator[str]:
    labels = {run_id: variant.label for variant in variants for run_id in variant.succeeded}
    seen: dict[tuple[str, str], set[str]] = defaultdict(set)
    query = select(attempts.c.run_id, attempts.c.plugins)
    for row in of_runs(conn, query, attempts.c.run_id, list(labels)):
        for plugin, digest in (row["plugins"] or {}).items():
            seen[labels[row["run_id"]], plugin].add(digest)
    for (label, plugin), digests in seen.items():
        if len(digests) > 1:
            whose = "the runs" if label == "default" else f"the runs of {label}"
            yield f"{whose} used {len(digests)} versions of the plug-in behind the {plugin}."


def _has_unequal_tasks(conn: Connection, variants: list[_Variant]) -> bool:
    """In classes, or by far in images; a few images more or less leave both means alike."""
    finals = (row for v in variants for own in v.rows.values() for row in list(own.values())[:1])
    last_tasks = {row["run_id"]: row["task"] for row in finals}

    def uneven(task: Column[int], amount: ColumnElement[int], most: float, *where: Any) -> bool:
        run_id, sizes = task.table.c.run_id, defaultdict(list)
        query = select(run_id, task.label("task"), amount.label("size")).where(*where)
        for row in of_runs(conn, query.group_by(run_id, task), run_id, list(last_tasks)):
            if row["task"] <= last_tasks[row["run_id"]]:  # a run may stop early
                sizes[row["run_id"]].append(row["size"])
        return any(max(own) > most * min(own) for own in sizes.values())

    # A task's images are counted once by each classifier when it ends, so the ratios hold.
    ended = confusion.c.task == confusion.c.true_task
    return uneven(run_classes.c.task, func.count(), 1) or uneven(
        confusion.c.true_task, func.sum(confusion.c.images), _UNEQUAL_IMAGES, ended
    )
