"""A chart's size and theme."""

import math
import textwrap
from collections.abc import Sequence
from typing import Literal

from stabgap_service.figures.style import Chart, Spec, channel, distinct

Theme = Literal["light", "dark"]
_INKS = {"light": ("#1c2330", "#5d6878", "#e9ecf0"), "dark": ("#e6e9ef", "#9aa4b4", "#2b323e")}
_FONT = "Helvetica, Arial, 'Liberation Sans', sans-serif"
_PADDING, _AXIS_WIDTH, _SPACING, _LETTER = 10, 72, 18, 6.6
_LEAST_PANEL, _OWN_AXIS, _LEGEND_SYMBOL = 150, 52, 48


def arrange(chart: Chart, width: int, height: int | None) -> Spec:
    """One chart, or a small one for each panel, within about `width` pixels."""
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
    """Each part is a text, or its lines if the figure is too narrow for it."""

    def folded(text: str, letter: float) -> str | list[str]:
        lines = textwrap.wrap(text, int((width - 2 * _PADDING) / letter), break_on_hyphens=False)
        return lines if len(lines) > 1 else text

    return {"text": folded(title, 7.4), "subtitle": folded("; ".join(notes), 5.7)}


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
    }


def _legend_columns(chart: Chart, room: int) -> int:
    hue = chart.layers[-1]["encoding"]["color"]
    widths = [
        len(str(name)) * _LETTER + _LEGEND_SYMBOL for name in hue.get("scale", {}).get("domain", ())
    ]
    return max(1, len(widths) if sum(widths) <= room else int(room // max(widths)))


def _columns(panels: int, wanted: int | None, fitting: int) -> int:
    """Rows of even length. Where a row has a meaning and cannot be whole, it is cut evenly."""
    most = max(1, min(fitting, wanted or 5))
    if wanted and panels > wanted:
        return max(n for n in range(1, most + 1) if wanted % n == 0)
    return math.ceil(panels / math.ceil(panels / most))
