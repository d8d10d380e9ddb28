"""How wide a figure's text is, and where it may be folded. No text is ever cut short."""

import re
import unicodedata
from collections.abc import Iterator, Sequence

_NARROW, _WIDE = " !'(),-./:;I[]fijlrt|", "%@MWmw"
_BREAKS = (r"(?<=; )", r"(?<=, )", r"(?<= )", r"(?<=[=/_-])|(?<=\.)(?!\d)", "")
"""From the best place to the worst: after a note, a phrase, a word, a name's part, a letter."""


def text_width(text: str, size: float) -> float:
    """Estimate the width of a line in Helvetica, a little generously."""
    return size * sum(map(_letter_width, text.strip()))


def fold(text: str, size: float, room: float) -> list[str]:
    """Return a text's lines. A word is broken only if it is wider than a line by itself."""
    lines = [""]
    for piece in _pieces(text, size, room, _BREAKS):
        if lines[-1] and text_width(lines[-1] + piece, size) > room:
            lines.append("")
        lines[-1] += piece
    return [line.strip() for line in lines]


def _pieces(text: str, size: float, room: float, breaks: Sequence[str]) -> Iterator[str]:
    if not breaks or text_width(text, size) <= room:
        yield text
        return
    for part in filter(None, re.split(breaks[0], text)):
        yield from _pieces(part, size, room, breaks[1:])


def _letter_width(letter: str) -> float:
    if letter in _NARROW:
        return 0.32
    if letter in _WIDE:
        return 0.9
    if unicodedata.east_asian_width(letter) in "WF":
        return 1.0
    return 0.72 if letter.isupper() else 0.57
