"""Downloading and unpacking a data set's files, so that they appear whole or not at all.

torchvision's downloader is not used: it has no timeout, cannot continue a file, and shows its
progress only on its own terminal.
"""

import hashlib
import shutil
import ssl
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import httpx
import tenacity
from torchvision.datasets.utils import extract_archive

from stabgap import heartbeat

PROGRESS_SECONDS = 5.0
_TRIES = 3
_BROKEN_OFF = (httpx.ReadError, httpx.ReadTimeout, httpx.RemoteProtocolError)


class Remote(NamedTuple):
    name: str
    mirrors: Sequence[str]
    """Addresses to try in turn."""
    md5: str | None = None


def download(remote: Remote, folder: Path) -> Iterator[str]:
    """Download a file and yield the progress. An interrupted download is continued by the next."""
    piece = folder / ".partial" / remote.name
    piece.parent.mkdir(parents=True, exist_ok=True)
    for url in remote.mirrors:
        try:
            for attempt in tenacity.Retrying(
                retry=tenacity.retry_if_exception_type(_BROKEN_OFF),
                stop=tenacity.stop_after_attempt(_TRIES),
                reraise=True,
            ):
                if attempt.retry_state.attempt_number > 1:
                    yield f"The download of {remote.name} broke off; continuing it."
                with attempt:
                    yield from _transfer(url, piece)
            _check(piece, remote.md5)
            break
        except (httpx.HTTPError, ValueError):
            if url == remote.mirrors[-1]:
                raise
    piece.replace(folder / remote.name)


def unpack(archive: Path) -> Iterator[str]:
    """Unpack into a hidden folder first, so that nobody ever finds half a data set."""
    yield f"Unpacking {archive.name}."
    partial = archive.parent / ".partial" / "unpacked"
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        with ThreadPoolExecutor(1) as pool:
            work = pool.submit(extract_archive, archive, partial)
            while wait([work], timeout=1).not_done:
                heartbeat.beat()
            work.result()
        for made in list(partial.iterdir()):
            if (target := archive.parent / made.name).is_dir():
                shutil.copytree(made, target, dirs_exist_ok=True)
            else:
                made.replace(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _transfer(url: str, piece: Path) -> Iterator[str]:
    have = piece.stat().st_size if piece.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    trusted = ssl.create_default_context()  # the system's, which a proxy's certificate is added to
    with httpx.stream(
        "GET", url, headers=headers, follow_redirects=True, timeout=60, verify=trusted
    ) as answer:
        if answer.status_code == httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE:  # nothing is left
            return
        answer.raise_for_status()
        have = have if answer.status_code == httpx.codes.PARTIAL_CONTENT else 0
        length = answer.headers.get("Content-Length")
        total = have + int(length) if length else None
        yield _progress(piece, have, total)
        said = time.monotonic()
        with piece.open("ab" if have else "wb") as file:
            for chunk in answer.iter_raw():
                have += file.write(chunk)
                heartbeat.beat()
                if have != total and time.monotonic() - said >= PROGRESS_SECONDS:
                    yield _progress(piece, have, total)
                    said = time.monotonic()
    yield _progress(piece, have, have)


def _progress(piece: Path, have: int, total: int | None) -> str:
    share = f" of {total / 1e6:.1f} MB ({100 * have // total}%)" if total else " MB"
    return f"Downloading {piece.name}: {have / 1e6:.1f}{share}."


def _check(piece: Path, md5: str | None) -> None:
    with piece.open("rb") as file:
        found = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if md5 not in (None, found):
        piece.unlink()
        raise ValueError(f"{piece.name} arrived with the wrong checksum")
