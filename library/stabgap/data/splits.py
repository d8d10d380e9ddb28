"""Which images of a source a run trains on, and which it scores."""

import numpy as np

from stabgap import seeds
from stabgap.data.source import Indices, Source, Split, first_of_each_class
from stabgap.errors import DataError
from stabgap.spec.sections import RunSpec


def splits_of(spec: RunSpec, source: Source) -> tuple[Split, Split]:
    config = spec.data
    train, test, validation = source.train, source.test, source.validation
    if test is None:
        train, test = _hold_out(train, config.test_fraction, config.split_seed, "test")
    train = train.take(first_of_each_class(_groups(train), config.train_per_class))
    if config.validation:
        train, validation = _hold_out(train, config.validation, config.split_seed, "validation")
    scored = test if spec.evaluation.split == "test" else validation
    if scored is None:
        raise DataError("evaluation.split: this data has no validation split; set data.validation.")
    return train, scored.take(first_of_each_class(_groups(scored), config.test_per_class))


def _groups(split: Split) -> Indices:
    """A number for each class, or for each class of each domain."""
    if split.domains is None:
        return split.labels
    return split.labels.astype(np.int64) + (split.domains.astype(np.int64) << 32)


def _hold_out(split: Split, share: float, seed: int, purpose: str) -> tuple[Split, Split]:
    """Stratified. Each side gets an image of every class that has two."""
    held, groups = np.zeros(len(split.labels), bool), _groups(split)
    order = np.argsort(groups, kind="stable")
    for own in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        count = min(max(1, round(share * len(own))), len(own) - 1)
        # Keyed by the class alone, so that a domain's split does not depend on its number.
        rng = seeds.generator(seed, purpose, int(split.labels[own[0]]))
        held[rng.permutation(own)[:count]] = True
    if not held.any():
        raise DataError(f"every class has one image, so none can be held out for {purpose}.")
    return split.take(np.flatnonzero(~held)), split.take(np.flatnonzero(held))
