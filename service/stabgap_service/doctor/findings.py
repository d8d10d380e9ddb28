"""What a check says."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from stabgap_service.settings import Settings


class Finding(NamedTuple):
    level: Literal["ok", "warning", "stop"]
    """A warning slows runs, or stops only those that use an option."""
    text: str
    """Unless it is `ok`, it ends with what to do."""


Check = Callable[[Settings], Iterator[Finding]]
"""It may also raise `StabgapError`, which is a `stop`."""


def gigabytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB"
