"""A group of options, read as people type it, and the check that names a bad one in plain words."""

import reprlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from stabgap.errors import SpecError, suggest


class Section(BaseModel):
    """A group of options. It is frozen, and refuses unknown keys."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
    )

    @field_validator("*", mode="wrap")
    @classmethod
    def _as_people_type(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            result = handler(value)
        except ValidationError as error:
            for spelling in _spellings(value, error):
                with suppress(ValidationError):
                    result = handler(spelling)
                    break
            else:
                raise error from None
        if _holds_bool(value) and not _holds_bool(result):
            raise ValueError("should be a number, not true or false")
        return result


def _spellings(value: Any, error: ValidationError) -> list[Any]:
    """Return what else a refused value may mean: `crop_flip` for `Crop-Flip`, or a list of one."""
    if isinstance(value, list):
        return [[as_word(item) for item in value]]
    if error.errors()[0]["type"] != "list_type":
        return [as_word(value)]
    return [[]] if value is None else [[value], [as_word(value)]]


def _holds_bool(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(item, bool) for item in items)


def as_word(value: Any) -> Any:
    """Spell a word as the schema does, and leave any other value alone."""
    is_word = isinstance(value, str) and value.strip()[:1].isalpha()
    return value.strip().lower().replace("-", "_") if is_word else value


S = TypeVar("S", bound=Section)


def build(model: type[S], values: Mapping[str, Any], prefix: str = "") -> S:
    """Validate one flat section, naming each bad field by its dotted key."""
    # Keys arrive in lower case, and a plug-in may call an option `T`. The first spelling wins.
    spelt = {name.lower(): name for name in model.model_fields}
    values = {spelt.get(key, key): value for key, value in reversed(list(values.items()))}
    try:
        return model.model_validate(values)
    except ValidationError as invalid:
        rules: dict[str, list[str]] = {}
        for error in invalid.errors():
            rule = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
            rules.setdefault(str(error["loc"][0]) if error["loc"] else "", []).append(rule)
    problems = []
    for name, broken in rules.items():
        rule = ", or ".join(dict.fromkeys(broken))
        if not name:
            message = rule
        elif name not in model.model_fields:
            message = f"unknown key; {suggest(name, model.model_fields)}"
        elif name not in values:
            message = "this key is required; add it."
        elif values[name] is None:
            message = "this key has no value; give one, or remove the key for its default."
        else:
            message = f"{reprlib.repr(values[name])} is not allowed: {rule[0].lower()}{rule[1:]}."
        problems.append((f"{prefix}.{name}".strip("."), message))
    raise SpecError(*problems[0], *problems[1:])
