"""A run folder as a plain tar stream, which is how it travels to and from the service."""

import io
import shutil
import tarfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from stabgap.runs.schema import (
    EVENTS,
    FILE_NAME,
    HEADER,
    MAX_TASK,
    FolderError,
    TooLargeError,
    check_header_size,
)

MEDIA_TYPE = "application/x-tar"
_MAX_FILES = 2 * MAX_TASK
"""More than any run writes. tarfile keeps each entry in memory."""
_CHUNK = 1 << 20


@dataclass(frozen=True)
class ArchiveMember:
    name: str
    size: int
    """Only so much is sent of a file that is still growing."""
    open: Callable[[], IO[bytes]]


@dataclass(frozen=True)
class Archive:
    """Yields a tar stream in chunks. It can do so again, so that a request can be repeated."""

    members: list[ArchiveMember]

    @property
    def size(self) -> int:
        entries = (len(_entry(file)) + file.size + _padding(file) for file in self.members)
        return sum(entries) + 2 * tarfile.BLOCKSIZE

    def __iter__(self) -> Iterator[bytes]:
        for member in self.members:
            yield _entry(member)
            left = member.size
            with member.open() as file:
                while left:
                    if not (chunk := file.read(min(left, _CHUNK))):
                        raise FolderError(f"{member.name} shrank while it was read; try again.")
                    left -= len(chunk)
                    yield chunk
            yield bytes(_padding(member))
        yield bytes(2 * tarfile.BLOCKSIZE)


def check_room(size: int, folder: Path) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise TooLargeError(
            f"the run folder does not fit in the {free / 2**30:.1f} GiB that are free on the disk "
            f"of {folder}; make room there, or use --no-weights."
        )


def unpack(chunks: Iterable[bytes], folder: Path) -> None:
    """Write the files that a run folder may have into an empty one, and pass over the rest."""
    source = io.BufferedReader(_ChunkReader(chunks), _CHUNK)
    try:
        with tarfile.open(fileobj=source, mode="r|", tarinfo=_TarEntry) as archive:
            for count, member in enumerate(archive, 1):
                name = member.name.removeprefix("./")
                if count > _MAX_FILES:
                    raise TooLargeError(f"a run folder may hold at most {_MAX_FILES:,} files.")
                check_room(member.size, folder)
                if name == HEADER:
                    check_header_size(member.size)
                if name.startswith("/") or ".." in name.split("/"):
                    raise FolderError(f"{name!r:.200} lies outside the run's folder.")
                if name not in (HEADER, EVENTS) and not FILE_NAME.fullmatch(name):
                    continue
                if not member.isreg() or not (content := archive.extractfile(member)):
                    raise FolderError(f"{name} is not a plain file; send the file itself.")
                with (folder / name).open("wb") as file:
                    shutil.copyfileobj(content, file, _CHUNK)
    except tarfile.TarError as error:
        raise FolderError(f"this is not a whole, uncompressed tar archive ({error}).") from None


def _entry(member: ArchiveMember) -> bytes:
    entry = tarfile.TarInfo(member.name)
    entry.size = member.size
    return entry.tobuf()


def _padding(member: ArchiveMember) -> int:
    return -member.size % tarfile.BLOCKSIZE


class _TarEntry(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> "_TarEntry":
        """Refuse a huge name or extended header, which tarfile would read into memory."""
        entry = super().frombuf(buf, encoding, errors)
        if not entry.isreg() and entry.size > _CHUNK:
            raise tarfile.ReadError("an entry's header is too long")
        return entry


class _ChunkReader(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self._rest = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size
