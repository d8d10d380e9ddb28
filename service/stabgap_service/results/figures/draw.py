"""A kind of figure as a Vega-Lite spec for the dashboard, and that spec as a file."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from sqlalchemy import Connection

from stabgap.errors import SpecError
from stabgap_service.errors import ConflictError
from stabgap_service.results.conditions import regimes
from stabgap_service.results.figures import analyses, curves, finals, why
from stabgap_service.results.figures.chart import (
    Chart,
    Spec,
    Theme,
    arrange,
    config,
    distinct,
    heading,
)
from stabgap_service.results.figures.converter import Format, convert
from stabgap_service.results.figures.subject import Subject, choose
from stabgap_service.results.labels import in_a_row
from stabgap_service.results.reading import scalar_names

_TRAINING = "training has not reached it, or there is no such task"
_OLD_TASKS = "it starts with the second task"
_OWN_CLASSES = "in a scenario whose tasks have classes of their own"
_STEPS = "it needs evaluation.first_steps or evaluation.every_steps"
_SCORED, _FOLLOWED = ("classifier",), ("classifier", "cadence")
_GALLERY_WIDTH = 820
_NOT_IN_XML = "[\x00-\x1f\ud800-\udfff\ufffe\uffff]"
_INHERITED = {
    *("constructor", "hasOwnProperty", "isPrototypeOf", "propertyIsEnumerable", "toLocaleString"),
    *("toString", "valueOf", "__proto__", "__defineGetter__", "__defineSetter__"),
    *("__lookupGetter__", "__lookupSetter__"),
}
"""The keys that every JavaScript object has."""


class Kind(NamedTuple):
    make: Callable[[Subject], Chart]
    why_empty: str
    takes: tuple[str, ...] = ()
    """Which of `classifier`, `cadence` and `view` can be chosen."""
    minima: bool = False
    """Whether it shows minima, which are compared only at one cadence."""


def _analysis(name: str) -> str:
    return f"add {name} to the spec's analysis list, or analyze a run that has succeeded"


KINDS = {
    "why": Kind(
        why.why,
        "it needs a task after the first, and the classifiers head and nmc_oracle; the view cause "
        "needs evaluation.explain",
        ("view",),
    ),
    "accuracy": Kind(curves.accuracy, _TRAINING, _FOLLOWED),
    "average": Kind(curves.average, "training has not reached an evaluation", _FOLLOWED),
    "seen": Kind(curves.seen, "no task has ended", _SCORED),
    "matrix": Kind(finals.matrix, "no task has ended", _SCORED),
    "gap": Kind(curves.gap, _OLD_TASKS, _FOLLOWED, minima=True),
    "layers": Kind(
        finals.layers,
        "it needs a classifier with a layer, and the end of a later task",
        _SCORED,
        minima=True,
    ),
    "ltb": Kind(curves.ltb, f"{_OLD_TASKS}, {_OWN_CLASSES}", _FOLLOWED),
    "loss": Kind(curves.loss, "no epoch has ended, or the run recorded no losses"),
    "scalars": Kind(
        curves.scalars, "it needs evaluation.metrics, or a method that logs", _FOLLOWED
    ),
    "steps": Kind(curves.steps, f"{_STEPS}, and a task after the one shown", _SCORED),
    "boundary": Kind(curves.boundary, f"{_STEPS}, and a task after the first", _SCORED),
    "confusion": Kind(finals.confusion, f"it needs that task's end, {_OWN_CLASSES}", _SCORED),
    "sweep": Kind(finals.sweep, "it needs a sweep or a key, and a run that has succeeded", _SCORED),
    "probe": Kind(analyses.probe, _analysis("probe")),
    "probe-tasks": Kind(analyses.probe_tasks, _analysis("probe")),
    "cka": Kind(analyses.cka, _analysis("cka")),
    "tsne": Kind(analyses.tsne, _analysis("tsne")),
}


def draw(
    kind: str,
    subject: Subject,
    width: int,
    theme: Theme,
    *,
    titled: bool = True,
    height: int | None = None,
) -> Spec:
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
        choices["empty"] = f"{KINDS[kind].why_empty}."
    spec: Spec = arrange(chart, width, height) | {"datasets": {"rows": chart.rows}}
    if any(not _INHERITED.isdisjoint(row.values()) for row in chart.rows):
        spec = _with_texts(spec, _safe_name)
    spec |= {"data": {"name": "rows"}, "config": config(chart, width, theme), "usermeta": choices}
    if titled:
        spec["title"] = heading(chart.title, _notes(kind, subject, chart) + left_out, width)
    return spec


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
        for spec in (draw(name, subject, _GALLERY_WIDTH, "light") for subject in subjects):
            if spec["datasets"]["rows"]:
                title = spec["title"]["text"]
                found[title if isinstance(title, str) else " ".join(title)] = spec
    return found


def render(spec: Spec, format: Format) -> bytes:
    if reason := spec["usermeta"].get("empty"):
        raise ConflictError(f"there is nothing to draw: {reason}")
    spec = _with_texts(spec, lambda text: re.sub(_NOT_IN_XML, " ", text))
    panel = spec.get("spec", spec)
    panel["layer"] = [layer for layer in panel["layer"] if not _only_catches_the_pointer(layer)]
    return convert(spec, format)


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
        "variants": subject.variants,
        "swept": subject.swept,
        "scalars": scalar_names(subject.conn, subject.ids) if kind == "scalars" else [],
        "views": why.views(subject) if "view" in takes else [],
        "classifiers": list(subject.names.values()) if "classifier" in takes else [],
        "cadences": ["step", "epoch"] if "cadence" in takes and subject.has_step_series else [],
    }


def _notes(kind: str, subject: Subject, chart: Chart) -> list[str]:
    notes, setups = [], [cohort.setup for cohort in subject.cohorts]
    if len(subject.everything) == 1 and subject.cohorts[0].label != "default":
        notes.append(subject.cohorts[0].label)
    panels = distinct(chart.rows, chart.panel) if chart.panel in ("classifier", "panel") else []
    if len(panels) == 1 and panels[0] not in chart.title:  # a lone panel has no title of its own
        notes += panels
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


def _only_catches_the_pointer(layer: Spec) -> bool:
    return isinstance(layer["mark"], dict) and layer["mark"].get("opacity") == 0
