"""Figures of where training ended: task confusion, and final accuracy against a setting."""

import re
from collections import defaultdict
from functools import partial
from statistics import median

from sqlalchemy import select

from stabgap.errors import SpecError, suggest
from stabgap.events import Row
from stabgap_service import tables
from stabgap_service.db.rows import rows_of
from stabgap_service.figures.data import MOST_VARIANTS, Subject, band, last_task, over_seeds
from stabgap_service.figures.style import (
    Chart,
    Spec,
    banded,
    by_classifier,
    channel,
    distinct,
    ranged,
    tips,
)
from stabgap_service.reports.layout import CLASSIFIER_NAMES
from stabgap_service.reports.report import of_runs
from stabgap_service.reports.statistics import spread
from stabgap_service.tables import results, run_params

_MOST_NUMBERED = 10
_SWEPT = re.compile(r"(?:^| )([a-z_][\w.]*)=")


def confusion(subject: Subject) -> Chart:
    table, rows = tables.confusion, []
    keys = ("classifier", "true_task", "predicted_task")
    for group in subject.groups:
        at = table.c.task == last_task(subject, group, table)
        cells = over_seeds(subject.conn, group, table, 1.0 * table.c.images, keys, at)
        totals: dict[tuple[str, int], float] = defaultdict(float)
        for cell in cells:
            totals[cell["classifier"], cell["true_task"]] += cell["mean"]
        for cell in cells:
            share = 100 * cell["mean"] / totals[cell["classifier"], cell["true_task"]]
            kept = {key: cell[key] for key in (*keys, "variant", "seeds")}
            rows.append(kept | {"share": share, "panel": subject.panel(group, cell["classifier"])})
    flat = {"labelAngle": 0, "domain": False, "ticks": False, "labelOverlap": True}
    place = {
        "x": channel("predicted_task", "ordinal", "Predicted task", axis=flat),
        "y": channel("true_task", "ordinal", "True task", axis=flat),
    }
    share_of = channel("share", "quantitative", "% of the true task's images")
    shade = share_of | {"scale": {"range": ["#f1f6fc", "#12508f"], "domain": [0, 100]}}
    tooltip = [*tips("true_task", "predicted_task"), share_of | {"format": ".1f"}]
    layers: list[Spec] = [
        {"mark": "rect", "encoding": place | {"color": shade, "tooltip": tooltip}}
    ]
    if len(distinct(rows, "true_task")) <= _MOST_NUMBERED:
        ink = {"condition": {"test": "datum.share > 55", "value": "white"}, "value": "#1c2330"}
        numbers = place | {"text": share_of | {"format": ".0f"}, "color": ink}
        layers.append({"mark": {"type": "text", "fontSize": 11}, "encoding": numbers})
    when = f"task {subject.task}" if subject.task else "the last task"
    columns = len(distinct(rows, "classifier"))
    return Chart(f"Task confusion after {when}", rows, layers, "panel", columns, square=True)


def sweep(subject: Subject) -> Chart:
    """Variants that differ only in the key are joined by a line."""
    key, rows = _key(subject), []
    settings = _settings(subject, key)
    finals: dict[tuple[int, str], list[float]] = defaultdict(list)
    first_of = {run: group.ids[0] for group in subject.everything for run in group.ids}
    measure = "acc_task_aware" if subject.task_aware else "acc"
    query = select(results.c.run_id, results.c.classifier, results.c[measure])
    for row in of_runs(subject.conn, query, results.c.run_id, list(first_of)):
        finals[first_of[row["run_id"]], row["classifier"]].append(100 * row[measure])
    lines = _lines(subject, key)
    for group in subject.everything:
        for name, shown in CLASSIFIER_NAMES.items():
            if group.ids[0] in settings and (own := finals.get((group.ids[0], name or ""))):
                found = spread(own)
                point = {"variant": lines[group.label], "classifier": shown, "seeds": found["n"]}
                point["value"] = settings[group.ids[0]]
                rows.append(point | band(found["mean"], found["std"] or 0))
    names, notes = distinct(rows, "variant"), []
    if len(names) > MOST_VARIANTS:
        rows = [row for row in rows if row["variant"] in names[:MOST_VARIANTS]]
        notes = [f"the first {MOST_VARIANTS} of {len(names)} lines"]
    hue, panel = by_classifier(rows)
    told = ("variant",) * (len(names) > 1) + ("classifier", "value")
    x = _setting_axis(key, rows)
    marks = ranged if x["type"] == "nominal" else partial(banded, dots=True)
    layers = marks(x, "Final ACC (%)", hue, told)
    title = f"Final {'task-aware ' * subject.task_aware}accuracy against {key}"
    return Chart(title, rows, layers, panel, notes=notes)


def swept(subject: Subject) -> list[str]:
    return list(dict.fromkeys(key for label in subject.variants for key in _SWEPT.findall(label)))


def _key(subject: Subject) -> str:
    keys = swept(subject)
    if subject.key is None or subject.key in keys or not subject.everything:
        return subject.key or next(iter(keys), "")
    firsts = [group.ids[0] for group in subject.everything]
    query = select(run_params.c.key).where(run_params.c.run_id.in_(firsts)).distinct()
    if subject.key not in (known := set(subject.conn.scalars(query))):
        raise SpecError("key", f"no setting is {subject.key!r}; {suggest(subject.key, known)}")
    return subject.key


def _settings(subject: Subject, key: str) -> dict[int, str | float]:
    """The key's value by each variant's first run. A swept section is only in the labels."""
    found: dict[int, str | float] = {
        group.ids[0]: stated[1]
        for group in subject.everything
        if (stated := _stated(key).search(group.label))
    }
    own = run_params.c.run_id.in_([group.ids[0] for group in subject.everything])
    for row in rows_of(subject.conn, select(run_params).where(own, run_params.c.key == key)):
        if row["value"] is not None:
            found[row["run_id"]] = row["value"] if row["number"] is None else row["number"]
    return found


def _lines(subject: Subject, key: str) -> dict[str, str]:
    """Each variant's line: its label without the key, or one for all if that joins nothing."""
    rests = {g.label: _stated(key).sub("", g.label).strip(" /") for g in subject.everything}
    if all(label == rest for label, rest in rests.items()):
        values = list(_settings(subject, key).values())
        if len(set(values)) == len(values):
            return dict.fromkeys(rests, "default")
    return {label: rest or "default" for label, rest in rests.items()}


def _stated(key: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^| ){re.escape(key)}=(.*?)(?= [a-z_][\w.]*=|$)")


def _setting_axis(key: str, rows: list[Row]) -> Spec:
    values = distinct(rows, "value")
    if not values or not all(isinstance(value, float) for value in values):
        for row in rows:
            row["value"] = f"{row['value']:g}" if isinstance(row["value"], float) else row["value"]
        order = distinct(rows, "value")
        return channel("value", "nominal", key, sort=order, axis={"labelAngle": 0})
    low, high = min(values), max(values)
    wide = 0 < 10 * low <= high and median(values) < low + (high - low) / 3  # bunched at the start
    scale = {"type": "log" if wide else "linear", "nice": False, "padding": 12}
    scale |= {} if wide else {"zero": False}
    axis = {"values": sorted(values), "format": "~g", "grid": False, "labelOverlap": "greedy"}
    return channel("value", "quantitative", key, scale=scale, axis=axis)
