"""Which split the name of a folder, file or array stands for: `train`, `test` or `val`."""

import re
from collections.abc import Iterable
from typing import TypeVar

from stabgap.errors import DataError, some

T = TypeVar("T")

PLAIN_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
PLAIN_NAMES |= {"val": "val", "valid": "val", "validation": "val"}
_WORDS = PLAIN_NAMES | {"eval": "val", "evaluation": "val", "dev": "val"}
_FILLER = "(?:set|data|dataset|images?|imgs?|list|split)"
_SPLIT = re.compile(f"{_FILLER}?({'|'.join(_WORDS)}){_FILLER}?")


def split_in(name: str) -> str | None:
    """Return the split that a name such as `trainset`, `seg_test` or `Val2017` stands for."""
    splits = {_WORDS[found[1]] for word in _words(name) if (found := _SPLIT.fullmatch(word))}
    return splits.pop() if len(splits) == 1 else None


def other_words(name: str) -> tuple[str, ...]:
    """Return the words that a set's splits share. `toy_train` and `test_tube` share none."""
    return tuple(w for w in _words(name) if not (_SPLIT.fullmatch(w) or re.fullmatch(_FILLER, w)))


def by_split(names: Iterable[str], where: object) -> dict[str, str]:
    """Return the name of each split. A plain `train` wins over a `train_extra`."""
    found: dict[str, list[str]] = {}
    for name in names:
        if split := split_in(name):
            found.setdefault(split, []).append(name)
    chosen = {}
    for split, rivals in found.items():
        best = [name for name in rivals if name.lower().partition(".")[0] in PLAIN_NAMES] or rivals
        if len(best) > 1:
            raise DataError(f"in {where}, {some(best)} name one split; keep one.")
        chosen[split] = best[0]
    return chosen


def with_test(splits: dict[str, T]) -> dict[str, T]:
    """Let `val` serve as the test split where there is none."""
    if "test" in splits:
        return splits
    return {"test" if split == "val" else split: value for split, value in splits.items()}


def unlabelled(what: object) -> str:
    return f"Ignored {what}, which has no labels."


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
