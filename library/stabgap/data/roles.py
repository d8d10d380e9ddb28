"""Which split the name of a folder, file or array stands for: `train`, `test` or `val`."""

import re
from collections.abc import Iterable
from typing import TypeVar

from stabgap.errors import DataError, some

T = TypeVar("T")

ROLES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
ROLES |= {"val": "val", "valid": "val", "validation": "val"}
_WORDS = ROLES | {"eval": "val", "evaluation": "val", "dev": "val"}
_FILLER = "(?:set|data|dataset|images?|imgs?|list|split)"
_SPLIT = re.compile(f"{_FILLER}?({'|'.join(_WORDS)}){_FILLER}?")


def role_in(name: str) -> str | None:
    """Of a name such as `trainset`, `seg_test` or `Val2017`."""
    roles = {_WORDS[found[1]] for word in _words(name) if (found := _SPLIT.fullmatch(word))}
    return roles.pop() if len(roles) == 1 else None


def beside_role(name: str) -> tuple[str, ...]:
    """The name's other words. One set's splits share them; `toy_train` and `test_tube` do not."""
    return tuple(w for w in _words(name) if not (_SPLIT.fullmatch(w) or re.fullmatch(_FILLER, w)))


def by_role(names: Iterable[str], where: object) -> dict[str, str]:
    """The name of each split. A plain `train` wins over a `train_extra`."""
    found: dict[str, list[str]] = {}
    for name in names:
        if role := role_in(name):
            found.setdefault(role, []).append(name)
    chosen = {}
    for role, own in found.items():
        best = [name for name in own if name.lower().partition(".")[0] in ROLES] or own
        if len(best) > 1:
            raise DataError(f"in {where}, {some(best)} name one split; keep one.")
        chosen[role] = best[0]
    return chosen


def with_test(splits: dict[str, T]) -> dict[str, T]:
    """Where there is no test split, `val` serves as it."""
    if "test" in splits:
        return splits
    return {"test" if role == "val" else role: split for role, split in splits.items()}


def unlabelled(what: object) -> str:
    return f"Ignored {what}, which has no labels."


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
