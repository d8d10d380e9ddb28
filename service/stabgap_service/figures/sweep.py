"""Final accuracy against a setting."""

from collections import defaultdict
from functools import partial
from statistics import median

from sqlalchemy import select

from stabgap.errors import SpecError, suggest
from stabgap_service.figures.data import Point, band
from stabgap_service.figures.pens import by_classifier
from stabgap_service.figures.style import (
    Chart,
    Spec,
    banded,
    channel,
    distinct,
    ranged,
)
from stabgap_service.figures.subject import MOST_VARIANTS, Group, Subject
from stabgap_service.reports.labels import swept_label, value_text, variant_label
from stabgap_service.reports.reading import of_runs
from stabgap_service.reports.statistics import spread
from stabgap_service.results.classifiers import scored
from stabgap_service.tables import results, run_params

_Setting = str | float


def sweep(subject: Subject) -> Chart:
    """Variants that differ only in the key are joined by a line."""
    key = _key(subject)
    settings = _settings(subject, key)
    lines, finals = _lines(subject, key, settings), _finals(subject)
    rows: list[Point] = []
    for group in (group for group in subject.everything if group.label in settings):
        for entry in scored(group.classifiers, finals[group.label]):
            found = spread(finals[group.label][entry.label])
            point: Point = {"variant": lines[group.label], "classifier": group.name(entry.label)}
            point |= {"seeds": found["n"], "value": settings[group.label]}
            rows.append(point | band(found["mean"] or 0, found["std"] or 0))
    names, notes = distinct(rows, "variant"), []
    if len(names) > MOST_VARIANTS:
        rows = [row for row in rows if row["variant"] in names[:MOST_VARIANTS]]
        notes = [f"the first {MOST_VARIANTS} of {len(names)} lines"]
    places = {lines[group.label]: group.place for group in reversed(subject.everything)}
    pens, panel = by_classifier(subject, rows, places)
    told = ("variant",) * (len(names) > 1) + ("classifier", "value")
    x = _setting_axis(key, rows)
    marks = ranged if x["type"] == "nominal" else partial(banded, dots=True)
    layers = marks(x, "Final ACC (%)", pens, told)
    title = f"Final {'task-aware ' * subject.task_aware}accuracy against {key}"
    return Chart(title, rows, layers, panel, notes=notes)


def _key(subject: Subject) -> str:
    keys = subject.swept
    if subject.key is None or subject.key in keys or not subject.everything:
        return subject.key or next(iter(keys), "")
    query, firsts = select(run_params.c.key).distinct(), list(subject.firsts)
    known = {key for (key,) in of_runs(subject.conn, query, run_params.c.run_id, firsts)}
    if subject.key not in known:
        raise SpecError("key", f"no setting is {subject.key!r}; {suggest(subject.key, known)}")
    return subject.key


def _settings(subject: Subject, key: str) -> dict[str, _Setting]:
    """The key's value by variant. A swept section is only in the overrides."""
    overrides = subject.overrides
    found: dict[str, _Setting] = {
        label: value_text(own["sweep"][key])
        for label, own in overrides.items()
        if key in own["sweep"]
    }
    firsts, own = subject.firsts, run_params.c
    query = select(own.run_id, own.value, own.number).where(own.key == key, own.value.is_not(None))
    for run, text, number in of_runs(subject.conn, query, own.run_id, list(firsts)):
        found[firsts[run].label] = text if number is None else number
    return found


def _lines(subject: Subject, key: str, settings: dict[str, _Setting]) -> dict[str, str]:
    """Each variant's line: its label without the key, or one for all if that joins nothing."""
    overrides = subject.overrides
    if key not in subject.swept and len(set(settings.values())) == len(settings):
        return dict.fromkeys(overrides, "default")

    def line(group: Group) -> str:
        own = overrides[group.label]
        label = swept_label(own["name"], {k: v for k, v in own["sweep"].items() if k != key})
        return variant_label(group.experiments, group.runs[0].experiment_id, label)

    return {group.label: line(group) for group in subject.everything}


def _finals(subject: Subject) -> dict[str, dict[str, list[float]]]:
    """Final accuracies by variant, then classifier."""
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    labels = {run: group.label for group in subject.everything for run in group.ids}
    measure = results.c["acc_task_aware" if subject.task_aware else "acc"]
    query = select(results.c.run_id, results.c.classifier, measure)
    query = query.where(*subject.only_chosen(results.c.classifier))
    for run, classifier, acc in of_runs(subject.conn, query, results.c.run_id, list(labels)):
        found[labels[run]][classifier].append(100 * acc)
    return found


def _setting_axis(key: str, rows: list[Point]) -> Spec:
    values = distinct(rows, "value")
    if not values or not all(isinstance(value, float) for value in values):
        for row in rows:
            row["value"] = value_text(row["value"])
        order = distinct(rows, "value")
        return channel("value", "nominal", key, sort=order, axis={"labelAngle": 0})
    low, high = min(values), max(values)
    wide = 0 < 10 * low <= high and median(values) < low + (high - low) / 3  # bunched at the start
    scale = {"type": "log" if wide else "linear", "nice": False, "padding": 12}
    scale |= {} if wide else {"zero": False}
    # Left to choose the digits, Vega takes as few as the ticks' spacing needs: 3e+2 for 300.
    axis: Spec = {"values": sorted(values), "labelExpr": "format(datum.value, '.12~g')"}
    axis |= {"grid": False, "labelOverlap": "greedy"}
    return channel("value", "quantitative", key, scale=scale, axis=axis)
