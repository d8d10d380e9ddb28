"""The base of every group of options, and its errors in plain words."""

import reprlib
from collections.abc import Mapping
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
            try:
                result = handler(_respelt(value, error))
            except ValidationError:
                raise error from None
        if isinstance(value, bool) and not isinstance(result, bool):
            raise ValueError("should be a number, not true or false")
        return result


def _respelt(value: Any, error: ValidationError) -> Any:
    """`Crop-Flip` for `crop_flip`, and one value for a list of one."""
    if isinstance(value, list):
        return [_word(item) for item in value]
    return [_word(value)] if error.errors()[0]["type"] == "list_type" else _word(value)


def _word(value: Any) -> Any:
    is_word = isinstance(value, str) and value[:1].isalpha()
    return value.strip().lower().replace("-", "_") if is_word else value


S = TypeVar("S", bound=Section)


def build(model: type[S], values: Mapping[str, Any], prefix: str = "") -> S:
    """Validate one flat section, naming each bad field by its dotted key."""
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
        else:
            message = f"{reprlib.repr(values[name])} is not allowed: {rule[0].lower()}{rule[1:]}."
        problems.append((f"{prefix}.{name}".strip("."), message))
    raise SpecError(*problems[0], *problems[1:])
