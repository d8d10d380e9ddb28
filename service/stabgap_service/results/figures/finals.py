"""Figures of tasks' ends: task against task, the gap by depth, and a sweep's final accuracy."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import median

from stabgap.errors import SpecError, suggest
from stabgap_service import tables
from stabgap_service.results.classifiers import NMC, ORACLE, Rule
from stabgap_service.results.figures.chart import (
    Chart,
    Spec,
    banded,
    by_classifier,
    channel,
    classifier_pens,
    distinct,
    ranged,
    tips,
    tooltip_fields,
)
from stabgap_service.results.figures.style import SMALL_TEXT
from stabgap_service.results.figures.subject import (
    ANY,
    MOST_VARIANTS,
    Point,
    Subject,
    band,
    last_task,
    near_zero_notes,
    over_seeds,
    which_task,
)
from stabgap_service.results.frame import read_measures
from stabgap_service.results.labels import qualified, swept_label, value_text, variant_label
from stabgap_service.results.measures import spread
from stabgap_service.results.reading import AT_A_TASK_END, read_settings, setting_values
from stabgap_service.results.variants import Cohort
from stabgap_service.tables import metrics

_NONE, _ALL = "#f1f6fc", "#12508f"
_FINAL = "final"


def matrix(subject: Subject) -> Chart:
    rows = [cell for cohort in subject.cohorts for cell in _accuracies(subject, cohort)]
    x, y = ("eval_task", "Tested on task"), ("task", "After task")
    shade = channel("mean", "quantitative", subject.titled("accuracy (%)"))
    return _grid(subject.titled("accuracy on each task after each"), rows, x, y, shade)


def confusion(subject: Subject) -> Chart:
    rows = [cell for cohort in subject.cohorts for cell in _shares(subject, cohort)]
    when = f"after {which_task(rows)}"
    x, y = ("predicted_task", f"Predicted task, {when}"), ("true_task", "True task")
    shade = channel("share", "quantitative", "% of the true task")
    return replace(_grid(f"Task confusion {when}", rows, x, y, shade), ground=_NONE)


def _grid(
    title: str, rows: list[Point], x: tuple[str, str], y: tuple[str, str], value: Spec
) -> Chart:
    """Draw task against task, in shaded cells. `x` and `y` are a field and its title."""
    tasks = sorted(distinct(rows, y[0]))
    flat = {"labelAngle": 0, "domain": False, "ticks": False, "labelOverlap": True}
    # Late in a long run empty cells are not stored, so a task may be in no cell's column.
    every = {"axis": flat, "scale": {"domain": tasks}}
    place = {"x": channel(x[0], "ordinal", x[1], **every)}
    place["y"] = channel(y[0], "ordinal", y[1], **every)
    shade = value | {"scale": {"range": [_NONE, _ALL], "domain": [0, 100]}}
    tooltip = [*tips(y[0], x[0]), value | {"format": ".1f"}]
    cells = {"mark": {"type": "rect"}, "encoding": place | {"color": shade, "tooltip": tooltip}}
    # By the cell's colour and not its value, since the user may set the colours' range.
    dark = {"test": f"luminance(scale('color', datum.{value['field']})) < 0.25", "value": "white"}
    text = {"text": value | {"format": ".0f"}, "color": {"condition": dark, "value": "#1c2330"}}
    numbers = {"mark": {"type": "text", "fontSize": SMALL_TEXT}, "encoding": place | text}
    panels = ("variant", "classifier")
    return Chart(title, rows, [cells], panels, numbers, square=True, spread=False)


def _accuracies(subject: Subject, cohort: Cohort) -> list[Point]:
    table = tables.task_metrics
    keys, where = ("classifier", "task", "eval_task"), (table.c.cadence == "epoch", AT_A_TASK_END)
    return over_seeds(subject, cohort, table, 100 * subject.accuracy(table), keys, *where)


def _shares(subject: Subject, cohort: Cohort) -> list[Point]:
    """Use sums over seeds, since a mean would skip the seeds in which a cell is not stored."""
    table, keys = tables.confusion, ("classifier", "task", "true_task", "predicted_task")
    at = table.c.task == last_task(subject, cohort, table)
    cells = over_seeds(subject, cohort, table, 1.0 * table.c.images, keys, at, bounds=ANY)
    totals: dict[tuple[str, int], float] = defaultdict(float)
    for cell in cells:
        cell["share"] = cell.pop("mean") * cell["seeds"]
        totals[cell["classifier"], cell["true_task"]] += cell["share"]
    seeds = max((cell["seeds"] for cell in cells), default=0)
    for cell in cells:
        del cell["low"], cell["high"]
        cell["share"] = 100 * (cell["share"] / totals[cell["classifier"], cell["true_task"]])
        cell["seeds"] = seeds
    return cells


def layers(subject: Subject) -> Chart:
    """Draw the stability gap of one classifier on each of the backbone's stages in turn."""
    rows = [point for cohort in subject.cohorts for point in _by_depth(subject, cohort)]
    stages = sorted({row["depth"] for row in rows if "depth" in row} - {_FINAL}, key=int)
    x = channel(
        "depth",
        "ordinal",
        "Backbone stage, from input to output",
        scale={"domain": [*stages, _FINAL], "type": "point", "padding": 0.3},
        axis={"labelAngle": 0},
    )
    pens = classifier_pens(subject, rows, "series")
    when = f"during {which_task(rows)}"
    curves = banded(x, f"SG {when} (%)", pens, ("classifier", "depth"), dots=True)
    level = _level(pens, curves[1]["encoding"]["y"])
    marks = [mark | {"transform": [{"filter": "!isValid(datum.depth)"}]} for mark in level]
    marks += [mark | {"transform": [{"filter": "isValid(datum.depth)"}]} for mark in curves]
    notes = near_zero_notes(subject, rows)
    return Chart(f"Stability gap by depth, {when}", rows, marks, ("variant",), notes=notes)


def _by_depth(subject: Subject, cohort: Cohort) -> Iterator[Point]:
    """Yield a line for each rule that some entry applies to a layer, and a level for the head."""
    row, rules = metrics.c, []
    for entry in cohort.setup.classifiers:
        if entry.layer is not None and entry.rule not in rules:
            rules.append(entry.rule)
    if not rules:
        return
    ended = (row.cadence == "epoch", row.task_end)
    at = (*ended, row.task == last_task(subject, cohort, metrics, *ended))
    keys, bounds = ("classifier", "task"), (ANY[0], 100)
    points = over_seeds(subject, cohort, metrics, 100 * row.sg, keys, *at, bounds=bounds)
    by_name = {point["classifier"]: point for point in points}
    for entry in cohort.setup.classifiers:
        if (point := by_name.get(subject.name(entry.label))) is None:
            continue
        if entry.is_head:
            yield point | {"series": point["classifier"]}
        elif entry.rule in rules:
            depth = str(entry.layer or _FINAL)
            yield point | {"series": _rule_name(entry.rule, rules), "depth": depth}


def _rule_name(rule: Rule, rules: list[Rule]) -> str:
    """Name a rule with only the options that tell it from the others drawn."""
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
    around = {"color": pens["color"], "y": y | {"field": "low"}, "y2": {"field": "high"}}
    line = {"color": pens["color"], "strokeDash": pens["strokeDash"], "y": y, "tooltip": tooltip}
    return [
        {"mark": {"type": "rect", "opacity": 0.1}, "encoding": around},
        {"mark": {"type": "rule", "strokeWidth": 1.8}, "encoding": line},
    ]


def sweep(subject: Subject) -> Chart:
    """Draw final accuracy against a setting. A line joins variants that differ only in that."""
    key = _sweep_key(subject)
    settings = _settings(subject, key)
    lines = _lines(subject, key, settings)
    measure = "acc_task_aware" if subject.task_aware else "acc"
    frame = read_measures(subject.conn, subject.everything, [measure])
    rows: list[Point] = []
    for cohort in (cohort for cohort in subject.everything if cohort.label in settings):
        for entry in frame.classifiers(cohort):
            found = spread(frame.by_seed(cohort, entry.label, measure).values())
            if found["mean"] is None or (subject.chosen and entry.label not in subject.chosen):
                continue
            point: Point = {"variant": lines[cohort.label], "classifier": subject.name(entry.label)}
            point |= {"seeds": found["n"], "value": settings[cohort.label]}
            rows.append(point | band(100 * found["mean"], 100 * (found["std"] or 0)))
    names, notes = distinct(rows, "variant"), []
    if len(names) > MOST_VARIANTS:
        rows = [row for row in rows if row["variant"] in names[:MOST_VARIANTS]]
        notes = [f"the first {MOST_VARIANTS} of {len(names)} lines"]
    places = {lines[cohort.label]: cohort.place for cohort in reversed(subject.everything)}
    pens, panels = by_classifier(subject, rows, places)
    told = tooltip_fields(rows, "classifier", "value")
    x = _setting_axis(key, rows)
    marks = ranged if x["type"] == "nominal" else partial(banded, dots=True)
    layers = marks(x, subject.titled("final accuracy (%)"), pens, told)
    title = f"{subject.titled('final accuracy')} against {key}"
    return Chart(title, rows, layers, panels, notes=notes)


def _sweep_key(subject: Subject) -> str:
    keys = subject.swept
    if subject.key is None or subject.key in keys or not subject.everything:
        return subject.key or next(iter(keys), "")
    known = setting_values(subject.conn, [cohort.first.id for cohort in subject.everything])
    if subject.key not in known:
        raise SpecError("key", f"no setting is {subject.key!r}; {suggest(subject.key, known)}")
    return subject.key


def _settings(subject: Subject, key: str) -> dict[str, str | float]:
    """Return the key's value by label. A swept section is only in the overrides."""
    stored = read_settings(subject.conn, [cohort.first.id for cohort in subject.everything], [key])
    found: dict[str, str | float] = {}
    for cohort in subject.everything:
        if (value := stored[cohort.first.id].get(key)) is not None:
            found[cohort.label] = value
        elif key in (swept := cohort.origin.overrides["sweep"]):
            found[cohort.label] = value_text(swept[key])
    return found


def _lines(subject: Subject, key: str, settings: dict[str, str | float]) -> dict[str, str]:
    """Name each cohort's line: its label without the key, or one for all if that joins nothing."""
    if key not in subject.swept and len(set(settings.values())) == len(settings):
        return {cohort.label: "default" for cohort in subject.everything}

    def line(cohort: Cohort) -> str:
        origin = cohort.origin
        others = {name: value for name, value in origin.overrides["sweep"].items() if name != key}
        label = swept_label(origin.overrides["name"], others)
        label = variant_label(subject.experiments, origin.experiment_id, label)
        return qualified(label, cohort.qualifier)

    return {cohort.label: line(cohort) for cohort in subject.everything}


def _setting_axis(key: str, rows: list[Point]) -> Spec:
    values = distinct(rows, "value")
    if not values or not all(isinstance(value, float) for value in values):
        for row in rows:
            row["value"] = value_text(row["value"])
        order = distinct(rows, "value")
        return channel("value", "nominal", key, sort=order)
    low, high = min(values), max(values)
    wide = 0 < 10 * low <= high and median(values) < low + (high - low) / 3  # bunched at the start
    scale = {"type": "log" if wide else "linear", "nice": False, "padding": 12}
    scale |= {} if wide else {"zero": False}
    # Left to choose the digits, Vega takes as few as the ticks' spacing needs: 3e+2 for 300.
    axis: Spec = {"values": sorted(values), "labelExpr": "format(datum.value, '.12~g')"}
    axis |= {"grid": False, "labelOverlap": "greedy"}
    return channel("value", "quantitative", key, scale=scale, axis=axis)
