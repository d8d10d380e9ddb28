"""Writing a file so that it appears whole or not at all."""

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DRAFT_SUFFIX = ".partial"


@contextmanager
def replacing(path: Path, *, sync: bool = True) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and rename it to `path` if the block succeeds.

    Args:
        path: The file to write. If the block fails, it stays as it was.
        sync: Whether the content must reach the disk first. A cache can do without that.
    """
    with draft_in(path.parent) as draft:
        yield draft
        if sync:
            flush_to_disk(draft)
        draft.replace(path)


@contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """Yield a temporary path, and delete its file unless the block has renamed it."""
    # The name is short, so that it fits wherever the file's own name does.
    draft = folder / f".{secrets.token_hex(8)}{DRAFT_SUFFIX}"
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def flush_to_disk(path: Path, *, keep_cached: bool = True) -> None:
    """Wait until a file has reached the disk. Unless `keep_cached`, free its copy in memory."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        if not keep_cached and sys.platform == "linux":
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
