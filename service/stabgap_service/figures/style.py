"""A figure before it is given a size and a theme, and the marks that figures share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stabgap.rows import Cadence
from stabgap_service.figures.data import Point

Spec = dict[str, Any]


@dataclass
class Chart:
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


def counting_axis(name: str, title: str, rows: Sequence[Point]) -> Spec:
    """Whole numbers, from the first to the last."""
    values = sorted(distinct(rows, name))
    ticks = {"values": values} if len(values) <= 8 else {"tickMinStep": 1}
    axis = {"grid": False, "format": "d", **ticks}
    scale = {"nice": False, "zero": False, "padding": 8}
    return channel(name, "quantitative", title, axis=axis, scale=scale)


def banded(
    x: Spec, y_title: str | None, pens: Spec, told: Sequence[str], *, dots: bool, **shared: Spec
) -> list[Spec]:
    """A mean line in a band of one standard deviation over seeds. `told` is for the tooltip."""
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
    """For an `x` with no order, which a line would suggest: a dot on a bar of one deviation."""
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
    """Dashed lines at the values of an expression. `x` must state its domain: Vega-Lite cannot
    always take one from this layer's data across panels.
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
