"""Bytes or text to a plain document, however an editor saved it."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from stabgap.errors import SpecError

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_VALUES = 200_000
"""Counted with YAML aliases expanded, since a few of them can stand for billions of values."""

_LAYOUT = re.compile(r"(?m)^[- \xa0]*([\w.]+:[ \xa0]+)?")

Document = dict[str, Any]
SpecLike = Mapping[str, Any] | str | bytes | Path


class _Loader(yaml.SafeLoader):
    """YAML 1.2 scalars: `1e-3` is a number, while `no` and a date stay text.

    So do `007` and `2024_01`, which may be names; a numeric field still reads them as numbers.
    ruamel.yaml would turn those and dates into numbers and objects, and so rename things.
    """

    yaml_implicit_resolvers = {}  # noqa: RUF012

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        # Checked as written, since merging rewrites the pairs.
        node = super().compose_mapping_node(anchor)
        keys = [(key.value, f" on line {key.start_mark.line + 1}") for key, _ in node.value]
        for key, where in keys:
            if not isinstance(key, str):
                raise SpecError("", f"a key{where} is a list or mapping; use a plain word.")
        _refuse_repeats(pair for pair in keys if pair[0] != "<<")
        return node

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        # Merges of merges would otherwise multiply the pairs at every level.
        node.value = list({key.value: (key, value) for key, value in node.value}.values())


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*|[1-9][0-9]{0,2}(_[0-9]{3})+)",
    "float": r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*|(?=[eE])))([eE][-+]?[0-9]+)?|[-+]?\.(?i:inf|nan)",
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^({_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value))


def file_of(spec: SpecLike) -> Path | None:
    """Return the spec's file, if it is given as a path and not as content."""
    if isinstance(spec, str) and re.fullmatch(r"[^\n{]+\.(ya?ml|json)", spec) and ": " not in spec:
        spec = Path(spec)
    return spec.expanduser() if isinstance(spec, Path) else None


def read(spec: SpecLike) -> Document:
    """Read a spec that is given as a mapping, as JSON or YAML content, or as a path."""
    if path := file_of(spec):
        try:
            with path.open("rb") as file:
                spec = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise SpecError("", f"cannot read the spec {path}: {error.strerror}.") from None
    if isinstance(spec, str | bytes) and len(spec) > MAX_BYTES:
        raise SpecError("", f"a spec may be at most {MAX_BYTES:,} bytes; shorten it.")
    if isinstance(spec, bytes):
        spec = _decode(spec)
    document = parse_value(spec) if isinstance(spec, str) else _plain(spec, "", 0, [MAX_VALUES])
    if not isinstance(document, dict):
        raise SpecError(
            "", "a spec is a mapping of keys to values; the shortest is `data: digits`."
        )
    return document


def parse_value(text: str) -> Any:
    text = text.lstrip("\ufeff")
    try:
        try:
            # JSON first: YAML refuses the tabs and surrogate pairs that JSON allows.
            value = json.loads(text, object_pairs_hook=_json_object)
        except json.JSONDecodeError:
            # Text copied from a web page or a PDF has no-break spaces where YAML needs plain ones.
            text = _LAYOUT.sub(lambda found: found[0].replace("\xa0", " "), text)
            _refuse_deep(text)
            value = yaml.load(text, _Loader)
    except RecursionError:
        raise _too_deep("") from None
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = _fix_for(str(error.problem), text)
        raise SpecError("", f"not valid JSON or YAML{line}: {error.problem}; {fix}.") from None
    except (yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise SpecError("", f"not valid JSON or YAML: {str(error)[:200]}") from None
    return _plain(value, "", 0, [MAX_VALUES])


def _fix_for(problem: str, text: str) -> str:
    if "'\\t'" in problem:
        return "indent with spaces"
    if "'`'" in problem:
        return "remove the ``` lines"
    if re.search(r"(?m)^[ \t]*//", text):
        return "start comments with # and not //"
    return "mend the syntax there"


def _decode(raw: bytes) -> str:
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise SpecError("", f"line {line} is not UTF-8 or UTF-16; save it as UTF-8.") from None


def _refuse_deep(text: str) -> None:
    """PyYAML slows quadratically with depth, so stop before it gets there."""
    depth = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _too_deep("")


def _too_deep(field: str) -> SpecError:
    return SpecError(field, f"a spec may nest at most {MAX_DEPTH} levels; flatten it.")


def _json_object(pairs: list[tuple[str, Any]]) -> Document:
    _refuse_repeats((key, "") for key, _ in pairs)
    return dict(pairs)


def _refuse_repeats(keys: Iterable[tuple[str, str]]) -> None:
    seen = set()
    for key, where in keys:
        if key in seen:
            raise SpecError(_text(key, ""), f"this key is repeated{where}; keep one.")
        seen.add(key)


def _plain(value: Any, field: str, depth: int, budget: list[int]) -> Any:
    """Copy a value, allowing only what JSON and both databases can hold."""
    budget[0] -= 1 + (len(value) // 16 if isinstance(value, str) else 0)
    if budget[0] < 0:
        raise SpecError("", f"a spec may hold at most {MAX_VALUES:,} values, aliases expanded.")
    if depth > MAX_DEPTH:
        raise _too_deep(field)
    if isinstance(value, Mapping):
        named = ((_text(str(key), field), item) for key, item in value.items())
        return {k: _plain(v, f"{field}.{k}".lstrip("."), depth + 1, budget) for k, v in named}
    if isinstance(value, list | tuple | range):
        return [_plain(item, field, depth + 1, budget) for item in value]
    if isinstance(value, str | Path):
        return _text(str(value), field)
    if isinstance(value, float) and not math.isfinite(value):
        raise SpecError(field, f"{value} is not a finite number; give an ordinary one.")
    if value is None or isinstance(value, bool | int | float):
        return value
    if hasattr(value, "tolist"):  # NumPy, from a notebook
        return _plain(value.tolist(), field, depth + 1, budget)
    raise SpecError(field, f"a {type(value).__name__} has no place in a spec; use plain values.")


def _text(text: str, field: str) -> str:
    if re.search("[\0\ud800-\udfff]", text):
        raise SpecError(field, "text may not hold NUL or a broken character; remove it.")
    return text
