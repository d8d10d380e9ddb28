"""What only the decoded images show: test images that were trained on, and blank or dim ones."""

from typing import NamedTuple

import numpy as np

from stabgap.data.decode import BLACK, DIM, SET_SCALE
from stabgap.data.loading import Loaded
from stabgap.errors import DataError
from stabgap.spec.sections import RunSpec


class Facts(NamedTuple):
    """A hash and `decode.levels` of each image that a run uses."""

    digests: np.ndarray
    levels: np.ndarray

    @classmethod
    def of(cls, loaded: Loaded, used: np.ndarray) -> "Facts":
        return cls(loaded.digests[used], loaded.levels[used])


def review(spec: RunSpec, train: Facts, test: Facts) -> list[str]:
    """Notes for the log and the report. Refuses images whose scale lost them."""
    _refuse_two_scales(np.concatenate([train.levels, test.levels]))
    scored = spec.evaluation.split
    # Only the readers of a user's own files have this setting.
    adjustable = getattr(spec.data, "pixel_max", 0) is None
    return [
        *_leaked(train, test, scored),
        *_faint(train.levels, "training", adjustable),
        *_faint(test.levels, scored, adjustable),
    ]


def _leaked(train: Facts, test: Facts, scored: str) -> list[str]:
    trained = set(train.digests.tolist())
    count = sum(digest in trained for digest in test.digests.tolist())
    note = f"{count} of {len(test.digests)} {scored} images are also training images."
    return [note] if count else []


def _refuse_two_scales(levels: np.ndarray) -> None:
    _, brightest, white = levels.T
    ones, wide = (np.sum((white == scale) & (brightest > 0)) for scale in (1, 255))
    if ones and wide:
        raise DataError(
            f"of the files that state no bit depth, {ones} lie in 0 to 1 and {wide} go above it, "
            f"so they have no one scale; {SET_SCALE}."
        )


def _faint(levels: np.ndarray, role: str, adjustable: bool) -> list[str]:
    darkest, brightest, white = levels.T
    top = brightest.argmax()
    stored = white[top] or 255
    reach = f"values reach {brightest[top] * stored / 255:.5g} of {stored:g}"
    lost = (brightest > 0) & (brightest < BLACK) & (white > 0)
    if adjustable and lost.mean() > 0.5:
        raise DataError(
            f"{lost.sum()} of {len(lost)} {role} images come out black, and the split's {reach}; "
            f"{SET_SCALE}."
        )
    notes = []
    if blank := np.sum((brightest < 0.5) | (darkest > 254.5)):
        notes.append(f"{blank} of {len(levels)} {role} images are blank: all black or all white.")
    if 0 < brightest[top] < DIM:
        fix = f" If that is not meant, {SET_SCALE}." if adjustable else ""
        notes.append(f"The {role} images are very dark: their {reach}.{fix}")
    return notes
