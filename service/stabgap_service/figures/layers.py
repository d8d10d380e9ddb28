"""The stability gap by depth: one classifier on each of the backbone's stages in turn."""

from collections.abc import Iterator

from stabgap_service.figures.data import ANY, Point, last_task, near_zero_notes, over_seeds
from stabgap_service.figures.pens import classifier_pens
from stabgap_service.figures.style import (
    Chart,
    Spec,
    banded,
    channel,
    distinct,
    tips,
)
from stabgap_service.figures.subject import Group, Subject
from stabgap_service.reports.labels import value_text
from stabgap_service.results.classifiers import NMC, ORACLE, Rule
from stabgap_service.tables import metrics

_FINAL = "final"


def layers(subject: Subject) -> Chart:
    rows = [point for group in subject.groups for point in _points(subject, group)]
    stages = sorted({row["depth"] for row in rows if "depth" in row} - {_FINAL}, key=int)
    x = channel(
        "depth",
        "ordinal",
        "Backbone stage, from input to output",
        scale={"domain": [*stages, _FINAL], "type": "point", "padding": 0.3},
        axis={"labelAngle": 0},
    )
    pens = classifier_pens(subject, rows, "series")
    curves = banded(x, "SG (%)", pens, ("classifier", "depth"), dots=True)
    marks = [
        *(
            _only("!isValid(datum.depth)", mark)
            for mark in _level(pens, curves[1]["encoding"]["y"])
        ),
        *(_only("isValid(datum.depth)", mark) for mark in curves),
    ]
    tasks = distinct(rows, "task")
    when = f"task {tasks[0]}" if len(tasks) == 1 else "the last task"
    notes = near_zero_notes(subject, rows)
    return Chart(f"Stability gap by depth, during {when}", rows, marks, "variant", notes=notes)


def _points(subject: Subject, group: Group) -> Iterator[Point]:
    """A line for each rule that some entry applies to a layer, and a level for the head."""
    own, rules = metrics.c, []
    for entry in group.classifiers:
        if entry.layer is not None and entry.rule not in rules:
            rules.append(entry.rule)
    if not rules:
        return
    ended = (own.cadence == "epoch", own.task_end)
    at = (*ended, own.task == last_task(subject, group, metrics, *ended))
    keys, bounds = ("classifier", "task"), (ANY[0], 100)
    points = over_seeds(subject, group, metrics, 100 * own.sg, keys, *at, bounds=bounds)
    by_name = {point["classifier"]: point for point in points}
    for entry in group.classifiers:
        if (point := by_name.get(group.name(entry.label))) is None:
            continue
        if entry.is_head:
            yield point | {"series": point["classifier"]}
        elif entry.rule in rules:
            yield point | {"series": _name(entry.rule, rules), "depth": str(entry.layer or _FINAL)}


def _name(rule: Rule, rules: list[Rule]) -> str:
    """With only the options that tell it from the others drawn."""
    rivals = [other for other in rules if other.name == rule.name]
    details = [
        f"{key}={value_text(value)}"
        for key, value in rule.options.items()
        if any(other.options.get(key) != value for other in rivals)
    ]
    details += ["EMA"] * (rule.weights == "ema") + ["stored"] * (rule.fit_on == "stored")
    name = NMC if rule.name == "nmc" else rule.name
    if rule.fit_on == "seen":
        name = ORACLE if name == NMC else f"oracle {name}"
    return f"{name} ({', '.join(details)})" if details else name


def _level(pens: Spec, y: Spec) -> list[Spec]:
    """The head reads only the final features, so it is a line across, in its band."""
    tooltip = [*tips("classifier"), channel("mean", "quantitative", "SG (%)", format=".3~f")]
    return [
        {
            "mark": {"type": "rect", "opacity": 0.1},
            "encoding": {
                "color": pens["color"],
                "y": y | {"field": "low"},
                "y2": {"field": "high"},
            },
        },
        {
            "mark": {"type": "rule", "strokeWidth": 1.8},
            "encoding": {"color": pens["color"], "strokeDash": pens["strokeDash"]}
            | {"y": y, "tooltip": tooltip},
        },
    ]


def _only(test: str, mark: Spec) -> Spec:
    return mark | {"transform": [{"filter": test}]}
