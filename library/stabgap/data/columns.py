"""Which column of a list or a Parquet file holds what."""

import re
from collections.abc import Collection, Sequence

from stabgap.errors import DataError, some

FILE = {"file", "filename", "filepath", "filepaths", "path", "image", "img", "fname", "id"}
FILE |= {"imageid", "imagename", "imagepath", "imagefile", "imgname", "imgpath", "idcode"}
LABEL = {"label", "labels", "class", "classname", "classid", "category", "target", "y"}
LABEL |= {"finelabel", "species", "breed", "diagnosis"}
SPLIT = {"split", "set", "subset", "partition", "dataset", "usage"}


def plain(name: str) -> str:
    """Without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def stated_column(names: Sequence[str], stated: str, setting: str, where: object) -> str:
    found = [name for name in names if name == stated]
    found = found or [name for name in names if plain(name) == plain(stated)]
    if len(found) != 1:
        raise DataError(
            f"{setting}: {where} has {len(found)} columns named {stated!r}; "
            f"name one of {some(names)}."
        )
    return found[0]


def label_column(
    names: Sequence[str], stated: str | None, where: object, *, needed: bool
) -> str | None:
    """Among the columns that hold nothing else. None if there is none, and none is `needed`."""
    if stated:
        if needed or plain(stated) in map(plain, names):
            return stated_column(names, stated, "data.label_column", where)
        return None
    found = known(names, {"label"}) or known(names, LABEL) or names
    if len(found) == 1:
        return found[0]
    if not needed and not known(names, LABEL):
        return None
    if not found:
        raise DataError(f"{where} has no column of labels; add one named label.")
    raise DataError(
        f"{where}: the labels could be in any of the columns {some(found)}; set "
        "data.label_column. A column for each class (one-hot or multi-label) is not read."
    )


def known(names: Sequence[str], usual: Collection[str]) -> list[str]:
    return [name for name in names if plain(name) in usual]


def ignored(names: Sequence[str], where: object) -> list[str]:
    return [f"Ignored columns of {where}: {some(names)}."] if names else []
