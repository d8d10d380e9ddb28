"""The figure `why`: the parts of the head's fall, stacked, through the updates after a switch."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from sqlalchemy import ColumnElement, Select, select

from stabgap_service.results.figures.chart import (
    POINTER,
    Chart,
    Spec,
    channel,
    distinct,
    pens_by,
    tips,
)
from stabgap_service.results.figures.curves import (
    MOST_POINTS,
    Stretch,
    extremes,
    from_switch,
    mean_of,
    read_series,
    switch_axis,
)
from stabgap_service.results.figures.subject import Point, Subject
from stabgap_service.results.labels import counted, few
from stabgap_service.results.measures import View
from stabgap_service.results.variants import Cohort
from stabgap_service.tables import drop_parts

_TITLES: dict[View, str] = {
    "repair": "What would bring accuracy back",
    "cause": "Which change made accuracy fall",
}
_LEGENDS: dict[View, dict[str, str]] = {
    "repair": {
        "features": "gone from the features",
        "statistics": "back with fresh statistics",
        "competition": "price of the new task",
        "head": "back with a refitted classifier",
    },
    "cause": {
        "weights": "backbone's weights",
        "statistics": "normalisation statistics",
        "new_classes": "new classes' competition",
        "old_rows": "head's old rows",
    },
}
"""In the order of stacking. A place has one colour, so like parts of the two views share theirs."""
_COLOURS = ["#2a7fd4", "#1fa187", "#d9a400", "#e2622b"]
_NO_FALL = Stretch(np.zeros(1), np.zeros(1), ended=True)


def why(subject: Subject) -> Chart:
    """Draw a panel for each variant. Negative parts are stacked below zero."""
    view = _shown_view(subject)
    rows = [point for cohort in subject.cohorts for point in _stacked(subject, cohort, view)]
    places = {legend: place for place, legend in enumerate(_LEGENDS[view].values())}
    hue = pens_by(rows, "part", places, _COLOURS)["color"] | {"legend": {"symbolType": "square"}}
    x = switch_axis(subject, rows)
    x["scale"] |= {"padding": 0}
    y = channel("total", "quantitative", "Fall on old tasks (points)", stack=None)
    sizes = [channel(name, "quantitative", name, format=".1f") for name in ("points", "total")]
    areas: list[Spec] = [
        {
            "mark": {"type": "area", "opacity": 0.85},
            "encoding": {"x": x, "y": y | {"field": f"{side}_from"}, "y2": {"field": f"{side}_to"}}
            | {"color": hue},
        }
        for side in ("lost", "won")
    ]
    line = {"type": "line", "strokeWidth": 1.8, "strokeJoin": "round"}
    layers: list[Spec] = [*areas, {"mark": line, "encoding": {"x": x, "y": y}}]
    pointer = {
        "mark": POINTER,
        "encoding": {"x": x, "y": y | {"field": "lost_to"}, "color": hue}
        | {"tooltip": [*tips("part", "update"), *sizes]},
    }
    when = f"the switch to task {subject.task}" if subject.task else "a task switch"
    most = max(distinct(rows, "switches"), default=1)
    notes = [f"mean of {counted(most, 'switch', 'switches')}"] if most > 1 else []
    notes += [f"view {view}", "the line is the head's whole fall on old tasks"]
    drawn = distinct(rows, "variant")
    if lacking := [cohort for cohort in subject.cohorts if cohort.label not in drawn]:
        notes.append(f"without {counted(len(lacking), 'variant')} lacking this view")
    if at_once := distinct([row for row in rows if row["alone"]], "variant"):
        layers += map(_across_the_panel, list(layers))
        whose = f" in {few(at_once)}" if len(drawn) > 1 else ""
        notes.append(f"with no updates{whose}, the fall comes at once")
    layers.append(pointer)
    return Chart(
        f"{_TITLES[view]} after {when}", rows, layers, ("variant",), notes=notes, spread=False
    )


def _across_the_panel(layer: Spec) -> Spec:
    """Turn an area into a band and a line into a level, for a fall that has only update 0."""
    mark = layer["mark"] | {"type": "rect" if layer["mark"]["type"] == "area" else "rule"}
    encoding = {name: shown for name, shown in layer["encoding"].items() if name != "x"}
    return {"mark": mark, "encoding": encoding, "transform": [{"filter": "datum.alone"}]}


def views(subject: Subject) -> list[View]:
    """Return those that some run has rows for."""
    some_row = select(drop_parts.c.view).where(drop_parts.c.run_id.in_(subject.ids)).limit(1)
    return [view for view in _TITLES if subject.conn.scalar(some_row.filter_by(view=view))]


def stored(subject: Subject, cohort: Cohort) -> Select[Any]:
    row = drop_parts.c
    where = (row.run_id.in_(cohort.ids), row.task >= cohort.setup.from_task)
    return select(row.task).where(*where, *_in_view(cohort, _shown_view(subject)))


def _shown_view(subject: Subject) -> View:
    return subject.view or next(iter(views(subject)), "repair")


def _in_view(cohort: Cohort, view: View) -> list[ColumnElement[bool]]:
    return [drop_parts.c.view == view, drop_parts.c.cadence == cohort.densest_series]


def _stacked(subject: Subject, cohort: Cohort, view: View) -> Iterator[Point]:
    row, where = drop_parts.c, _in_view(cohort, view)
    where.append(row.task == subject.task if subject.task else row.task >= cohort.setup.from_task)
    by_part = read_series(subject, cohort, drop_parts, row.part, 100 * row.value, *where)
    # Each run's switches are averaged first, as in the report.
    means, seeds, switches = {}, 0, 0
    for part in (part for part in _LEGENDS[view] if part in by_part):
        by_run = defaultdict(list)
        for runs in by_part[part].values():
            for run, stretch in runs.items():
                by_run[run].append(from_switch(cohort, stretch, _NO_FALL))
        means[part] = mean_of([mean_of(stretches) for stretches in by_run.values()])
        seeds, switches = len(by_run), max(map(len, by_run.values()))
    if not means:
        return
    updates = next(iter(means.values())).updates
    values = np.array([np.interp(updates, mean.updates, mean.values) for mean in means.values()])
    total = values.sum(axis=0)
    lost, won = (np.cumsum(side(values, 0), axis=0) for side in (np.maximum, np.minimum))
    kept = extremes(np.log1p(updates), total, MOST_POINTS // len(means))
    for place, part in enumerate(means):
        whose = {"variant": cohort.label, "part": _LEGENDS[view][part], "seeds": seeds}
        whose["alone"] = len(updates) == 1
        for n in kept:
            value = values[place, n]
            edges = {"points": value, "total": total[n], "lost_to": lost[place, n]}
            edges |= {"lost_from": lost[place, n] - max(value, 0), "won_to": won[place, n]}
            edges["won_from"] = won[place, n] - min(value, 0)
            point = {name: round(float(edge), 5) for name, edge in edges.items()}
            yield whose | point | {"update": int(updates[n]), "switches": switches}
