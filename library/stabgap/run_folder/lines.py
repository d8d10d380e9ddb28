"""A folder's events, each checked against its type. They may come from anywhere."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cache, partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, create_model
from pydantic_core import to_json
from typing_extensions import TypedDict

from stabgap import events, rows
from stabgap.errors import suggest
from stabgap.run_folder.header import EVENTS, FolderError, Time, first_problem

MAX_EVENT_BYTES = 256 << 20
MAX_LINE_BYTES = 64 << 20
MAX_TASK = 100_000
MAX_TEXT_BYTES = 1000
"""Of a name in a row. Names are keys, and PostgreSQL bounds the size of a key."""
FILE_NAME = re.compile(r"\w[\w.-]{0,150}-([0-9a-f]{16})\.safetensors", re.ASCII)
"""Weights and checkpoints lie beside the header, named by the start of their SHA-256."""


class ClassesData(TypedDict):
    classes: list[rows.ClassRow]


_KINDS: tuple[events.Kind, ...] = (
    *("started", "evaluation", "losses", "stage", "analysis", "artifact", "log"),
    *("trained", "finished", "failed"),
)
DATA: dict[str, type] = {"classes": ClassesData, **{kind: events.DATA[kind] for kind in _KINDS}}
_LARGE = ("parameters", "bytes")
"""The whole numbers that SQL holds in 64 bits."""
_SHARES = ("acc", "acc_pooled", "acc_task_aware")


@dataclass(frozen=True)
class Line:
    number: int
    end: int
    """The offset of the byte after it."""
    time: datetime
    kind: str
    data: dict[str, Any]


class _Envelope(BaseModel):
    kind: str


def encode(time: datetime, kind: str, data: Mapping[str, Any]) -> bytes:
    """JSON has no NaN, so it becomes null, as in SQL."""
    return to_json({"time": time, "kind": kind, "data": data}, inf_nan_mode="null") + b"\n"


def lines(folder: Path) -> Iterator[Line]:
    """A last line without its newline was torn by a kill, or is still being written."""
    try:
        with (folder / EVENTS).open("rb") as file:
            end, limited = 0, iter(partial(file.readline, MAX_LINE_BYTES + 1), b"")
            for number, text in enumerate(limited, 1):
                if len(text) > MAX_LINE_BYTES:
                    raise refusal(number, f"it passes the limit of {MAX_LINE_BYTES >> 20} MiB")
                if not text.endswith(b"\n"):
                    return
                end += len(text)
                yield Line(number, end, *_parse(number, text))
    except OSError as error:
        raise FolderError(f"cannot read {EVENTS}: {error.strerror}.") from None


def refusal(number: int, problem: str) -> FolderError:
    return FolderError(
        f"line {number} of {EVENTS} is not valid: {problem.rstrip('.')}. Copy the folder again, "
        "or remove that line and those after it."
    )


def check_values(line: Line) -> None:
    """What the types leave open, so that SQLite and PostgreSQL accept the same folders."""
    if line.kind in ("log", "failed"):  # messages are made fit as they are stored
        return
    tables = {name: own for name, own in line.data.items() if isinstance(own, list)}
    tables.pop("data_notes", None)  # these are messages too
    for name, own in ({"data": [line.data]} | tables).items():
        for row in own:
            for key, value in row.items():
                if value is not None and (rule := _broken_rule(key, value)):
                    raise refusal(line.number, f"{name}.{key} is {value!r:.80}, but {rule}")


def _broken_rule(key: str, value: Any) -> str | None:
    if isinstance(value, float):
        if key in _SHARES and not 0 <= value <= 1:
            return "an accuracy is from 0 to 1"
        return None if abs(value) < 1e100 else "a number must be under 1e100"
    if isinstance(value, int):
        if key == "reference_run_id":
            return "a folder cannot refer to another run"
        least = int(key.endswith("task") and key != "eval_task")
        most = MAX_TASK if key.endswith("task") else 2**63 - 1 if key in _LARGE else 2**31 - 1
        return None if least <= value <= most else f"it must be from {least} to {most:,}"
    if key in ("path", "checkpoint") and not FILE_NAME.fullmatch(value):
        return "a file must lie in the folder itself, named NAME-HASH.safetensors"
    texts = [*value, *value.values()] if isinstance(value, dict) else [value]
    if any(isinstance(t, str) and ("\0" in t or len(t.encode()) > MAX_TEXT_BYTES) for t in texts):
        return f"a name has at most {MAX_TEXT_BYTES:,} bytes, and no NUL"
    return None


def _parse(number: int, text: bytes) -> tuple[datetime, str, dict[str, Any]]:
    try:
        kind = _Envelope.model_validate_json(text).kind
        if kind not in DATA:
            raise refusal(number, f"no event is called {kind!r:.80}; {suggest(kind[:80], DATA)}")
        found: Any = _model(kind).model_validate_json(text)
    except ValidationError as invalid:
        raise refusal(number, first_problem(invalid)) from None
    return found.time, kind, found.data


@cache
def _model(kind: str) -> type[BaseModel]:
    # An unknown key is refused, since dropping it would lose data without a word.
    config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    return create_model(kind, __config__=config, time=Time, kind=str, data=DATA[kind])
