"""Ray's temporary folder, which goes even if its owner is killed."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from stabgap_service.errors import SetupError

_SOCKET_ROOM = 25
"""Ray's sockets lie deep in its folder, and their paths may have 107 bytes."""
_IN_USE = "dispatcher.lock"


def scratch_base() -> Path:
    usual = tempfile.gettempdir()
    return Path(usual if len(usual) < _SOCKET_ROOM else "/tmp")


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Those that a killed process left behind are no longer locked, and go."""
    base = scratch_base()
    for lock in base.glob(f"stabgap*/{_IN_USE}"):
        with suppress(OSError):  # in use, or another user's
            if lock.stat().st_uid == os.getuid() and lock.with_suffix(".held").exists():
                with FileLock(lock, blocking=False):
                    shutil.rmtree(lock.parent)
    try:
        folder = Path(tempfile.mkdtemp(prefix="stabgap", dir=base))
    except OSError as error:
        raise SetupError(
            f"cannot make Ray's folder in {base}: {error.strerror}; mend that, or set TMPDIR."
        ) from None
    try:
        with FileLock(folder / _IN_USE):
            (folder / _IN_USE).with_suffix(".held").touch()  # until now it only looked abandoned
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
