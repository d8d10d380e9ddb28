"""A user's numbers, labels and features, checked and put in the form that measuring takes."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stabgap.errors import DataError
from stabgap.measurement.observation import ByLayer, Labels, Layer

_LARGEST = 2**31 - 1
"""What the tables' integer columns hold."""


def whole_number(name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = -1
    if isinstance(value, bool) or not 0 <= number <= _LARGEST:
        raise DataError(f"{name} is {value!r}; give a whole number from 0 to {_LARGEST:,}.")
    return number


def labels_of(name: str, given: Any) -> Labels:
    if isinstance(given, Tensor):
        given = given.detach().cpu()
        given = given.double() if given.is_floating_point() else given
    try:
        labels = np.asarray(given)
    except (ValueError, TypeError):
        raise DataError(f"{name} must be a flat list of whole numbers.") from None
    if labels.ndim != 1:
        raise DataError(f"{name} have the shape {labels.shape}; give a flat list of whole numbers.")
    if labels.dtype.kind not in "iuf":
        raise DataError(f"{name} are of type {labels.dtype}; give whole numbers of up to 64 bits.")
    with np.errstate(invalid="ignore"):
        whole = labels.astype(np.int64)
    if len(odd := labels[whole != labels]):
        raise DataError(f"{name} hold {odd[0]}; give whole numbers of up to 64 bits.")
    return whole


def matrix_of(name: str, given: Any, rows: int) -> Tensor:
    """Floats with a row for each label. It may be the caller's own tensor."""
    try:
        # A copy, since torch takes no array that is read-only or runs backwards.
        matrix = given.detach() if isinstance(given, Tensor) else torch.from_numpy(np.array(given))
    except (ValueError, TypeError, RuntimeError):
        raise DataError(f"{name} must be a tensor or an array of numbers.") from None
    if matrix.is_complex() or matrix.layout != torch.strided:
        raise DataError(f"{name} must be dense and real; convert them.")
    if matrix.ndim != 2 or not matrix.shape[1]:
        raise DataError(f"{name} have the shape {tuple(matrix.shape)}; give a row for each image.")
    if len(matrix) != rows:
        raise DataError(
            f"{name} have {len(matrix)} rows, but there are {rows} labels; give one for each."
        )
    return matrix if matrix.dtype == torch.float64 else matrix.float()


def features_of(name: str, given: Any, rows: int, layers: Iterable[Layer]) -> ByLayer:
    """From the final features, or from a mapping by layer in which None is the final features."""
    by_layer = given if isinstance(given, Mapping) else {None: given}
    checked = {}
    for layer in layers:
        what = f"{name}'s features" + ("" if layer is None else f" at layer {layer}")
        if by_layer.get(layer) is None:
            form = "them" if layer is None else f"{{{layer}: features, None: final_features}}"
            raise DataError(
                f"{what} are missing, and a classifier or metric needs them; give {form}."
            )
        checked[layer] = matrix = matrix_of(what, by_layer[layer], rows).float()
        refuse_rows(what, ~matrix.isfinite())
    return checked


def refuse_rows(what: str, bad: Tensor) -> None:
    if bad.any():
        row = int(bad.any(1).nonzero()[0])
        raise DataError(f"{what} hold NaN or infinity, first in row {row}; has training diverged?")
