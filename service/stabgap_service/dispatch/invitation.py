"""How a worker finds the service's private Ray: a file in the home folder, for its owner only.

Ray's token runs any code as the service's user, so no route hands it out.
"""

import json
from contextlib import suppress
from pathlib import Path

from stabgap_workers.connect import Head

_ANY = "ray-*.json"


def publish(home: Path, holder: str, head: Head) -> None:
    for earlier in home.glob(_ANY):
        earlier.unlink(missing_ok=True)
    draft = _file(home, holder).with_suffix(".draft")
    draft.touch(mode=0o600)
    draft.write_text(json.dumps(head._asdict()))
    draft.replace(_file(home, holder))


def withdraw(home: Path, holder: str) -> None:
    with suppress(OSError):
        _file(home, holder).unlink()


def find(home: Path) -> Head | None:
    for file in home.glob(_ANY):
        with suppress(FileNotFoundError):  # the service has just stopped
            return Head(**json.loads(file.read_text()))
    return None


def _file(home: Path, holder: str) -> Path:
    return home / _ANY.replace("*", holder)
