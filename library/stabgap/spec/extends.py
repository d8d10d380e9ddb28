"""`extends`: a spec that starts from a recipe or another file, written out in full.

It is written out before it is stored, so a later change of the recipe cannot change an experiment.
"""

from pathlib import Path
from typing import Any

from stabgap.errors import SpecError, suggest
from stabgap.recipes import recipes
from stabgap.spec.keys import (
    FlatSpec,
    as_mapping,
    flatten,
    nest,
    overridden,
    tidy_keys,
    without_tuning,
)
from stabgap.spec.parse import Document, SpecLike, file_of, read
from stabgap.spec.schema import SECTIONS

MAX_CHAIN = 8


def load(spec: SpecLike) -> Document:
    """Read a spec on the user's own machine, together with whatever it extends."""
    file = file_of(spec)
    return written_out(read(spec), file.parent if file else Path())


def written_out(document: Document, folder: Path | None = None, depth: int = 0) -> Document:
    """Return the spec laid over the one that it extends, or unchanged if it extends none.

    Args:
        document: The spec.
        folder: Where a relative file name starts. With None only recipes can be extended, since
            a service must not read its own files for a caller.
        depth: How many specs already lead to this one.
    """
    changes = tidy_keys(document, "")
    if "extends" not in changes:
        return document
    name = changes.pop("extends")
    if not isinstance(name, str):
        raise SpecError("extends", "give one recipe's name, or one file's path.")
    if depth == MAX_CHAIN:
        raise SpecError(
            "extends", f"more than {MAX_CHAIN} specs extend one another; is {name} in a circle?"
        )
    if name in recipes():
        base = read(recipes()[name].text)
    elif Path(name).suffix.lower() not in (".yaml", ".yml", ".json"):
        raise SpecError("extends", f"no recipe is named {name!r}; {suggest(name, recipes())}")
    elif folder is None:
        raise SpecError(
            "extends",
            "a service cannot read your files; extend a recipe, or submit this spec with the "
            "command line or Client.",
        )
    else:
        file = folder / Path(name).expanduser()
        try:
            base, folder = read(file), file.parent
        except SpecError as error:
            raise SpecError("extends", f"in {name}, {error}") from None
    return _laid_over(written_out(base, folder, depth + 1), changes)


def _laid_over(base: Document, changes: Document) -> Document:
    (base, base_tuning), (stated, tuning) = without_tuning(base), without_tuning(changes)
    base_variants = as_mapping(base.pop("variants", None), "variants")
    variants = as_mapping(stated.pop("variants", None), "variants")
    sweep = _merged_sweep(base, stated, "sweep")
    settings = overridden(flatten(base), stated)

    if "variants" in changes and not variants:
        base_variants = {}
    elif variants and not base_variants:  # its one variant stays, to be compared with
        base_variants = {"default": {}}
    if "tuning" in changes and not tuning:
        base_tuning = {}
    rest = {
        "variants": _merged_variants(base_variants, variants, settings),
        "sweep": sweep,
        "tuning": base_tuning | tuning,
    }
    return nest(settings) | {key: value for key, value in rest.items() if value}


def _merged_sweep(base: Document, stated: Document, field: str) -> Document:
    """Take the sweep out of both mappings, and return the second's keys over the first's."""
    earlier = tidy_keys(as_mapping(base.pop("sweep", None), field), field)
    if "sweep" not in stated:
        return earlier
    later = tidy_keys(as_mapping(stated.pop("sweep"), field), field)
    return earlier | later if later else {}


def _merged_variants(base: Document, stated: Document, settings: FlatSpec) -> Document:
    variants = dict(base)
    for name, body in stated.items():
        if body is False and name not in base:
            raise SpecError(
                f"variants.{name}", f"there is no such variant to leave out; {suggest(name, base)}"
            )
        if body is False:
            del variants[name]
        elif name in base:
            variants[name] = _merged_variant(base[name], body, settings, f"variants.{name}")
        else:
            variants[name] = body
    if base and not variants:
        raise SpecError("variants", "every variant is left out; keep one, or add your own.")
    return variants


def _merged_variant(first: Any, second: Any, settings: FlatSpec, field: str) -> Document:
    """Return one body that does to `settings` what the two bodies do in turn."""
    first, second = (tidy_keys(as_mapping(body, field), field) for body in (first, second))
    sweep = _merged_sweep(first, second, f"{field}.sweep")
    wanted = overridden(overridden(settings, first), second)
    # Emptying a section and stating what is left of it also covers the keys that were dropped.
    emptied = {key.partition(".")[0] for key in settings.keys() - wanted.keys()}
    body: Document = {section: {} for section in SECTIONS if section in emptied}
    for key, value in wanted.items():
        if key.partition(".")[0] in emptied or key not in settings or settings[key] != value:
            body[key] = value
    return body | {"sweep": sweep} if sweep else body
