"""A kind of figure as a Vega-Lite spec for the dashboard, and that spec as a file."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from stabgap.errors import SpecError
from stabgap_service.errors import ConflictError
from stabgap_service.figures import analyses, curves, layers, matrices, seen, sweep, switches
from stabgap_service.figures.converter import Format, convert
from stabgap_service.figures.size import Theme, arrange, config, heading
from stabgap_service.figures.style import Chart, Spec, distinct
from stabgap_service.figures.subject import Subject
from stabgap_service.reports.labels import in_a_row
from stabgap_service.reports.setups import evaluation_text, regimes

_TRAINING = "training has not reached it, or there is no such task"
_OLD_TASKS = "it starts with the second task"
_OWN_CLASSES = "in a scenario whose tasks have classes of their own"
_STEPS = "it needs evaluation.first_steps or evaluation.every_steps"
_SCORED, _FOLLOWED = ("classifier",), ("classifier", "cadence")


class Kind(NamedTuple):
    make: Callable[[Subject], Chart]
    why_empty: str
    takes: tuple[str, ...] = ()
    """Which of `classifier` and `cadence` can be chosen."""


def _analysis(name: str) -> str:
    return f"add {name} to the spec's analysis list, or analyze a run that has succeeded"


KINDS = {
    "accuracy": Kind(curves.accuracy, _TRAINING, _FOLLOWED),
    "average": Kind(curves.average, "training has not reached an evaluation", _FOLLOWED),
    "seen": Kind(seen.seen, "no task has ended", _SCORED),
    "matrix": Kind(matrices.matrix, "no task has ended", _SCORED),
    "gap": Kind(curves.gap, _OLD_TASKS, _FOLLOWED),
    "layers": Kind(
        layers.layers, "it needs a classifier with a layer, and the end of a later task", _SCORED
    ),
    "ltb": Kind(curves.ltb, f"{_OLD_TASKS}, {_OWN_CLASSES}", _FOLLOWED),
    "loss": Kind(curves.loss, "no epoch has ended, or the run recorded no losses"),
    "scalars": Kind(
        curves.scalars, "it needs evaluation.metrics, or a method that logs", _FOLLOWED
    ),
    "steps": Kind(switches.steps, f"{_STEPS}, and a task after the one shown", _SCORED),
    "boundary": Kind(switches.boundary, f"{_STEPS}, and a task after the first", _SCORED),
    "confusion": Kind(matrices.confusion, f"it needs that task's end, {_OWN_CLASSES}", _SCORED),
    "sweep": Kind(sweep.sweep, "it needs a sweep or a key, and a run that has succeeded", _SCORED),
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
    """Its dataset `rows` may be empty; `usermeta` says why, and what else can be chosen."""
    _check(kind, subject)
    chart = KINDS[kind].make(subject)
    spec = arrange(chart, width, height) | {
        "data": {"name": "rows"},
        "datasets": {"rows": chart.rows},
        "config": config(chart, width, theme),
        "usermeta": _choices(kind, subject)
        | ({} if chart.rows else {"empty": f"{KINDS[kind].why_empty}."}),
    }
    if titled:
        spec["title"] = heading(chart.title, _notes(kind, subject, chart), width)
    return spec


def render(spec: Spec, format: Format) -> bytes:
    if why := spec["usermeta"].get("empty"):
        raise ConflictError(f"there is nothing to draw: {why}")
    return convert(_for_paper(spec), format)


def _check(kind: str, subject: Subject) -> None:
    for option, chosen in {"classifier": subject.classifiers, "cadence": subject.cadence}.items():
        if chosen and option not in KINDS[kind].takes:
            others = in_a_row([name for name, own in KINDS.items() if option in own.takes])
            raise SpecError(option, f"the {kind} figure has no {option} to choose; {others} have.")
    lacking = [group.label for group in subject.groups if not group.setup.every_steps]
    if subject.cadence == "step" and lacking:
        raise SpecError(
            "cadence",
            f"the variant {lacking[0]!r} has no step series through the whole run; "
            "train it with evaluation.every_steps, or choose epoch.",
        )


def _choices(kind: str, subject: Subject) -> Spec:
    takes, whole = KINDS[kind].takes, all(group.setup.every_steps for group in subject.groups)
    return {
        "variants": subject.variants,
        "swept": subject.swept,
        "scalars": curves.scalar_names(subject) if kind == "scalars" else [],
        "classifiers": list(subject.names.values()) if "classifier" in takes else [],
        "cadences": ["step", "epoch"] if "cadence" in takes and whole else [],
    }


def _notes(kind: str, subject: Subject, chart: Chart) -> list[str]:
    notes, setups = [], [group.setup for group in subject.groups]
    if len(subject.everything) == 1 and subject.groups[0].label != "default":
        notes.append(subject.groups[0].label)
    panels = distinct(chart.rows, chart.panel) if chart.panel in ("classifier", "panel") else []
    if len(panels) == 1 and panels[0] not in chart.title:  # a lone panel has no title of its own
        notes += panels
    if scenarios := regimes(setups):
        notes.append("different scenarios: " * (len(scenarios) > 1) + in_a_row(scenarios))
    if kind != "loss" and subject.groups:
        splits = sorted({run.split for group in subject.groups for run in group.runs})
        notes.append(f"{' and '.join(splits)} split")
    if chart.cadence and (evaluated := evaluation_text(setups, chart.cadence)):
        notes.append(evaluated)
    seeds = sorted({row.get("seeds", 1) for row in chart.rows})
    if seeds and seeds[-1] > 1:
        count = f"{seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else seeds[0]
        notes.append(f"mean{' ± std' * chart.spread} over {count} seeds")
    if len(subject.groups) < len(subject.everything) and kind != "sweep":
        notes.append(f"the first {len(subject.groups)} of {len(subject.everything)} variants")
    return notes + chart.notes


def _for_paper(part: Any) -> Any:
    """Without the unseen marks that catch a pointer, or characters that XML cannot hold."""
    if isinstance(part, str):
        return re.sub("[\x00-\x1f\ud800-\udfff\ufffe\uffff]", " ", part)
    if isinstance(part, dict):
        return {key: _for_paper(value) for key, value in part.items()}
    if isinstance(part, list):
        return [_for_paper(item) for item in part if not _is_unseen(item)]
    return part


def _is_unseen(layer: Any) -> bool:
    mark = layer.get("mark") if isinstance(layer, dict) else None
    return isinstance(mark, dict) and mark.get("opacity") == 0
