"""What a method logs, summed on the device until the loop asks for the means."""

import math
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from stabgap import float64
from stabgap.errors import StabgapError

MOST_NAMES = 1000
LONGEST_NAME = 100


class Logbook:
    def __init__(self) -> None:
        self._names: set[str] = set()
        self._sums: dict[str, tuple[Tensor | float, int]] = {}
        """Each name's total and count since the means were last taken."""

    def add(self, name: str, value: object) -> None:
        if not isinstance(name, str) or name not in self._names:
            self._admit(name)
        total, count = self._sums.get(name, (0.0, 0))
        self._sums[name] = (total + _number(name, value), count + 1)

    def take_means(self) -> dict[str, float | None]:
        """Waits for the device. A mean that is not finite is None."""
        means = {name: float(total) / count for name, (total, count) in self._sums.items()}
        self._sums = {}
        return {name: mean if math.isfinite(mean) else None for name, mean in means.items()}

    @contextmanager
    def ignoring(self) -> Iterator[None]:
        """For hooks that a resume calls again, whose values were counted the first time."""
        before = dict(self._sums)
        yield
        self._sums = before

    def state_dict(self) -> dict[str, Any]:
        sums = {name: [float(total), count] for name, (total, count) in self._sums.items()}
        return {"names": sorted(self._names), "sums": sums}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._names = set(state.get("names", ()))
        self._sums = {name: (total, n) for name, (total, n) in state.get("sums", {}).items()}

    def _admit(self, name: object) -> None:
        if not (
            isinstance(name, str)
            and name.strip()
            and name.isprintable()
            and len(name) <= LONGEST_NAME
        ):
            raise StabgapError(
                f"self.log cannot use the name {reprlib.repr(name)}; give 1 to {LONGEST_NAME} "
                "printable characters, as in self.log('drift', value)."
            )
        if len(self._names) == MOST_NAMES:
            raise StabgapError(
                f"self.log cannot add {name!r}: a run logs at most {MOST_NAMES:,} names. "
                "Leave the task, epoch and step out of a name; they are stored beside it."
            )
        self._names.add(name)


def _number(name: str, value: object) -> Tensor | float:
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        # It stays on its device, since a copy to the CPU would wait for it.
        number = value.detach().reshape(())
        return number.float() if number.device.type in float64.LACKING else number.double()
    if isinstance(value, Real):
        return float(value)
    given = reprlib.repr(value)
    if isinstance(value, Tensor | np.ndarray):
        given = f"{value.dtype} of shape {tuple(value.shape)}"
    raise StabgapError(
        f"self.log({name!r}, …) was given {given}; give one real number, such as a tensor's mean()."
    )
