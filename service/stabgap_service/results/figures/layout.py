"""Lay a chart out at a width: its panels, headings, legend and theme, as a Vega-Lite spec.

Vega fits only a lone panel to a width, and cuts text that is too long. So the sizes of panels are
worked out here, from the room that the text around them needs once it is folded.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from typing import NamedTuple

from stabgap.errors import SpecError
from stabgap_service.results.figures.chart import Chart, Spec, channel, distinct
from stabgap_service.results.figures.style import SMALL_TEXT, Style
from stabgap_service.results.figures.text import fold, text_width

_INKS = {"light": ("#1c2330", "#5d6878", "#e9ecf0"), "dark": ("#e6e9ef", "#9aa4b4", "#2b323e")}
_FONT = "Helvetica, Arial, 'Liberation Sans', sans-serif"
_PENS = ("color", "strokeDash", "shape")
_BOLD, _BROWSER_FONT = 1.07, 1.14
"""How much wider than plain Helvetica these can be."""

# All sizes are in pixels. First those of text, and the height of one of its lines.
_TEXT, _HEADING, _LINE = 12, 14, 14
# The room that the parts around the panels take.
_Y_TICKS, _X_TICKS, _AXIS_TITLE = 30, 22, 22
_LEGEND_STROKE, _LEGEND_SYMBOL, _LEGEND_GRADIENT = 45, 28, 48
_HEADER_GAP, _PANEL_GAP, _LEGEND_GAP = 6, 12, 10
# The limits of a panel. A side is that of a square one.
_GOOD_WIDTH, _LEAST_WIDTH, _LEAST_HEIGHT = 115, 80, 40
_LEAST_SIDE, _MOST_SIDE = 58, 220
_OVERHANG = 4
"""How far lines and dots reach past a panel's edges, which Vega makes room for."""
_NUMBERED_CELL = 19
"""The side of the smallest cell that holds "100"."""
_PAPER_HEIGHT = 720
"""480 points, which leaves a page room for a caption."""


class _Grid(NamedTuple):
    """The fields that tell panels apart. With no field `down`, panels wrap from row to row."""

    across: str
    down: str | None
    columns: int
    rows: int


def lay_out(chart: Chart, notes: Sequence[str], style: Style, labels: Mapping[str, str]) -> Spec:
    """Return a chart's spec, without its data. `labels` has the user's words for some names."""
    return _Layout(chart, notes, style, labels).spec()


class _Layout:
    """Places the heading and the legends first, and then gives the panels the room that is left."""

    def __init__(
        self, chart: Chart, notes: Sequence[str], style: Style, labels: Mapping[str, str]
    ) -> None:
        self.chart, self.style, self.labels = chart, style, labels
        self.for_paper = style.is_for_paper
        self.width = style.pixels(style.width_in_points)
        self.padding = 3 if self.for_paper else 10
        self.font_scale = 1 if self.for_paper else _BROWSER_FONT
        self.layers = deepcopy(chart.layers)
        self.params: dict[str, object] = {}
        self.x_title = self._axis_title("x", style.x_label)
        self.y_title = self._axis_title("y", style.y_label)
        # Each part that is placed adds the room that it takes from the panels.
        self.taken_across = 2 * self.padding + _AXIS_TITLE + _Y_TICKS
        self.taken_down = 2 * self.padding + _AXIS_TITLE + _X_TICKS
        self.heading = self._heading(notes) if style.title else None

    @property
    def room(self) -> int:
        return self.width - self.taken_across

    def spec(self) -> Spec:
        if self.style.y_range:
            self._set_range()
        if self.style.legend == "none":
            for shown in self._channels(*_PENS):
                shown["legend"] = None
        else:
            self._place_legends()
        fields = [name for name in self.chart.panels if len(distinct(self.chart.rows, name)) > 1]
        spec = self._panels(self._grid(fields)) if fields else self._lone_panel()
        if self.heading:
            spec["title"] = self.heading
        params = [{"name": name, "value": value} for name, value in self.params.items()]
        return spec | {"params": params, "config": self._config()}

    def _fold(self, text: str, size: float, room: float) -> list[str]:
        return fold(text, size * self.font_scale, room)

    def _channels(self, *names: str) -> Iterator[Spec]:
        """Yield these channels of every layer, where they show a field."""
        for layer in self.layers:
            found = (layer["encoding"].get(name, {}) for name in names)
            yield from (shown for shown in found if "field" in shown)

    def _measures(self, name: str) -> list[Spec]:
        return [shown for shown in self._channels(name) if shown["type"] == "quantitative"]

    def _axis_title(self, axis: str, asked: str | None) -> str:
        usual = self.layers[-1]["encoding"][axis]["title"] or ""
        return usual if asked is None else asked

    def _show_as(self, key: str, names: Sequence[str], size: float, room: float) -> tuple[str, int]:
        """Return an expression that gives a name's folded label, and the most lines of any.

        The labels are looked up in parameters, so that users' text is never part of an expression.
        """
        folded = [self._fold(self.labels.get(name, name), size, room) for name in names]
        self.params |= {f"{key}_names": list(names), f"{key}_labels": list(map(_text, folded))}
        expression = f"{key}_labels[indexof({key}_names, datum.value)]"
        return expression, max(map(len, folded), default=1)

    def _widest(self, names: Sequence[str], size: float) -> int:
        widths = (text_width(self.labels.get(name, name), size * self.font_scale) for name in names)
        return math.ceil(max(widths, default=0))

    def _heading(self, notes: Sequence[str]) -> Spec:
        room = self.width - 2 * self.padding
        title = self._fold(self.chart.title, _HEADING * _BOLD, room)
        subtitle = self._fold("; ".join(self.labels.get(n, n) for n in notes), _TEXT, room)
        self.taken_down += (_HEADING + 2) * len(title) + _LINE * len(subtitle) + _PANEL_GAP
        return {"text": _text(title), "subtitle": _text(subtitle)}

    def _set_range(self) -> None:
        """Set the range of the y axis or, where colours show the values, of those."""
        if "x" in self.chart.unshared:
            raise SpecError("y_range", "this figure's axes have no units; leave the range out.")
        exactly = {"domain": list(self.style.y_range), "nice": False, "zero": False}
        for y in self._measures("y"):
            y["scale"] = y.get("scale", {}) | exactly
        for shade in self._measures("color"):
            shade["scale"] |= exactly | {"clamp": True}
        for layer in self.layers:
            layer["mark"] = layer["mark"] | {"clip": True}

    def _place_legends(self) -> None:
        beside = self.style.legend == "right"
        room = max(min(self.room // 3, 240), 2 * _LEAST_SIDE) if beside else self.room
        sizes = [self._legend(field, room, beside=beside) for field in self.chart.legends]
        for shade in self._measures("color"):
            sizes.append((min(room, self._widest([shade["title"]], _TEXT)), _LEGEND_GRADIENT))
            shade["title"] = _text(self._fold(shade["title"], _TEXT, room))
        if beside:
            self.taken_across += max((_LEGEND_GAP + width for width, _ in sizes), default=0)
        else:
            self.taken_down += sum(_LEGEND_GAP + height for _, height in sizes)

    def _legend(self, field: str, room: int, *, beside: bool) -> tuple[int, int]:
        """Fold a legend's entries and deal them into columns. Return its width and height."""
        names = self.chart.legends[field]
        symbol = _LEGEND_STROKE if any(self._channels("strokeDash")) else _LEGEND_SYMBOL
        expression, lines = self._show_as(f"legend_{field}", names, _TEXT, room - symbol)
        widths = [min(self._widest([name], _TEXT) + symbol, room) for name in names]
        columns = 1 if beside else _legend_columns(widths, room)
        for shown in self._channels(*_PENS):
            if shown["field"] == field and shown["legend"] is not None:
                shown["legend"] = shown["legend"] | {"labelExpr": expression, "columns": columns}
        return max(widths, default=0), math.ceil(len(names) / columns) * (lines * _LINE + 2)

    def _lone_panel(self) -> Spec:
        if self.chart.square:
            width = height = min(self.room, 200 if self.for_paper else 360)
        elif self.for_paper:
            width, height = self.room, max(150, self.width * 2 // 7)
        else:
            width, height = self.room, min(300, max(200, self.width * 9 // 20))
        height = self._asked_height() or height
        self._fit_axes(width, height)
        for axis, title, room in (("x", self.x_title, width), ("y", self.y_title, height + _LINE)):
            for shown in self._channels(axis):
                # Vega-Lite would paste a channel's title into an expression, but not an axis's.
                shown["title"] = None
                if shown.get("axis", {}) is not None:
                    folded = _text(self._fold(title, _TEXT, room)) or None
                    shown["axis"] = shown.get("axis", {}) | {"title": folded}
        panel: Spec = {"layer": self._layers_at(min(width, height)), "height": height}
        if self.chart.square:
            return panel | {"width": width}
        return panel | {"width": self.width, "autosize": {"type": "fit-x", "contains": "padding"}}

    def _asked_height(self) -> int | None:
        return self.style.height and self.style.pixels(self.style.height)

    def _grid(self, fields: list[str]) -> _Grid:
        counts = {name: len(distinct(self.chart.rows, name)) for name in fields}
        if len(fields) == 1:
            (panels,) = counts.values()
            fitting = (self.room + self._gap()) // (_GOOD_WIDTH + self._gap())
            columns = _even_columns(panels, max(1, min(fitting, 5)))
            return _Grid(fields[0], None, columns, math.ceil(panels / columns))
        # The longer side goes across if it can, since height is the scarcer.
        across, down = sorted(fields, key=counts.__getitem__, reverse=True)
        least = _LEAST_SIDE if self.chart.square else _LEAST_WIDTH
        fits = (self.room - _LINE + self._gap()) // counts[across] >= least + self._gap()
        if not fits and counts[down] < counts[across]:
            across, down = down, across
        return _Grid(across, down, counts[across], counts[down])

    def _gap(self) -> int:
        """Return the room between two panels' frames, with any axis that stands there."""
        return _PANEL_GAP + (_Y_TICKS + _HEADER_GAP if self.chart.unshared == ("y",) else 0)

    def _panel_width(self, grid: _Grid) -> int:
        width = (self.room + self._gap()) // grid.columns - self._gap()
        width = min(width - 1, _MOST_SIDE) if self.chart.square else width - _OVERHANG
        return max(width, _LEAST_HEIGHT)

    def _panel_height(self, grid: _Grid, width: int, *, own_axes: bool) -> int:
        if asked := self._asked_height():
            return asked
        if not self.for_paper:
            return width if self.chart.square else min(260, max(120, width * 4 // 5))
        header = _HEADER_GAP + _LINE * self._header(grid.across, "across", width)[1]
        headers = header * (1 if grid.down else grid.rows)
        between = (_PANEL_GAP + (_X_TICKS if own_axes else 0)) * (grid.rows - 1)
        most = (_PAPER_HEIGHT - self.taken_down - headers - between) // grid.rows
        liked = width if self.chart.square else min(width * 4 // 5, 150 if grid.rows == 1 else 95)
        return max(min(liked, most), _LEAST_HEIGHT)

    def _header(self, field: str, key: str, length: int) -> tuple[Spec, int]:
        """Return the facet for a field, with titles folded to `length`, and their most lines."""
        names = distinct(self.chart.rows, field)
        expression, lines = self._show_as(key, names, SMALL_TEXT * _BOLD, length + _HEADER_GAP)
        return channel(field, "nominal", sort=names, header={"labelExpr": expression}), lines

    def _panels(self, grid: _Grid) -> Spec:
        # A shared axis would also be drawn under the places that a wrapped row leaves over.
        own_axes = not grid.down and len(distinct(self.chart.rows, grid.across)) % grid.columns > 0
        # The texts at the sides are folded to the height, and what they leave gives the width.
        height = self._panel_height(grid, self._panel_width(grid), own_axes=own_axes)
        y_title = self._fold(self.y_title, _TEXT, grid.rows * (height + _PANEL_GAP) + _LINE)
        self.taken_across += _LINE * (len(y_title) - 1)
        if grid.down:
            down, lines = self._header(grid.down, "down", height)
            down["header"]["labelOrient"] = "right"
            self.taken_across += _HEADER_GAP + _LINE * lines
        width, row_gap = self._panel_width(grid), _PANEL_GAP
        if self.chart.square and not self.style.height:
            if grid.down and width < height:  # the rows' titles still need the whole height
                row_gap += height - width
            width = height = min(width, height)
        across, _ = self._header(grid.across, "across", width)
        self._fit_axes(width, height)
        for shown in self._channels("x", "y"):
            shown["title"] = None
        spec: Spec = {
            "spec": {"layer": self._layers_at(min(width, height)), "width": width},
            "spacing": {"column": _PANEL_GAP, "row": row_gap},
            "resolve": {"scale": dict.fromkeys(self.chart.unshared, "independent")},
        }
        spec["spec"]["height"] = height
        if grid.down:
            spec["facet"] = {"column": across, "row": down}
        else:
            spec |= {"facet": across, "columns": grid.columns}
        if own_axes:
            spec["resolve"]["axis"] = {"x": "independent"}
        x_title = self._fold(self.x_title, _TEXT, grid.columns * (width + _PANEL_GAP))
        return self._titled(self._titled(spec, x_title, "bottom"), y_title, "left")

    def _titled(self, spec: Spec, lines: list[str], side: str) -> Spec:
        """Give all panels one title for an axis, where Vega-Lite would repeat it for each."""
        if not any(lines):
            return spec
        title = {"text": _text(lines), "orient": side, "anchor": "middle", "offset": 6}
        title |= {"fontSize": _TEXT, "fontWeight": "normal", "lineHeight": _LINE}
        return {"vconcat": [spec | {"title": title | {"color": _INKS[self.style.theme][1]}}]}

    def _fit_axes(self, width: int, height: int) -> None:
        """Choose ticks that a panel has room for, and turn names that would run together."""
        for y in self._measures("y"):
            if y.get("axis", {}) is not None:
                y["axis"] = y.get("axis", {}) | {"tickCount": min(6, max(2, height // 28))}
        for x in (x for x in self._channels("x") if x["type"] == "nominal"):
            names = x["sort"]
            fit = len(names) * (self._widest(names, SMALL_TEXT) + _HEADER_GAP) <= width
            expression, _ = self._show_as("x", names, SMALL_TEXT, math.inf)
            x["axis"] = {"labelExpr": expression, "labelAngle": 0 if fit else -90}

    def _layers_at(self, side: int) -> list[Spec]:
        """Return the layers, with the cells' numbers if a panel this size has room for them."""
        numbers = self.chart.numbers
        if not numbers or side < _NUMBERED_CELL * len(numbers["encoding"]["x"]["scale"]["domain"]):
            return self.layers
        places = {axis: self.layers[-1]["encoding"][axis] for axis in "xy"}
        return [*self.layers, numbers | {"encoding": numbers["encoding"] | places}]

    def _config(self) -> Spec:
        ink, soft, line = _INKS[self.style.theme]
        texts = {"labelFontSize": SMALL_TEXT, "labelLimit": 0, "labelLineHeight": _LINE}
        texts |= {"titleFontSize": _TEXT, "titleLimit": 0, "titleLineHeight": _LINE}
        title = {"titleFontWeight": "normal", "titleColor": soft}
        stacked = {"direction": "vertical", "margin": _LEGEND_GAP, "offset": _LEGEND_GAP}
        side = "bottom" if self.style.legend == "none" else self.style.legend
        return {
            "font": _FONT,
            "background": "white" if self.style.theme == "light" else "transparent",
            "padding": self.padding,
            "view": {"stroke": line if self.chart.framed else None, "fill": self.chart.ground},
            "title": {"anchor": "start", "fontSize": _HEADING, "offset": _PANEL_GAP, "color": ink}
            | {"subtitleFontSize": _TEXT, "subtitleColor": soft},
            "axis": texts
            | title
            | {"labelColor": soft, "titlePadding": 6, "labelPadding": 4, "labelSeparation": 3}
            | {"gridColor": line, "domainColor": line, "tickColor": line},
            "axisY": {"domain": False, "ticks": False, "labelPadding": 6, "labelSeparation": 0},
            "legend": texts
            | title
            | {"orient": side, "labelColor": ink, "labelFontSize": _TEXT, "symbolOpacity": 1}
            | {"columnPadding": 12, "gradientThickness": 10, "layout": {side: stacked}},
            "header": texts
            | {"labelColor": ink, "labelFontWeight": "bold", "labelPadding": _HEADER_GAP},
            "rule": {"color": soft},
            "line": {"color": ink},
        }


def _text(lines: list[str]) -> str | list[str]:
    return lines if len(lines) > 1 else lines[0]


def _legend_columns(widths: list[int], room: int) -> int:
    if sum(widths) <= room:
        return max(1, len(widths))
    return _even_columns(len(widths), room // max(widths))


def _even_columns(items: int, most: int) -> int:
    """Choose rows of even length."""
    if (items, most) == (3, 2):  # a quarter of the room would be empty
        return 1
    return math.ceil(items / math.ceil(items / most))
