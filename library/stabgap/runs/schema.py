"""What a run folder's header and event lines may hold, and the checks of them.

docs/run-folders.md describes the format. Every later version must read one that was released.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast
from uuid import UUID, uuid4

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    create_model,
)
from pydantic_core import to_json

from stabgap.errors import SpecError, StabgapError, suggest
from stabgap.formats.upgrade import SPEC_FORMAT, format_1_header, format_1_lines
from stabgap.runs.events import DATA, Event, EventKind, HalvedData
from stabgap.spec import parse
from stabgap.spec.expand import MAX_LABEL
from stabgap.spec.keys import flatten
from stabgap.spec.schema import Label, Seed

HEADER, EVENTS = "stabgap-run.json", "events.jsonl"
FORMAT = 2
FILE_NAME = re.compile(r"\w[\w.-]{0,150}-([0-9a-f]{16})\.safetensors", re.ASCII)
"""Weights and checkpoints lie beside the header, named by the start of their SHA-256."""
_ONLY_LIVE = ("settings", "progress", "waiting", "status", "rollback")
LINE_DATA: dict[str, type] = {
    **{kind: shape for kind, shape in DATA.items() if kind not in _ONLY_LIVE},
    "halved": HalvedData,
}
"""The kinds of event that a folder holds, and the shape of each one's data."""
RowReading = Literal["check", "trust", "skip"]
"""What a reader does with rows, which are nearly all of a folder and of the time to read it.

`trust` is for lines that were checked before. With `skip`, an event of rows has no data.
"""
_LINE_START = re.compile(rb'\{"time":"[^"]*","kind":"\w*"')
"""As `encode` writes it. It tells a line's time and kind without parsing the rest."""

MAX_HEADER_BYTES = 4 << 20
MAX_LINE_BYTES = 64 << 20
MAX_TASK = 100_000
MAX_NAME_BYTES = 1000
"""Names in rows are keys, and PostgreSQL bounds the size of a key."""
_ROWS_PER_LINE = 10_000
_ROW_KINDS = ("evaluation", "losses", "analysis")
_64_BIT_COLUMNS = ("parameters", "bytes")
_ACCURACIES = ("acc", "acc_pooled", "acc_task_aware", "before", "lowest", "after")


class FolderError(StabgapError):
    """A run folder cannot be read or written."""


class TooLargeError(FolderError):
    """A run folder passes a stated limit."""


class InvalidLineError(Exception):
    """What is wrong with an event's line. The reader and the writer each add where it is."""


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("text may not hold NUL")
    return text


def _plain(document: dict[str, Any], *, distinct_keys: bool = False) -> dict[str, Any]:
    try:
        document = parse.read(document)
        if distinct_keys:
            flatten(document)
    except SpecError as error:
        raise ValueError(str(error).rstrip(".")) from None
    return document


def _in_utc(time: datetime) -> datetime:
    if not 1970 <= time.year <= 9000:
        raise ValueError("the year must be from 1970 to 9000")
    return time.astimezone(UTC)


_UtcTime = Annotated[AwareDatetime, AfterValidator(_in_utc)]
_Name = Annotated[Label, AfterValidator(_without_nul)]
_LongName = Annotated[str, Field(min_length=1, max_length=MAX_LABEL), AfterValidator(_without_nul)]
_Notes = Annotated[str, Field(max_length=10_000), AfterValidator(_without_nul)]
_PlainDocument = Annotated[dict[str, Any], AfterValidator(_plain)]


class RunHeader(BaseModel):
    """Which run a folder holds. It is written once, before the first event."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: int = Field(ge=1, le=FORMAT, strict=True)
    uuid: UUID
    created_at: _UtcTime
    experiment: _LongName
    """Runs with the same text here form one experiment."""
    name: _Name
    variant: _LongName
    seed: Seed
    index: int = Field(0, ge=0)
    """The run's place in its experiment, which orders a report's variants."""
    spec: Annotated[dict[str, Any], AfterValidator(partial(_plain, distinct_keys=True))]
    """The run's resolved spec or, from a user's own loop, as much of one as is known."""
    posted: _PlainDocument | None = None
    """The experiment's spec as the user wrote it."""
    spec_format: int = Field(SPEC_FORMAT, ge=1, le=SPEC_FORMAT)
    """The rules by which `posted` is to be read."""
    overrides: _PlainDocument | None = None
    tags: list[_Name] | None = Field(None, max_length=100)
    """The experiment's tags, which may have been edited since the spec gave them."""
    notes: _Notes | None = None
    until_task: int | None = Field(None, ge=1, lt=2**31)
    """The task after which halving was next to compare the run."""

    @classmethod
    def new(cls, **keys: Any) -> Self:
        """Make a header of today's format. By default it is that of a run which begins now."""
        try:
            return cls.model_validate({"format": FORMAT, **new_identity(), **keys})
        except ValidationError as invalid:
            raise FolderError(f"{first_problem(invalid, skip='experiment')}.") from None

    @classmethod
    def read(cls, folder: Path) -> "RunHeader":
        try:
            with (folder / HEADER).open("rb") as file:
                content = file.read(MAX_HEADER_BYTES + 1)
        except FileNotFoundError:
            raise FolderError(f"it has no {HEADER}, so it is not a run folder.") from None
        except OSError as error:
            raise FolderError(f"cannot read {HEADER}: {error.strerror}.") from None
        check_header_size(len(content))
        try:
            header = cls.model_validate_json(content)
        except ValidationError as invalid:
            for found in invalid.errors():
                if (found["loc"], found["type"]) == (("format",), "less_than_equal"):
                    raise FolderError(
                        f"it has format {found['input']}, and this stabgap reads up to {FORMAT}; "
                        "upgrade stabgap."
                    ) from None
            raise FolderError(
                f"{HEADER} is damaged or is not stabgap's ({first_problem(invalid)}); "
                "copy the folder again."
            ) from None
        return format_1_header(header) if header.format == 1 else header

    def content(self) -> bytes:
        content = f"{self.model_dump_json(indent=2)}\n".encode()
        if len(content) > MAX_HEADER_BYTES:  # indentation can multiply a long list's size
            content = f"{self.model_dump_json()}\n".encode()
        check_header_size(len(content))
        return content


def new_identity() -> dict[str, Any]:
    """Return the header's keys that tell a run which begins now from every other."""
    return {"uuid": uuid4(), "created_at": datetime.now(UTC)}


def check_header_size(size: int) -> None:
    if size > MAX_HEADER_BYTES:
        raise TooLargeError(f"{HEADER} passes the limit of {MAX_HEADER_BYTES:,} bytes.")


def folder_name(variant: str, seed: int) -> str:
    """Name a run's folder safely for any file system, even one that ignores case, and a shell."""
    safe = re.sub(r"[^a-z0-9.=+-]+", "_", variant.lower())[:80].strip("._-=+")
    words = [safe] if safe else []
    if safe != variant:
        words.append(hashlib.sha256(variant.encode()).hexdigest()[:8])
    return "-".join([*words, f"seed{seed}"])


@dataclass(frozen=True)
class EventLine:
    number: int
    end: int
    """The offset of the byte after the line."""
    time: datetime
    event: Event


def split(event: Event) -> Iterator[Event]:
    """Divide an event that has very many rows, so that no line passes MAX_LINE_BYTES."""
    if event.kind not in _ROW_KINDS:
        yield event
        return
    most_rows = max(len(rows) for rows in event.data.values())
    for start in range(0, max(most_rows, 1), _ROWS_PER_LINE):
        part = {table: rows[start : start + _ROWS_PER_LINE] for table, rows in event.data.items()}
        yield Event(event.kind, part)


def encode(time: datetime, event: Event) -> bytes:
    """Return an event's line. JSON has no NaN, so that becomes null, as it does in SQL."""
    line = {"time": time, "kind": event.kind, "data": event.data}
    return to_json(line, inf_nan_mode="null") + b"\n"


def read_lines(folder: Path, header: RunHeader, rows: RowReading = "check") -> Iterator[EventLine]:
    """Yield each whole line. One without its newline was torn by a kill, or is being written."""
    lines = _stored_lines(folder, rows)
    return format_1_lines(lines) if header.format == 1 else lines


def _stored_lines(folder: Path, rows: RowReading) -> Iterator[EventLine]:
    try:
        with (folder / EVENTS).open("rb") as file:
            end = 0
            for number, text in enumerate(iter(partial(file.readline, MAX_LINE_BYTES + 1), b""), 1):
                if len(text) <= MAX_LINE_BYTES and not text.endswith(b"\n"):
                    return
                end += len(text)
                yield EventLine(number, end, *decode(text, rows))
    except InvalidLineError as error:
        raise invalid_line(number, str(error)) from None
    except OSError as error:
        raise FolderError(f"cannot read {EVENTS}: {error.strerror}.") from None


class _Envelope(BaseModel):
    model_config = ConfigDict(strict=True)

    time: _UtcTime
    kind: str


def decode(text: bytes, rows: RowReading = "check") -> tuple[datetime, Event]:
    """Return a line's time and event, or raise InvalidLineError."""
    if len(text) > MAX_LINE_BYTES:
        raise InvalidLineError(f"it passes the limit of {MAX_LINE_BYTES >> 20} MiB")
    try:
        start = _LINE_START.match(text)
        envelope = _Envelope.model_validate_json(start[0] + b"}" if start else text)
        if (kind := envelope.kind) not in LINE_DATA:
            hint = suggest(kind[:80], LINE_DATA)
            raise InvalidLineError(f"no event is called {kind!r:.80}; {hint}")
        if rows == "skip" and kind in _ROW_KINDS:
            return envelope.time, Event(cast(EventKind, kind), {})
        line: Any = _line_model(kind).model_validate_json(text)
    except ValidationError as invalid:
        raise InvalidLineError(first_problem(invalid)) from None
    # Messages need no check, since they are made fit as they are stored.
    if rows != "trust" and kind not in ("log", "failed", "halved"):
        _check_values(line.data)
    return line.time, Event(line.kind, line.data)


@cache
def _line_model(kind: str) -> type[BaseModel]:
    # An unknown key is refused, since dropping it would lose data without a word.
    config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    fields: Any = {"time": _UtcTime, "kind": Literal[kind], "data": LINE_DATA[kind]}
    return create_model(kind, __config__=config, **fields)


def _check_values(data: Mapping[str, Any]) -> None:
    """Refuse a value that has the right type, but that SQLite or PostgreSQL could not hold."""
    tables = {name: rows for name, rows in data.items() if isinstance(rows, list)}
    tables.pop("data_notes", None)  # these are messages
    cells: dict[str, Iterable[tuple[str, Any]]] = {"data": data.items()}
    for name, rows in tables.items():
        # Rows repeat most of their values, so each pair of a key and a value is checked once.
        cells[name] = dict.fromkeys(chain.from_iterable(map(dict.items, rows)))
    for name, pairs in cells.items():
        for key, value in pairs:
            if value is not None and (rule := _broken_rule(key, value)):
                raise InvalidLineError(f"{name}.{key} is {value!r:.80}, but {rule}")


def _broken_rule(key: str, value: Any) -> str | None:
    if isinstance(value, float):
        if key in _ACCURACIES and not 0 <= value <= 1:
            return "an accuracy is from 0 to 1"
        # A `value` is a loss or a logged number, which can be of any size when a run diverges.
        if key != "value" and abs(value) >= 1e100:
            return "a number must be under 1e100"
        return None
    if isinstance(value, int):
        if key == "reference_run_id":
            return "a folder cannot refer to another run"
        least, most = 0, 2**63 - 1 if key in _64_BIT_COLUMNS else 2**31 - 1
        if key.endswith("task"):
            least, most = 0 if key == "eval_task" else 1, MAX_TASK
        return None if least <= value <= most else f"it must be from {least} to {most:,}"
    if key in ("path", "checkpoint") and not FILE_NAME.fullmatch(value):
        return "a file must lie in the folder itself, named NAME-HASH.safetensors"
    texts = [*value, *value.values()] if isinstance(value, dict) else [value]
    if any(isinstance(t, str) and ("\0" in t or len(t.encode()) > MAX_NAME_BYTES) for t in texts):
        return f"a name has at most {MAX_NAME_BYTES:,} bytes, and no NUL"
    return None


def invalid_line(number: int, problem: str) -> FolderError:
    return FolderError(
        f"line {number} of {EVENTS} is not valid: {problem.rstrip('.')}. Copy the folder again, "
        "or remove that line and those after it."
    )


def first_problem(invalid: ValidationError, skip: str | None = None) -> str:
    """Describe the first error, or the next one if the first is of the key `skip`."""
    errors = invalid.errors()
    error = next((error for error in errors if error["loc"] != (skip,)), errors[0])
    rule = error["msg"].removeprefix("Value error, ")[:300]
    where = ".".join(map(str, error["loc"]))[:200]
    return f"{where}: {rule}" if where else rule
