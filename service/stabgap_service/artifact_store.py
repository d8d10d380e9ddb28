"""The service's own access to the files that workers write."""

import io
from collections.abc import Callable
from functools import partial
from typing import BinaryIO

import fsspec

from stabgap.errors import DataError
from stabgap_service.db.database import Database
from stabgap_service.errors import NotFoundError, SetupError


def connect(database: Database) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system and the root in it. Listings are never cached, since workers write too."""
    fs, root = fsspec.url_to_fs(database.artifact_root, use_listings_cache=False)
    return fs, root


def find(database: Database, path: str) -> tuple[int, Callable[[], BinaryIO]]:
    """A stored file's size, and a function that opens it."""
    fs, root = connect(database)
    try:
        return fs.size(f"{root}/{path}"), partial(fs.open, f"{root}/{path}")
    except FileNotFoundError:
        raise NotFoundError(
            f"{path} is gone from the artifact store; check STABGAP_ARTIFACTS."
        ) from None
    except OSError as error:
        raise SetupError(f"the artifact store cannot be read: {error}") from None


def assemble(database: Database, path: str) -> tuple[int, Callable[[], BinaryIO]]:
    """As `find`, but of the file together with its run's frozen weights."""
    from stabgap.training.files import Files  # it loads torch

    try:
        content = Files(database.artifact_root).read_whole(path)
    except DataError as error:
        raise NotFoundError(str(error)) from None
    except OSError as error:
        raise SetupError(f"the artifact store cannot be read: {error}") from None
    return len(content), partial(io.BytesIO, content)
