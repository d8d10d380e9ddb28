"""Means, spreads and paired differences over seeds. Missing values are left out, and counted."""

import math
from collections.abc import Iterable, Mapping
from statistics import fmean

from stabgap.events import Row

CONFIDENCE = 0.95


def spread(values: Iterable[float | None]) -> Row:
    """The mean, the sample standard deviation, and how many values there were."""
    known = [value for value in values if value is not None]
    mean = fmean(known) if known else None
    squares = math.fsum((value - (mean or 0)) ** 2 for value in known)
    std = math.sqrt(squares / (len(known) - 1)) if len(known) > 1 else None
    return {"mean": mean, "std": std, "n": len(known)}


def paired(first: Mapping[int, float | None], second: Mapping[int, float | None]) -> Row:
    """first − second over the seeds that both have, with Student's t interval."""
    pairs = ((value, second.get(seed)) for seed, value in first.items())
    found = spread(a - b for a, b in pairs if a is not None and b is not None)
    if found["std"] is None:
        return {"mean": found["mean"], "low": None, "high": None, "n": found["n"]}
    from scipy.special import stdtrit  # slow to import

    reach = float(stdtrit(found["n"] - 1, (1 + CONFIDENCE) / 2)) * found["std"] / found["n"] ** 0.5
    return {
        "mean": found["mean"],
        "low": found["mean"] - reach,
        "high": found["mean"] + reach,
        "n": found["n"],
    }
