"""The file that makes a folder a run folder, and says which run it holds."""

import hashlib
import json
import os
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Self
from uuid import UUID, uuid4

from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

from stabgap.errors import SpecError, StabgapError
from stabgap.spec import parse
from stabgap.spec.expand import MAX_LABEL, Overrides
from stabgap.spec.keys import flatten
from stabgap.spec.rewrite import without_seeds
from stabgap.spec.sections import Label, Seed

HEADER, EVENTS = "stabgap-run.json", "events.jsonl"
FORMAT = 1
MAX_HEADER_BYTES = 4 << 20


class FolderError(StabgapError):
    """A run folder that cannot be read or written."""


class TooLargeError(FolderError):
    """A run folder past a stated limit."""


def _storable(text: str) -> str:
    if "\0" in text:
        raise ValueError("text may not hold NUL")
    return text


def _plain(document: dict[str, Any]) -> dict[str, Any]:
    try:
        return parse.read(document)
    except SpecError as error:
        raise ValueError(str(error).rstrip(".")) from None


def _of_a_run(spec: dict[str, Any]) -> dict[str, Any]:
    try:
        flatten(spec)
    except SpecError as error:
        raise ValueError(str(error).rstrip(".")) from None
    return spec


def _in_utc(time: datetime) -> datetime:
    if not 1970 <= time.year <= 9000:
        raise ValueError("the year must be from 1970 to 9000")
    return time.astimezone(UTC)


Time = Annotated[AwareDatetime, AfterValidator(_in_utc)]
_Name = Annotated[Label, AfterValidator(_storable)]
_Text = Annotated[str, Field(min_length=1, max_length=MAX_LABEL), AfterValidator(_storable)]
_Document = Annotated[dict[str, Any], AfterValidator(_plain)]


class Header(BaseModel):
    """Written once, before the first event."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: int = Field(ge=1, le=FORMAT, strict=True)
    uuid: UUID
    created_at: Time
    experiment: _Text
    """Runs with the same text here form one experiment."""
    name: _Name
    variant: _Text
    seed: Seed
    index: int = Field(0, ge=0)
    """Its place among the experiment's runs, which orders a report's variants."""
    spec: Annotated[_Document, AfterValidator(_of_a_run)]
    """The run's resolved spec or, from a user's own loop, as much of one as is known."""
    posted: _Document | None = None
    """The experiment's spec as the user wrote it."""
    overrides: _Document | None = None

    @classmethod
    def new(
        cls,
        *,
        name: str,
        variant: str,
        seed: int,
        spec: dict[str, Any],
        index: int = 0,
        posted: dict[str, Any] | None = None,
        overrides: Overrides | None = None,
    ) -> Self:
        try:
            return cls(
                format=FORMAT,
                uuid=uuid4(),
                created_at=datetime.now(UTC),
                experiment=f"name:{name}" if posted is None else experiment_of(posted),
                name=name,
                variant=variant,
                seed=seed,
                index=index,
                spec=spec,
                posted=posted,
                overrides=None if overrides is None else dict(overrides),
            )
        except ValidationError as invalid:
            raise FolderError(f"{first_problem(invalid, skip='experiment')}.") from None

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            with (folder / HEADER).open("rb") as file:
                content = file.read(MAX_HEADER_BYTES + 1)
        except FileNotFoundError:
            raise FolderError(f"it has no {HEADER}, so it is not a run folder.") from None
        except OSError as error:
            raise FolderError(f"cannot read {HEADER}: {error.strerror}.") from None
        if len(content) > MAX_HEADER_BYTES:
            raise TooLargeError(f"{HEADER} passes the limit of {MAX_HEADER_BYTES:,} bytes.")
        try:
            return cls.model_validate_json(content)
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

    def content(self) -> bytes:
        return f"{self.model_dump_json(indent=2)}\n".encode()

    def write(self, folder: Path) -> None:
        """It appears whole or not at all."""
        draft = folder / f"{HEADER}.partial"
        with draft.open("wb") as file:
            file.write(self.content())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(folder / HEADER)


def experiment_of(posted: dict[str, Any]) -> str:
    """Seeds do not count, so that those trained later or elsewhere join the same experiment."""
    shared = without_seeds(posted)
    return f"spec:{_digest(json.dumps(shared, sort_keys=True), 32)}"


def folder_name(variant: str, seed: int) -> str:
    """Safe on any file system and in a shell, and different for labels that differ only in case."""
    safe = re.sub(r"[^a-z0-9.=+-]+", "_", variant.lower())[:80].strip("._-=+")
    words = [safe] if safe == variant else [safe, _digest(variant, 8)]
    return "-".join([*filter(None, words), f"seed{seed}"])


def first_problem(invalid: ValidationError, skip: str | None = None) -> str:
    errors = invalid.errors()
    error = next((e for e in errors if e["loc"] != (skip,)), errors[0])
    rule = error["msg"].removeprefix("Value error, ")[:300]
    where = ".".join(map(str, error["loc"]))[:200]
    return f"{where}: {rule}" if where else rule


def _digest(text: str, length: int) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:length]
