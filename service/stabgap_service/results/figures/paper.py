"""A drawn figure as a file of exactly a paper's width, with text that can still be read."""

import re

from stabgap.errors import SpecError
from stabgap_service.results.figures.converter import Format, convert
from stabgap_service.results.figures.style import PIXELS_PER_POINT, SMALL_TEXT

_LEAST_TEXT, _MOST_HEIGHT = 7, 510
"""In points. The article class's page is 548 high, and a caption takes the rest."""
_PRINT_PPI = 300
_SIZE = re.compile(r'width="([\d.]+)" height="([\d.]+)" viewBox="[^"]*"')


def printed(svg: str, width: int, format: Format) -> bytes:
    """Scale a figure that was laid out in pixels, and centre it in `width` points."""
    size = _SIZE.search(svg)
    assert size, "Vega states a drawing's size in its first tag"
    drawn_width, drawn_height = map(float, size.groups())
    # The layout only estimates its texts, so a figure can come out a little too wide.
    frame = max(drawn_width, width * PIXELS_PER_POINT)
    scale = width / frame
    if SMALL_TEXT * scale < _LEAST_TEXT or drawn_height * scale > _MOST_HEIGHT:
        raise SpecError(
            "width",
            f"with legible text this figure takes {frame / PIXELS_PER_POINT:.0f} × "
            f"{drawn_height / PIXELS_PER_POINT:.0f} points, and a paper has {width} × "
            f"{_MOST_HEIGHT}; choose less to draw, such as one classifier, or a width in points.",
        )
    unit = "pt" if format == "svg" else ""  # the converter takes a plain number for points
    left = (drawn_width - frame) / 2
    resized = (
        f'width="{width}{unit}" height="{drawn_height * scale:.2f}{unit}" '
        f'viewBox="{left:g} 0 {frame:g} {drawn_height:g}"'
    )
    # The background is a rectangle of the drawing's size, which must cover the margins too.
    rest = svg[size.end() :].replace(
        f'<rect width="{size[1]}"', f'<rect x="{left:g}" width="{frame:g}"', 1
    )
    svg = svg[: size.start()] + resized + rest
    return svg.encode() if format == "svg" else convert(svg, format, _PRINT_PPI)
