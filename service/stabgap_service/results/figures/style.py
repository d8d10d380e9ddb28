"""How a figure is to look: its size, its theme, and what the user calls things."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from stabgap.errors import SpecError, suggest

Theme = Literal["light", "dark"]
Legend = Literal["bottom", "top", "right", "none"]
PaperWidth = Literal["column", "page"]
_PAPER_WIDTHS = {"column": 228, "page": 466}
"""In points, for the article class's two columns, which are narrower than most conferences'."""
PIXELS_PER_POINT = 1.5
"""A paper's figure is laid out in pixels as any other, and then scaled down by this."""
SMALL_TEXT = 11
"""The size of the smallest text in pixels, which makes 7.3 points in a paper."""


@dataclass(frozen=True)
class Style:
    """The options of `stabgap plot` that change how a figure looks, and not what it shows."""

    width: int | PaperWidth = 780
    height: int | None = None
    """Of each panel."""
    theme: Theme = "light"
    title: bool = True
    legend: Legend = "bottom"
    x_label: str | None = None
    y_label: str | None = None
    y_range: Sequence[float] = ()
    labels: Sequence[str] = ()
    """Texts of the form `NAME=LABEL`."""

    def __post_init__(self) -> None:
        if self.y_range and (len(self.y_range) != 2 or self.y_range[0] >= self.y_range[1]):
            raise SpecError("y_range", "give two numbers, the lower one first, such as 0 and 100.")

    @property
    def is_for_paper(self) -> bool:
        return isinstance(self.width, str)

    @property
    def width_in_points(self) -> int:
        return _PAPER_WIDTHS[self.width] if isinstance(self.width, str) else self.width

    def pixels(self, points: int) -> int:
        return round(points * PIXELS_PER_POINT) if self.is_for_paper else points

    def renamed(self, names: Collection[str]) -> dict[str, str]:
        """Return the label of each name that is given one.

        A name may hold `=` itself, as in `memory.total=200=small`, so the longest one counts.
        """
        found = {}
        for text in self.labels:
            matches = [name for name in names if text.startswith(f"{name}=")]
            if text in names or "=" not in text:
                raise SpecError("label", f"{text!r} has no new label; write {text}=LABEL.")
            if not matches:
                name = text.rpartition("=")[0]
                raise SpecError("label", f"nothing here is named {name!r}; {suggest(name, names)}")
            name = max(matches, key=len)
            found[name] = text.removeprefix(f"{name}=")
        return found
