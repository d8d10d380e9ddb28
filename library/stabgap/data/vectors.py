"""Vectors as inputs: batches of floats, standardised by the first task's training rows."""

import hashlib
from collections.abc import Iterable, Iterator
from copy import copy
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stabgap import heartbeat
from stabgap.data.inputs import Indices, Inputs
from stabgap.data.source import Rows, in_number_order
from stabgap.errors import DataError, some
from stabgap.runtime import sent

_NUMBERS_AT_ONCE = 1 << 22


class Scaling:
    """What is subtracted from each column, and what it is then divided by. Both may be None."""

    def __init__(self, description: dict[str, Any], device: torch.device) -> None:
        self.description, self.device = description, device
        self.shape = (description["width"],)
        self._mean, self._std = (
            None if values is None else torch.tensor(values, dtype=torch.float32).to(device)
            for values in (description["mean"], description["std"])
        )

    def __call__(self, rows: np.ndarray) -> Tensor:
        batch = sent(rows, self.device)
        return (
            batch if self._mean is None or self._std is None else (batch - self._mean) / self._std
        )

    def batches(self, examples: Any) -> Iterator[Tensor]:
        """Yield the network's input for the vectors that a user gives to an exported model."""
        (width,) = self.shape
        if isinstance(examples, Tensor):
            examples = examples.float().numpy(force=True)
        columns = self.description["columns"]
        if columns and hasattr(examples, "columns"):
            frame = examples.rename(columns=str)  # a pandas DataFrame, whose order may be another
            if lacking := [name for name in columns if name not in frame.columns]:
                raise DataError(f"this model takes the columns {some(lacking)} too; add them.")
            examples = frame[columns]
        try:
            rows = as_float32(np.asarray(examples, np.float64))
        except (TypeError, ValueError) as error:
            raise DataError(f"this model takes rows of {width} numbers; {error}.") from None
        if not rows.size:
            return
        if rows.ndim > 2 or rows.shape[-1:] != self.shape:
            raise DataError(
                f"this model takes rows of {width} numbers, not the shape {rows.shape}."
            )
        rows = rows.reshape(-1, width)
        if problem := first_not_finite(rows):
            raise DataError(f"{problem}.")
        if columns:
            rows = rows.take(heading_order(columns), axis=1)
        step = rows_at_once(width)
        for start in range(0, len(rows), step):
            yield self(rows[start : start + step])


class Vectors(Inputs):
    """A split of vectors. They stay in the table that was read, so no split is a copy."""

    def __init__(self, rows: Rows, device: torch.device) -> None:
        self._table, self._positions = rows.table, rows.positions
        self.labels, self.device, self.shape = rows.labels, device, rows.table.shape[1:]
        self.inference_batch_size = min(rows_at_once(self.shape[0]), 4096)
        unscaled = {"width": self.shape[0], "columns": rows.columns, "mean": None, "std": None}
        self.scaling = Scaling(unscaled, device)

    def batches(
        self, plan: Iterable[Indices], rng: np.random.Generator | None = None, start: int = 0
    ) -> Iterator[Tensor]:
        for indices in islice(plan, start, None):
            heartbeat.beat()
            yield self.scaling(self._rows(indices))

    def example(self) -> Tensor:
        return torch.zeros(1, *self.shape, device=self.device)

    def content_of(self, indices: Indices) -> bytes:
        digest = hashlib.sha256(repr(self.describe()).encode())
        for rows in self._pieces(indices):
            digest.update(rows.data)
        return digest.digest()

    def describe(self) -> dict[str, Any]:
        return self.scaling.description

    def prepared_as(self, description: dict[str, Any]) -> Inputs:
        if description.get("width") != self.shape[0]:
            raise DataError(f"the other run did not train on vectors of {self.shape[0]} numbers.")
        other = copy(self)
        other.scaling = Scaling(description, self.device)
        return other

    def standardize_by(self, indices: Indices) -> int:
        """Scale every column by its mean and deviation in these rows. Return how many are constant.

        A constant column has no deviation to divide by, and is only shifted.
        """
        mean = sum(rows.sum(0, np.float64) for rows in self._pieces(indices)) / len(indices)
        squares = sum(np.square(rows - mean).sum(0) for rows in self._pieces(indices))
        std = np.sqrt(squares / len(indices))
        constant = std <= np.finfo(np.float32).eps * np.abs(mean) + np.finfo(np.float32).tiny
        scales = {"mean": np.asarray(mean).tolist(), "std": np.where(constant, 1, std).tolist()}
        self.scaling = Scaling(self.describe() | scales, self.device)
        return int(constant.sum())

    def _rows(self, indices: Indices) -> np.ndarray:
        return np.asarray(self._table[self._positions[indices]])

    def _pieces(self, indices: Indices) -> Iterator[np.ndarray]:
        step = rows_at_once(self.shape[0])
        for start in range(0, len(indices), step):
            heartbeat.beat()
            yield self._rows(indices[start : start + step])


def heading_order(columns: list[str]) -> list[int]:
    """Return the columns' positions, sorted by heading, so that a file's order changes no run."""
    positions = {name: position for position, name in enumerate(columns)}
    return [positions[name] for name in in_number_order(columns)]


def rows_at_once(width: int) -> int:
    """Return how many rows to work on at a time, so that no step copies a whole table."""
    return max(1, _NUMBERS_AT_ONCE // max(width, 1))


def as_float32(values: Any) -> np.ndarray:
    """Convert numbers. One that is too large becomes infinite, which the caller then reports."""
    with np.errstate(over="ignore"):
        return np.asarray(values, np.float32, order="C")


def first_not_finite(table: np.ndarray) -> str | None:
    """Say which is the first number of an array that is missing or infinite, if any is."""
    step = rows_at_once(table.shape[1])
    for start in range(0, len(table), step):
        if not (finite := np.isfinite(table[start : start + step])).all():
            row, column = np.argwhere(~finite)[0] + (start, 0)
            return (
                f"row {row}, column {column} (counting from 0) is {table[row, column]}; "
                "give a finite number there, or remove the row"
            )
    return None
