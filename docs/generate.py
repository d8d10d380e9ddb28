"""Rewrite the manual's tables of options, settings, spec fields and baselines from the code.

A page marks the place for one with `<!-- generated: NAME -->` and `<!-- end -->`.
Run `python docs/generate.py` after changing any of them.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

import stabgap.resolve.catalog  # noqa: F401
from stabgap import registry
from stabgap.recipes.tables import PublishedTable, checked_against, published_tables, with_deviation
from stabgap.spec.keys import KIND_OF
from stabgap.spec.schema import SECTIONS, RunSpec
from stabgap_api.cli.main import app
from stabgap_service.results.measures import MEASURES
from stabgap_service.settings import Settings

_REGION = re.compile(r"(<!-- generated: ([^\n]+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def regenerated(page: str) -> str:
    """Return a page's text with every marked region as the code gives it."""
    return _REGION.sub(lambda found: f"{found[1]}\n{_region(found[2])}\n{found[3]}", page)


def _region(name: str) -> str:
    if name == "options":
        rows = _options(typer.main.get_command(app))
        return _table(["Command", "Option", "Default", "Meaning"], rows)
    if name == "settings":
        fields = {f"STABGAP_{key.upper()}": field for key, field in Settings.model_fields.items()}
        return _table(["Variable", "Default", "Meaning"], _fields(fields, unset="unset"))
    if name == "checked":
        methods = [entry.name for entry in registry.entries("method") if entry.file is None]
        rows = ([f"`{method}`", checked_against(method)] for method in methods)
        return _table(["Method", "Checked against"], rows)
    if name == "published":
        return "\n".join(_published(*named) for named in published_tables().items())
    section = name.removeprefix("fields: ")
    if section == "top":
        fields = {key: field for key, field in RunSpec.model_fields.items() if key not in SECTIONS}
    else:
        fields = {
            f"{section}.{key}": field for key, field in SECTIONS[section].model_fields.items()
        }
    rows = [*_fields(fields, unset="`null`"), *_component_options(section)]
    return _table(["Field", "Default", "Meaning"], rows)


def _published(name: str, table: PublishedTable) -> str:
    standing = table.standing()
    status = f"{standing}." if standing else "**Not reproduced.**"
    rows = [
        [
            f"`{variant}`",
            MEASURES[cell.measure].heading,
            with_deviation(cell.mean, cell.std),
            with_deviation(cell.ours, cell.ours_std),
            str(cell.seeds or ""),
            f"{cell.verdict(cell.ours)}. {cell.note}" if cell.note else cell.verdict(cell.ours),
        ]
        for variant, cell in table.cells.items()
    ]
    headings = ["Cell", "Measure", "Published", "Ours", "Seeds", "Verdict"]
    shown = len(headings) if standing else 3
    cells = _table(headings[:shown], (row[:shown] for row in rows))
    source = table.source.rstrip(".")
    return f"### {name}\n\n{table.title.rstrip('.')}. Source: {source}. {status}\n\n{cells}"


def _component_options(section: str) -> Iterator[list[str]]:
    """Yield the options of the built-in data sets, scenarios or backbones, with who has each."""
    if section not in ("data", "scenario", "model"):  # the page on methods lists theirs
        return
    users = defaultdict(list)
    for entry in registry.entries(KIND_OF[section]):
        options = {
            f"{section}.{key}": field
            for key, field in entry.component.Config.model_fields.items()
            if key not in SECTIONS[section].model_fields and entry.file is None
        }
        for row in _fields(options, unset="`null`"):
            users[tuple(row)].append(f"`{entry.name}`")
    for (name, default, meaning), names in users.items():
        yield [name, default, f"For {', '.join(names)}. {meaning}"]


def _table(headings: list[str], rows: Iterable[list[str]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in [headings, *rows]]
    rule = "|" + "---|" * len(headings)
    return "\n".join([f"| {lines[0]} |", rule, *(f"| {line} |" for line in lines[1:]), ""])


def _fields(fields: Mapping[str, FieldInfo], unset: str) -> Iterator[list[str]]:
    for name, field in fields.items():
        if field.is_required():
            default = "required"
        else:
            default = (
                unset if field.default is None or field.default == "" else _code(field.default)
            )
        meaning = _meaning(field.description, _literals(field.annotation))
        yield [f"`{name}`", default, meaning]


def _literals(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [word for inner in get_args(annotation) for word in _literals(inner)]


def _options(group: Any, prefix: str = "") -> Iterator[list[str]]:
    for name, command in group.commands.items():
        title = f"`{prefix}{name}`"
        for option in command.params:
            if option.param_type_name != "option" or option.hidden or "--json" in option.opts:
                continue
            flags = ", ".join(f"`{flag}`" for flag in [*option.opts, *option.secondary_opts])
            is_unset = option.default is None or option.default is False
            meaning = _meaning(option.help, _literals(option.type_descriptor.annotation))
            yield [title, flags, "" if is_unset else _code(option.default), meaning]
            title = ""
        if hasattr(command, "commands"):
            yield from _options(command, f"{prefix}{name} ")


def _meaning(description: str | None, choices: list[Any]) -> str:
    listed = ", ".join(map(_code, choices))
    if all(str(choice) in (description or "").lower() for choice in choices):
        listed = ""
    words = (description or "").split()
    return " ".join([*words, f"Takes {listed}."] if listed else words)


def _code(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return f"`{value if isinstance(value, str | Path) else json.dumps(value)}`"


if __name__ == "__main__":
    for file in Path(__file__).parent.glob("*.md"):
        file.write_text(regenerated(file.read_text()))
