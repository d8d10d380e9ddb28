"""Keyed randomness: every draw is a function of the seed and of what it is for.

With no running stream, evaluating cannot disturb training and a resume has no state to restore.
"""

import hashlib

import numpy as np


def key(seed: int, *purpose: int | str) -> int:
    """Return a 63-bit seed that depends on the run's seed and on `purpose` alone."""
    digest = hashlib.sha256("/".join(map(str, (seed, *purpose))).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def generator(seed: int, *purpose: int | str) -> np.random.Generator:
    return np.random.default_rng(key(seed, *purpose))
