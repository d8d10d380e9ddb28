"""Every figure that some experiments have rows for."""

from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy import Connection

from stabgap_service.figures.draw import KINDS, draw
from stabgap_service.figures.style import Spec
from stabgap_service.figures.subject import Subject, choose

_WIDTH = 820


def gallery(
    conn: Connection, ids: Sequence[int], classifiers: Sequence[str], variants: Sequence[str] = ()
) -> dict[str, Spec]:
    """By title."""
    whole = Subject(conn, *choose(conn, ids, None, variants))
    chosen, found = replace(whole, classifiers=classifiers), {}
    for kind, own in KINDS.items():
        spec = draw(kind, chosen if "classifier" in own.takes else whole, _WIDTH, "light")
        if spec["datasets"]["rows"]:
            title = spec["title"]["text"]
            found[title if isinstance(title, str) else " ".join(title)] = spec
    return found
