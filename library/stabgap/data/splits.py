"""Which examples of a source a run trains on, and which it scores."""

import numpy as np

from stabgap import seeds
from stabgap.data.source import AnySplit, Indices, Source, first_of_each_class
from stabgap.errors import DataError
from stabgap.spec.schema import RunSpec


def splits_of(spec: RunSpec, source: Source[AnySplit]) -> dict[str, AnySplit]:
    """Return the test split, the validation split if there is one, and the training split.

    They come in that order, which is their precedence: an example that is in two belongs to the
    first.
    """
    config = spec.data
    train, test, validation = source.train, source.test, source.validation
    if test is None:
        train, test = _hold_out(train, config.test_fraction, config.split_seed, "test")
    train = _first_of_each(train, config.train_per_class)
    if config.validation:
        train, validation = _hold_out(train, config.validation, config.split_seed, "validation")
    splits = {"test": _first_of_each(test, config.test_per_class)}
    if validation is not None:
        splits["validation"] = _first_of_each(validation, config.test_per_class)
    if spec.evaluation.split not in splits:
        raise DataError("evaluation.split: this data has no validation split; set data.validation.")
    return splits | {"train": train}


def _first_of_each(split: AnySplit, most: int | None) -> AnySplit:
    return split.take(first_of_each_class(_groups(split), most))


def _groups(split: AnySplit) -> Indices:
    """Return a number for each class, or for each class of each domain."""
    if split.domains is None:
        return split.labels
    return split.labels.astype(np.int64) + (split.domains.astype(np.int64) << 32)


def _hold_out(split: AnySplit, share: float, seed: int, purpose: str) -> tuple[AnySplit, AnySplit]:
    """Hold out a share of each class. Both sides get an example of every class that has two."""
    held, groups = np.zeros(len(split.labels), bool), _groups(split)
    order = np.argsort(groups, kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        count = min(max(1, round(share * len(group))), len(group) - 1)
        # Keyed by the class alone, so that a domain's split does not depend on its number.
        rng = seeds.generator(seed, purpose, int(split.labels[group[0]]))
        held[rng.permutation(group)[:count]] = True
    if not held.any():
        raise DataError(f"every class has one example, so none can be held out for {purpose}.")
    return split.take(np.flatnonzero(~held)), split.take(np.flatnonzero(held))
