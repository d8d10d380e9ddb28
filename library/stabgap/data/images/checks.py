"""What only the decoded images show: a wrong scale, and blank images."""

import numpy as np

from stabgap.data.images.decoding import BLACK, DIM, SET_SCALE
from stabgap.errors import DataError
from stabgap.spec.schema import DataConfig, RunSpec


def check_images(spec: RunSpec, train: np.ndarray, scored: np.ndarray) -> list[str]:
    """Refuse images that were read on a wrong scale, and return notes for the log and the report.

    Args:
        spec: The run.
        train: The `cached.FACTS` of each image that it trains on.
        scored: Those of each image that it is scored on.
    """
    _refuse_two_scales(np.concatenate([train["levels"], scored["levels"]]))
    notes = _check_brightness(spec.data, train["levels"], "training")
    return notes + _check_brightness(spec.data, scored["levels"], spec.evaluation.split)


def _refuse_two_scales(levels: np.ndarray) -> None:
    _, brightest, white = levels.T
    ones, wide = (np.sum((white == scale) & (brightest > 0)) for scale in (1, 255))
    if ones and wide:
        raise DataError(
            f"of the files that state no bit depth, {ones} lie in 0 to 1 and {wide} go above it, "
            f"so they have no one scale; {SET_SCALE}."
        )


def _check_brightness(config: DataConfig, levels: np.ndarray, role: str) -> list[str]:
    # Only the readers of a user's own files have this setting.
    adjustable = getattr(config, "pixel_max", 0) is None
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
    # A 12-bit camera's values in 16-bit files would be left with 16 shades of near black.
    deep = brightest[white > 255]
    if adjustable and not config.legacy_reading and 0 < deep.max(initial=0) < DIM:
        depth = white[white > 255][deep.argmax()]
        raise DataError(
            f"the {role} images of over 8 bits would come out nearly black, since their values "
            f"reach only {deep.max() * depth / 255:.0f} of {depth:g}; {SET_SCALE}."
        )
    notes = []
    if blank := np.sum((brightest < 0.5) | (darkest > 254.5)):
        notes.append(f"{blank} of {len(levels)} {role} images are blank: all black or all white.")
    if 0 < brightest[top] < DIM:
        fix = f" If that is not meant, {SET_SCALE}." if adjustable else ""
        notes.append(f"The {role} images are very dark: their {reach}.{fix}")
    return notes
