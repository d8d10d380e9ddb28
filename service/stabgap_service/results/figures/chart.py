"""The parts that figures share: marks, the pens that tell lines apart, sizes and themes."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from stabgap.runs.events import Cadence
from stabgap_service.results.classifiers import HEAD, NMC, ORACLE
from stabgap_service.results.figures.subject import Point, Subject

Spec = dict[str, Any]
# After Okabe and Ito's colours for colour-blind readers, adjusted to show on near-black too.
_BLUE, _ORANGE, _GREEN = "#2a7fd4", "#e2622b", "#1fa187"
_OTHERS = ["#b569c9", "#d9a400", "#56b4e9", "#d6457d", "#8a6d4b", "#7f8a99", "#7fb83f"]
_COLOURS = [_BLUE, _ORANGE, _GREEN, *_OTHERS]
_CLASSIFIER_COLOURS = [_ORANGE, _BLUE, _GREEN, *_OTHERS]
_USUAL_CLASSIFIERS = (HEAD, NMC, ORACLE)
_DASHES = [[1, 0], [6, 3], [1.5, 2], [8, 2.5, 1.5, 2.5], [13, 3], [3.5, 5.5]]
_DASHES += [[7, 2, 1.5, 2, 1.5, 2], [1.5, 5], [13, 3, 4, 3], [1.5, 2, 1.5, 7]]
_SHAPES = ["circle", "square", "triangle-up", "diamond", "cross", "triangle-down"]
_SHAPES += ["triangle-left", "triangle-right", "M-1,-1L1,1V-1L-1,1Z", "M-1,-1L1,1H-1L1,-1Z"]
_STROKE = {"symbolType": "stroke", "symbolSize": 800, "symbolStrokeWidth": 1.8}
_PENS = len(_COLOURS)
Theme = Literal["light", "dark"]
_INKS = {"light": ("#1c2330", "#5d6878", "#e9ecf0"), "dark": ("#e6e9ef", "#9aa4b4", "#2b323e")}
_FONT = "Helvetica, Arial, 'Liberation Sans', sans-serif"
_PADDING, _AXIS_WIDTH, _SPACING, _LETTER = 10, 72, 18, 6.6
_LEAST_PANEL, _OWN_AXIS, _LEGEND_SYMBOL = 150, 52, 48


@dataclass
class Chart:
    """A figure before it is given a size and a theme."""

    title: str
    rows: list[Point]
    layers: list[Spec]
    panel: str | None = None
    """The field that has a small chart for each of its values."""
    columns: int | None = None
    """Of panels, where a row of them has a meaning."""
    square: bool = False
    framed: bool = False
    ground: str | None = None
    """The colour behind the marks."""
    notes: list[str] = field(default_factory=list)
    unshared: tuple[str, ...] = ()
    """The axes on which each panel has its own scale."""
    cadence: Cadence | None = None
    """The series that it follows through training."""
    spread: bool = True
    """Whether it shows the seeds' deviation too."""


def distinct(rows: Sequence[Mapping[str, object]], name: str) -> list[Any]:
    return list(dict.fromkeys(row[name] for row in rows))


def channel(name: str, kind: str, title: str | None = None, **more: Any) -> Spec:
    return {"field": name, "type": kind, "title": title, **more}


def tips(*names: str) -> list[Spec]:
    return [channel(name, "nominal", name.replace("_", " ")) for name in names]


def tooltip_fields(rows: Sequence[Point], *names: str) -> tuple[str, ...]:
    """Put the variant first, if there are several."""
    return ("variant", *names) if len(distinct(rows, "variant")) > 1 else names


def counting_axis(name: str, title: str, rows: Sequence[Point]) -> Spec:
    """Return an axis of whole numbers, from the first to the last."""
    values = sorted(distinct(rows, name))
    ticks = {"values": values} if len(values) <= 8 else {"tickMinStep": 1}
    axis = {"grid": False, "format": "d", **ticks}
    scale = {"nice": False, "zero": False, "padding": 8}
    return channel(name, "quantitative", title, axis=axis, scale=scale)


def banded(
    x: Spec, y_title: str | None, pens: Spec, told: Sequence[str], *, dots: bool, **shared: Spec
) -> list[Spec]:
    """Draw a mean line in a band of one deviation over seeds. `told` is for the tooltip."""
    base, lines = {"x": x, "color": pens["color"], **shared}, pens["color"]["scale"]["domain"]
    y = channel("mean", "quantitative", y_title, scale={"zero": False}, axis={"tickCount": 6})
    tooltip = [*tips(*told), channel("mean", "quantitative", y_title or "value", format=".3~f")]
    return [
        {
            "mark": {"type": "area", "opacity": 0.15 if len(lines) <= 4 else 0.05},
            "encoding": base | {"y": y | {"field": "low"}, "y2": {"field": "high"}},
        },
        {
            "mark": {"type": "line", "strokeWidth": 1.8, "strokeJoin": "round"},
            "encoding": base | {"y": y, "strokeDash": pens["strokeDash"]},
        },
        {
            "mark": {"type": "circle", "size": 26 if dots else 120, "opacity": int(dots)},
            "encoding": base | {"y": y, "tooltip": [*tooltip, *tips("seeds")]},
        },
    ]


def ranged(x: Spec, y_title: str, pens: Spec, told: Sequence[str]) -> list[Spec]:
    """Draw a dot on a bar of one deviation, since a line would suggest that `x` has an order."""
    bar, _, dot = banded(x | {"scale": {"paddingInner": 0.6}}, y_title, pens, told, dots=True)
    hue = pens["color"] | {"legend": pens["shape"]["legend"]}
    beside = {"xOffset": channel(hue["field"], "nominal", sort=hue["scale"]["domain"])}
    beside["color"] = hue
    return [
        {"mark": {"type": "rule", "strokeWidth": 1.8}, "encoding": bar["encoding"] | beside},
        {
            "mark": {"type": "point", "filled": True, "size": 70, "opacity": 1},
            "encoding": dot["encoding"] | beside | {"shape": pens["shape"]},
        },
    ]


def uprights(x: Spec, places: str) -> Spec:
    """Draw dashed lines at the values of an expression.

    `x` must state its domain: Vega-Lite cannot always take one from this layer across panels.
    """
    return {
        # From the rows, not from data of its own, so that every panel gets them.
        "transform": [
            {"aggregate": [{"op": "count", "as": "n"}]},
            {"calculate": places, "as": x["field"]},
            {"flatten": [x["field"]]},
        ],
        "mark": {"type": "rule", "strokeDash": [3, 4], "opacity": 0.45},
        "encoding": {"x": x},
    }


def pens_by(
    rows: Sequence[Point],
    name: str,
    places: Mapping[str, int] | None = None,
    colours: Sequence[str] = _COLOURS,
) -> Spec:
    """Return the channels that tell a field's values apart: a colour, a dash and a shape."""
    values = distinct(rows, name)
    numbers = _numbers(values, places or {})
    named = values != ["default"]

    def each(choices: Sequence[object], legend: Spec) -> Spec:
        scale = {"domain": values, "range": [choices[number] for number in numbers]}
        return channel(name, "nominal", scale=scale, legend=legend if named else None)

    return {
        "color": each(colours, _STROKE),
        "strokeDash": each(_DASHES, _STROKE),
        "shape": each(_SHAPES, {}),
    }


def variant_pens(subject: Subject, rows: Sequence[Point], name: str = "variant") -> Spec:
    return pens_by(rows, name, {cohort.label: cohort.place for cohort in subject.everything})


def classifier_pens(subject: Subject, rows: Sequence[Point], name: str = "classifier") -> Spec:
    """The paper's three have the first pens in every figure; others follow in the spec's order."""
    order = dict.fromkeys([*_USUAL_CLASSIFIERS, *subject.names.values()])
    return pens_by(rows, name, {label: n for n, label in enumerate(order)}, _CLASSIFIER_COLOURS)


def has_too_many_classifiers(rows: Sequence[Point]) -> bool:
    return len(distinct(rows, "classifier")) > _PENS


def by_classifier(
    subject: Subject, rows: list[Point], places: Mapping[str, int] | None = None
) -> tuple[Spec, str | None]:
    """Return the pens and the panel: a pen for each classifier if that will do, else a panel."""
    if len(distinct(rows, "variant")) > 1 or has_too_many_classifiers(rows):
        pens = pens_by(rows, "variant", places) if places else variant_pens(subject, rows)
        return pens, "classifier"
    return classifier_pens(subject, rows), None


def _numbers(values: Sequence[str], places: Mapping[str, int]) -> list[int]:
    """Give each value the pen of its place or, if that is taken, the first that is free."""
    owners: dict[int, str] = {}
    for value in sorted(set(values) & set(places), key=places.__getitem__):
        owners.setdefault(places[value] % _PENS, value)
    numbers = {value: number for number, value in owners.items()}
    free = [number for number in range(_PENS) if number not in owners] or list(range(_PENS))
    rest = [value for value in values if value not in numbers]
    numbers |= {value: free[n % len(free)] for n, value in enumerate(rest)}
    return [numbers[value] for value in values]


def arrange(chart: Chart, width: int, height: int | None) -> Spec:
    """Lay out one chart, or a small one for each panel, within about `width` pixels."""
    order, room = distinct(chart.rows, chart.panel) if chart.panel else [], width - _AXIS_WIDTH
    if len(order) < 2:
        if chart.square:
            side = min(room, 360)
            return {"layer": chart.layers, "width": side, "height": height or side}
        fit = {"type": "fit-x", "contains": "padding"}
        height = height or min(300, max(200, width * 9 // 20))
        return {"layer": chart.layers, "width": width, "height": height, "autosize": fit}
    gap = _SPACING + _OWN_AXIS * (chart.unshared == ("y",))
    columns = _columns(len(order), chart.columns, room // (_LEAST_PANEL + gap - _SPACING))
    each = (room - gap * (columns - 1)) // columns - 2
    each = min(each, 280) if chart.square else each
    height = height or (each if chart.square else min(260, max(150, each * 4 // 5)))
    header: Spec = {"labelLimit": each}
    if max(map(len, order)) * _LETTER > each:  # cut short, many titles would look alike
        header["labelExpr"] = "split(datum.value, ', ')"
    resolve = {"scale": dict.fromkeys(chart.unshared, "independent")}
    if len(order) % columns:  # a shared axis would also be drawn under the places left over
        resolve["axis"] = {"x": "independent"}
    return {
        "facet": channel(chart.panel or "", "nominal", sort=order, header=header),
        "spec": {"layer": chart.layers, "width": each, "height": height},
        "columns": columns,
        "spacing": _SPACING,
        "resolve": resolve,
    }


def heading(title: str, notes: Sequence[str], width: int) -> Spec:
    """Return the title and subtitle, folded if the figure is too narrow for them."""

    def folded(phrases: Sequence[str], letter: float) -> str | list[str]:
        """Break between phrases, and inside one only if it fills a line by itself."""
        most = int((width - 2 * _PADDING) / letter)
        lines: list[str] = []
        for phrase in [*(f"{phrase};" for phrase in phrases[:-1]), *phrases[-1:]]:
            if lines and len(joined := f"{lines[-1]} {phrase}") <= most:
                lines[-1] = joined
            else:
                lines += textwrap.wrap(phrase, most, break_on_hyphens=False)
        return lines if len(lines) > 1 else "; ".join(phrases)

    # These widths of a letter allow for a browser's wider fonts, since a longer line would be cut.
    return {"text": folded([title], 7.4), "subtitle": folded(notes, 6.3)}


def config(chart: Chart, width: int, theme: Theme) -> Spec:
    ink, soft, line = _INKS[theme]
    labels = {"labelFontSize": 11, "titleFontSize": 12, "titleFontWeight": "normal"}
    return {
        "font": _FONT,
        "background": "white" if theme == "light" else "transparent",
        "padding": _PADDING,
        "view": {"stroke": line if chart.framed else None, "fill": chart.ground},
        "title": {"anchor": "start", "fontSize": 14, "offset": 12, "limit": width - 2 * _PADDING}
        | {"color": ink, "subtitleColor": soft},
        "axis": labels
        | {"labelColor": soft, "titleColor": soft, "titlePadding": 8, "labelPadding": 4}
        | {"gridColor": line, "domainColor": line, "tickColor": line},
        "axisY": {"domain": False, "ticks": False, "labelPadding": 7},
        "legend": labels
        | {"orient": "bottom", "offset": 12, "labelColor": ink, "titleColor": soft}
        | {"labelFontSize": 12, "labelLimit": width - 90, "columnPadding": 14, "symbolOpacity": 1}
        | {"layout": {"bottom": {"margin": 28, "offset": 12}}}
        | {"columns": _legend_columns(chart, width - _AXIS_WIDTH)},
        "header": {"labelColor": ink, "labelFontSize": 12, "labelFontWeight": "bold"}
        | {"labelBaseline": "bottom", "labelPadding": 8},
        "rule": {"color": soft},
        "line": {"color": ink},
    }


def _legend_columns(chart: Chart, room: int) -> int:
    hue = chart.layers[-1]["encoding"]["color"]
    widths = [
        len(str(name)) * _LETTER + _LEGEND_SYMBOL for name in hue.get("scale", {}).get("domain", ())
    ]
    return max(1, len(widths) if sum(widths) <= room else int(room // max(widths)))


def _columns(panels: int, wanted: int | None, fitting: int) -> int:
    """Choose rows of even length. A row that has a meaning but cannot be whole is cut evenly."""
    most = max(1, min(fitting, wanted or 5))
    if wanted and panels > wanted:
        return max(n for n in range(1, most + 1) if wanted % n == 0)
    return math.ceil(panels / math.ceil(panels / most))
