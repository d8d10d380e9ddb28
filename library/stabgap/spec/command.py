"""A spec that runs a lab's own program, and the placeholders in its arguments and files."""

import json
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from stabgap.errors import SpecError, suggest
from stabgap.spec.parse import Document
from stabgap.spec.schema import Evaluation, Label, Resources, RunSpec, Seed
from stabgap.spec.section import Section


def _within_folder(path: str) -> str:
    plain = PurePosixPath(path)
    if plain.is_absolute() or not plain.parts or ".." in plain.parts or "\0" in path:
        raise ValueError("should be a relative path without `..`")
    return str(plain)


def _as_in_any_spec(name: str) -> Any:
    return RunSpec.model_fields[name]


_Path = Annotated[str, AfterValidator(_within_folder)]


class CommandSpec(Section):
    """One variant with one seed, of a spec whose `command` trains in place of stabgap's loop."""

    name: Label | None = _as_in_any_spec("name")
    tags: list[Label] = _as_in_any_spec("tags")
    command: list[str] = Field(
        min_length=1,
        max_length=1000,
        description="The program and its arguments, which no shell reads. `{seed}` stands for the "
        "run's seed, and `{NAME}` for `arguments.NAME`.",
    )
    arguments: dict[str, Any] = Field(
        {},
        description="The placeholders' values, which variants and sweeps can set. A list fills an "
        "argument that is just its placeholder with one argument for each item.",
    )
    templates: list[_Path] = Field(
        [], description="Files of the stored folder whose placeholders are filled too."
    )
    links: list[_Path] = Field(
        ["data"],
        description="Paths in the data root that the command finds under the same names in its "
        "working folder.",
    )
    adapter: str | None = Field(None, description="As `--adapter` of `stabgap measure`.")
    evaluation: Evaluation
    seeds: list[Seed] = _as_in_any_spec("seeds")
    resources: Resources
    priority: int = _as_in_any_spec("priority")

    @property
    def seed(self) -> int:
        return self.seeds[0]


COMMAND_KEYS = tuple(key for key in CommandSpec.model_fields if key not in RunSpec.model_fields)
TRAINING_KEYS = tuple(key for key in RunSpec.model_fields if key not in CommandSpec.model_fields)
"""What a command stands in place of."""
_NAME = r"[A-Za-z_][\w.-]*"
_PLACEHOLDER = re.compile(rf"\{{(\{{{_NAME}\}})\}}|\{{({_NAME})\}}")
"""`{{name}}`, whose inner part is meant as it stands, or `{name}`."""


def is_command(spec: Mapping[str, Any]) -> bool:
    """Tell whether a run's spec, or a variant's settings, have a command."""
    return spec.get("command") is not None


def command_part(spec: Document) -> Document:
    """Return a run's stored spec without what its command has said of its data and method."""
    return {key: value for key, value in spec.items() if key not in TRAINING_KEYS}


def as_words(command: Any) -> list[str]:
    """Read `command` as people type it in YAML, where only some arguments have quotes."""
    if not isinstance(command, list):
        raise SpecError(
            "command",
            "no shell splits it, so give a list of arguments, as in [python, main.py, --lr, 0.1].",
        )
    words = []
    for place, word in enumerate(command, 1):
        if isinstance(word, dict) and list(word.values()) == [None]:  # {seed} without quotes
            words.append(f"{{{next(iter(word))}}}")
        elif type(word) in (str, int, float):
            words.append(str(word))
        else:
            raise SpecError("command", f"its item {place} is not read as text; put it in quotes.")
    return words


class Placeholders:
    """The values of one run's placeholders."""

    def __init__(self, spec: CommandSpec) -> None:
        self._spec, self._values = spec, spec.arguments | {"seed": spec.seed}
        self.used: set[str] = set()
        """The names that have been filled so far."""

    def command(self) -> list[str]:
        """Return the command's words, filled. An unknown placeholder is refused."""
        words: list[str] = []
        for word in self._spec.command:
            whole = _PLACEHOLDER.fullmatch(word)
            if whole and isinstance(items := self._values.get(name := _name(whole)), list):
                self.used.add(name)
                words += map(_as_text, items)
            else:
                words.append(_PLACEHOLDER.sub(self._required, word))
        return words

    def files(self, stored: Mapping[str, bytes]) -> dict[str, bytes]:
        """Return the stored files, with the templates filled. Other braces in them stay."""
        files = dict(stored)
        for name in self._spec.templates:
            if name not in stored:
                raise SpecError(
                    "templates", f"{name} is not a stored file; {suggest(name, stored)}"
                )
            filled = _PLACEHOLDER.sub(self._if_known, stored[name].decode(errors="surrogateescape"))
            files[name] = filled.encode(errors="surrogateescape")
        return files

    def _if_known(self, found: re.Match[str]) -> str:
        if (name := _name(found)) not in self._values:
            return found[0]
        self.used.add(name)
        return _as_text(self._values[name])

    def _required(self, found: re.Match[str]) -> str:
        if found[1]:
            return found[1]
        if (name := _name(found)) not in self._values:
            raise SpecError(
                "command",
                f"{found[0]} has no value; set or sweep arguments.{name}, or write {{{found[0]}}} "
                "for the braces themselves.",
            )
        return self._if_known(found)


def check_placeholders(spec: CommandSpec, stored: Mapping[str, bytes], seeds: int) -> None:
    """Refuse a value that would reach nothing, since its runs would only seem to differ."""
    placeholders = Placeholders(spec)
    placeholders.command()
    placeholders.files(stored)
    for name in spec.arguments:
        if name == "seed":
            raise SpecError("arguments.seed", "{seed} is the run's seed; list them in `seeds`.")
        if name not in placeholders.used:
            raise SpecError(
                f"arguments.{name}",
                f"nothing uses it; put {{{name}}} in the command, or in a file of `templates`.",
            )
    if seeds > 1 and "seed" not in placeholders.used:
        raise SpecError(
            "seeds",
            "each seed would repeat the same run; put {seed} in the command, or in a file of "
            "`templates`.",
        )


def _name(placeholder: re.Match[str]) -> str:
    """Respell a placeholder's name as a spec's keys are."""
    return (placeholder[2] or "").lower().replace("-", "_").removeprefix("arguments.")


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
