"""How figures look, and the marks that they share."""

from collections.abc import Sequence
from typing import Any

import altair as alt

from stabgap.events import Row

Chart = Any
CLASSIFIER_ORDER = ["head", "NMC", "oracle NMC"]
# Told apart with the common forms of colour blindness, on white and on near-black.
_CLASSIFIER_COLOURS = ["#e2622b", "#2a7fd4", "#1fa187"]
COLOURS = ["#2a7fd4", "#e2622b", "#1fa187", "#b569c9", "#d9a400"]
COLOURS += ["#56b4e9", "#d6457d", "#8a6d4b", "#7f8a99", "#7fb83f"]
_INKS = {"light": ("#1c2330", "#5d6878", "#e6e9ee"), "dark": ("#e6e9ef", "#9aa4b4", "#2b323e")}
DATA = alt.NamedData("rows")


def colour(field: str, values: Sequence[Any], title: str | None = None) -> alt.Color:
    palette = COLOURS
    if field == "classifier":
        values = [name for name in CLASSIFIER_ORDER if name in values]
        palette = [_CLASSIFIER_COLOURS[CLASSIFIER_ORDER.index(name)] for name in values]
    scale = alt.Scale(domain=list(values), range=palette)
    return alt.Color(f"{field}:N", scale=scale, legend=alt.Legend(title=title))


def distinct(rows: Sequence[Row], field: str) -> list[Any]:
    return list(dict.fromkeys(row[field] for row in rows))


def banded(
    x: alt.X, y_title: str, hue: alt.Color, tips: Sequence[str], *, dots: bool
) -> list[Chart]:
    """A mean line in a band of one standard deviation over seeds."""
    base = alt.Chart().encode(x=x, color=hue)
    y = alt.Y("mean:Q", title=y_title, scale=alt.Scale(zero=False))
    tooltip = [
        *map(alt.Tooltip, tips),
        alt.Tooltip("mean:Q", format=".3~f"),
        alt.Tooltip("seeds:Q"),
    ]
    return [
        base.mark_area(opacity=0.16).encode(y=alt.Y("low:Q", title=y_title), y2="high:Q"),
        base.mark_line(strokeWidth=1.8, strokeJoin="round").encode(y=y),
        base.mark_circle(size=36, opacity=1 if dots else 0).encode(y=y, tooltip=tooltip),
    ]


def panels(layers: Sequence[Chart], field: str | None, order: Sequence[Any], width: int) -> Chart:
    """One chart, or a small one for each value of `field`, within about `width` pixels."""
    layered = alt.layer(*layers, data=DATA)
    if field is None or len(order) < 2:
        fit = alt.AutoSizeParams(type="fit-x", contains="padding")
        return layered.properties(width=width, height=min(300, width * 9 // 20), autosize=fit)
    columns = max(1, min(len(order), width // 230, 5))
    each = (width - 70) // columns - 22
    facet = alt.Facet(f"{field}:N", sort=list(order), title=None)
    return layered.properties(width=each, height=min(260, each * 4 // 5)).facet(
        facet, columns=columns
    )


def finish(chart: Chart, rows: list[Row], title: str, subtitle: str, theme: str) -> dict[str, Any]:
    ink, soft, line = _INKS[theme]
    font = "Inter, 'Helvetica Neue', Helvetica, Arial, 'Liberation Sans', sans-serif"
    config = {
        "font": font,
        "background": "white" if theme == "light" else "transparent",
        "view": {"stroke": None},
        "title": {
            "anchor": "start",
            "color": ink,
            "subtitleColor": soft,
            "fontSize": 14,
            "offset": 12,
        },
        "axis": {"labelColor": soft, "titleColor": soft, "gridColor": line, "domainColor": line}
        | {
            "tickColor": line,
            "labelFontSize": 11,
            "titleFontSize": 12,
            "titleFontWeight": "normal",
        },
        "legend": {"orient": "bottom", "labelColor": ink, "titleColor": soft, "labelFontSize": 12}
        | {"labelLimit": 320, "symbolOpacity": 1, "columns": 4, "titleFontWeight": "normal"},
        "header": {
            "labelColor": ink,
            "labelFontSize": 12,
            "labelFontWeight": "bold",
            "labelLimit": 260,
        },
        "rule": {"color": soft},
    }
    spec: dict[str, Any] = chart.to_dict(validate=False)
    heading = {"text": title, "subtitle": subtitle}
    return spec | {"title": heading, "config": config, "datasets": {"rows": rows}}
