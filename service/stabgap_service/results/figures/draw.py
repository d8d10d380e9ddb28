"""A kind of figure as a Vega-Lite spec for the dashboard, and that spec as a file."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection

from stabgap.errors import SpecError
from stabgap_service.errors import ConflictError
from stabgap_service.results.conditions import regimes
from stabgap_service.results.figures import why
from stabgap_service.results.figures.chart import POINTER, Chart, Spec, distinct
from stabgap_service.results.figures.converter import Format, convert
from stabgap_service.results.figures.kinds import KINDS, tasks_of
from stabgap_service.results.figures.layout import lay_out
from stabgap_service.results.figures.paper import printed
from stabgap_service.results.figures.style import Style
from stabgap_service.results.figures.subject import Subject, choose
from stabgap_service.results.labels import few, in_a_row
from stabgap_service.results.reading import scalar_names

_GALLERY = Style(width=820)
_NOT_IN_XML = "[\x00-\x1f\ud800-\udfff\ufffe\uffff]"
_INHERITED = {
    *("constructor", "hasOwnProperty", "isPrototypeOf", "propertyIsEnumerable", "toLocaleString"),
    *("toString", "valueOf", "__proto__", "__defineGetter__", "__defineSetter__"),
    *("__lookupGetter__", "__lookupSetter__"),
}
"""The keys that every JavaScript object has."""


def draw(kind: str, subject: Subject, style: Style) -> Spec:
    """Return a figure's Vega-Lite spec.

    Its dataset `rows` may be empty. `usermeta` then says why, and always what else can be chosen.
    """
    _check(kind, subject)
    choices, left_out = _choices(kind, subject), list[str]()
    if KINDS[kind].minima:
        series = subject.series if "cadence" in KINDS[kind].takes else "epoch"
        subject, left_out = subject.at_one_cadence(series)
    chart = KINDS[kind].make(subject)
    if not chart.rows:
        choices["empty"] = _why_empty(kind, subject, choices["tasks"])
    # One list of labels can then serve all the figures of a paper.
    known = {*chart.names, *subject.variants.values(), *subject.names.values()}
    labels = style.renamed(known) if chart.rows else {}
    spec = lay_out(chart, _notes(kind, subject, chart) + left_out, style, labels)
    spec["datasets"] = {"rows": chart.rows}
    if any(not _INHERITED.isdisjoint(row.values()) for row in chart.rows):
        spec = _with_texts(spec, _safe_name)
    printed_width = style.width_in_points if style.is_for_paper else None
    usermeta = choices | {"names": chart.names, "printed_width": printed_width}
    return spec | {"data": {"name": "rows"}, "usermeta": usermeta}


def gallery(
    conn: Connection, ids: Sequence[int], classifiers: Sequence[str], variants: Sequence[str]
) -> dict[str, Spec]:
    """Return every figure that some experiments have rows for, by title."""
    whole = choose(conn, ids, None, variants)
    chosen, found = replace(whole, classifiers=classifiers), {}
    for name, kind in KINDS.items():
        subjects = [chosen if "classifier" in kind.takes else whole]
        if "view" in kind.takes:
            subjects = [replace(whole, view=view) for view in why.views(whole)]
        for spec in (draw(name, subject, _GALLERY) for subject in subjects):
            if spec["datasets"]["rows"]:
                title = spec["title"]["text"]
                found[title if isinstance(title, str) else " ".join(title)] = spec
    return found


def render(spec: Spec, format: Format) -> bytes:
    if reason := spec["usermeta"].get("empty"):
        raise ConflictError(f"there is nothing to draw: {reason}")
    spec = _with_texts(spec, lambda text: re.sub(_NOT_IN_XML, " ", text))
    panel = panel_of(spec)
    panel["layer"] = [layer for layer in panel["layer"] if layer["mark"] != POINTER]
    if width := spec["usermeta"]["printed_width"]:
        return printed(convert(spec, "svg").decode(), width, format)
    return convert(spec, format)


def panel_of(spec: Spec) -> Spec:
    """Return the part of a spec that has the layers."""
    while "layer" not in spec:
        spec = spec["vconcat"][0] if "vconcat" in spec else spec["spec"]
    return spec


def _check(kind: str, subject: Subject) -> None:
    options = {"classifier": subject.classifiers, "cadence": subject.cadence, "view": subject.view}
    for option, chosen in options.items():
        if chosen and option not in KINDS[kind].takes:
            others = in_a_row([name for name in KINDS if option in KINDS[name].takes])
            raise SpecError(
                option, f"the {kind} figure has no {option} to choose; that is for {others}."
            )
    lacking = [cohort.label for cohort in subject.cohorts if not cohort.has_whole_step_series]
    if subject.cadence == "step" and lacking:
        raise SpecError(
            "cadence",
            f"the variant {lacking[0]!r} has no step series through the whole run; "
            "choose epoch, or train it with the default evaluation.first_steps.",
        )


def _choices(kind: str, subject: Subject) -> Spec:
    takes = KINDS[kind].takes
    return {
        "tasks": tasks_of(KINDS[kind], subject),
        "usual_task": KINDS[kind].usual_task,
        "task_aware": "task_aware" in takes and not subject.has_only_scores,
        "swept": subject.swept if kind == "sweep" else [],
        "scalars": scalar_names(subject.conn, subject.ids) if kind == "scalars" else [],
        "views": why.views(subject) if "view" in takes else [],
        "classifiers": list(subject.names.values()) if "classifier" in takes else [],
        "cadences": ["step", "epoch"] if "cadence" in takes and subject.has_step_series else [],
    }


def _why_empty(kind: str, subject: Subject, tasks: list[int]) -> str:
    if subject.task and tasks and subject.task not in tasks:
        return f"this figure has no such task; it has {few(list(map(str, tasks)))}."
    return f"{KINDS[kind].needs}."


def _notes(kind: str, subject: Subject, chart: Chart) -> list[str]:
    notes = [subject.cohorts[0].label] if len(subject.everything) == 1 else []
    for names in (distinct(chart.rows, field) for field in chart.panels):
        if len(names) == 1:  # a lone panel has no title of its own
            notes += names
    notes = [name for name in dict.fromkeys(notes) if name != "default"]
    if subject.best:
        notes.append("the best of each sweep")
    setups = [cohort.setup for cohort in subject.cohorts]
    if scenarios := regimes(setups):
        notes.append(("different scenarios: " if len(scenarios) > 1 else "") + in_a_row(scenarios))
    if kind != "loss" and subject.cohorts:
        splits = sorted({run.split for cohort in subject.cohorts for run in cohort.shown})
        notes.append(f"{' and '.join(splits)} split")
    if chart.cadence:
        notes += filter(None, dict.fromkeys(c.cadences[chart.cadence] for c in subject.cohorts))
    seeds = sorted({row.get("seeds", 1) for row in chart.rows})
    if seeds and seeds[-1] > 1:
        count = f"{seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else seeds[0]
        notes.append(f"mean{' ± std' * chart.spread} over {count} seeds")
    if len(subject.cohorts) < len(subject.everything) and kind != "sweep":
        notes.append(f"the first {len(subject.cohorts)} of {len(subject.everything)} variants")
    return notes + chart.notes


def _with_texts(part: Any, change: Callable[[str], str]) -> Any:
    """Return a copy of a spec, with `change` applied to each of its texts."""
    if isinstance(part, str):
        return change(part)
    if isinstance(part, dict):
        return {key: _with_texts(value, change) for key, value in part.items()}
    return [_with_texts(item, change) for item in part] if isinstance(part, list) else part


def _safe_name(text: str) -> str:
    """Add a space to names such as `constructor`, since Vega uses values as keys of objects."""
    return f"{text} " if text in _INHERITED else text
