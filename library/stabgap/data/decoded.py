"""Files are checked, and small sets decoded, once; actors share the result on disk."""

import hashlib
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stabgap import pulse
from stabgap.data.cache import cache_folder, one_at_a_time
from stabgap.data.decode import array_levels, levels
from stabgap.data.framing import Framing
from stabgap.data.source import Pixels, Split
from stabgap.errors import DataError

Problems = dict[int, str]
"""Why each unreadable file, by position, could not be read."""


class Decoded(NamedTuple):
    pixels: Pixels | None
    """Of the readable files, if they are to be held."""
    problems: Problems
    digests: np.ndarray
    """A hash of each readable file's bytes and box. Names and dates play no part."""
    levels: np.ndarray
    """`decode.levels` of each."""

    @property
    def content(self) -> str:
        return hashlib.sha256(self.digests.tobytes()).hexdigest()


CACHE_BYTES = 20 << 30
"""Beyond this, the entries that were used longest ago are deleted."""

_FORMAT = 4  # Raise when decoding or the report changes, to leave old entries behind.
_CHUNK = 128
_DIGEST_BYTES = 16
_FACTS = np.dtype([("digest", f"V{_DIGEST_BYTES}"), ("levels", "<f4", 3)])
_ENTRY = "[0-9a-f]{20}-[0-9a-f]{20}"


def decode_files(split: Split, framing: Framing | None, threads: int) -> Decoded:
    """Read every file. With a `framing`, also return the readable ones' pixels."""
    name, state = fingerprint(split, framing)
    folder = cache_folder()
    report, decoded = folder / f"{name}-{state}.json", None
    try:
        with one_at_a_time(folder / f"{name}.lock"):
            with suppress(OSError, ValueError, EOFError):
                stored = _read_entry(report, len(split.labels), held=framing is not None)
                # A failure may have been the disk's or the network's, and not the file's.
                if all(_problem(split, i) for i in stored.problems):
                    report.touch()
                    return stored
            decoded = _decode(split, framing, threads)
            for stale in folder.glob(f"{name}-*"):
                stale.unlink()
            _write_entry(report, decoded)
            _trim(folder)
    except OSError:  # A read-only or full cache costs time, not the run.
        pass
    return decoded or _decode(split, framing, threads)


def describe_arrays(pixels: Pixels) -> Decoded:
    """What `decode_files` says of files, for a contiguous stack of images."""
    hashes = b"".join(hashlib.sha256(image.data).digest()[:_DIGEST_BYTES] for image in pixels)
    return Decoded(pixels, {}, np.frombuffer(hashes, _FACTS["digest"]), array_levels(pixels))


def _read_entry(report: Path, files: int, *, held: bool) -> Decoded:
    problems = {int(i): why for i, why in json.loads(report.read_text()).items()}
    facts = np.frombuffer(report.with_suffix(".facts").read_bytes(), _FACTS, files - len(problems))
    pixels = np.load(report.with_suffix(".npy"), mmap_mode="c") if held else None
    return Decoded(pixels, problems, facts["digest"], facts["levels"])


def _write_entry(report: Path, decoded: Decoded) -> None:
    facts = np.empty(len(decoded.digests), _FACTS)
    facts["digest"], facts["levels"] = decoded.digests, decoded.levels
    report.with_suffix(".facts").write_bytes(facts.tobytes())
    if decoded.pixels is not None:
        np.save(report.with_suffix(".npy"), decoded.pixels)
    # Last, since it marks the entry as whole.
    report.write_text(json.dumps(decoded.problems))


def fingerprint(split: Split, framing: Framing | None) -> tuple[str, str]:
    """Which selection of files this is, and the state that they are in."""
    files = split.images
    name = hashlib.sha256(ascii((_FORMAT, framing, split.reading)).encode())
    name.update(b"" if split.boxes is None else split.boxes.tobytes())
    state = hashlib.sha256()
    for file in files:
        name.update(os.fsencode(file) + b"\0")
        with suppress(OSError):
            stat = os.stat(file)  # noqa: PTH116 (a Path for each of a million files is slow)
            state.update(b"%d %d %d," % (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        pulse.beat()
    return name.hexdigest()[:20], state.hexdigest()[:20]


def _trim(folder: Path) -> None:
    total = 0
    reports = sorted(folder.glob("*-*.json"), key=lambda file: -file.stat().st_mtime_ns)
    # Only our own names: the folder is the user's choice and may hold other things.
    for n, report in enumerate(r for r in reports if re.fullmatch(_ENTRY, r.stem)):
        pixels = report.with_suffix(".npy")
        total += pixels.stat().st_size if pixels.exists() else 0
        if n and total > CACHE_BYTES and pixels.exists():
            for file in (report, pixels, report.with_suffix(".facts")):
                file.unlink(missing_ok=True)


def _problem(split: Split, index: int) -> str | None:
    try:
        split.open(index, least=1)
    except DataError as error:
        return str(error)
    return None


def _digest(file: str, box: list[int] | None) -> bytes:
    """Of the bytes, since another machine's decoder may round a JPEG's pixels differently."""
    try:
        with open(file, "rb") as opened:  # noqa: PTH123 (a Path for each file is slow)
            digest = hashlib.file_digest(opened, "sha256")
    except OSError as error:
        raise DataError(f"{file}: {error.strerror}") from None
    digest.update(np.array(box or [], "<i8").tobytes())
    return digest.digest()[:_DIGEST_BYTES]


def _decode(split: Split, framing: Framing | None, threads: int) -> Decoded:
    count = len(split.labels)
    pixels = None if framing is None else np.empty((count, *framing.shape, 3), np.uint8)
    facts = np.zeros(count, _FACTS)
    problems: Problems = {}

    def read(start: int) -> None:
        for i in range(start, min(start + _CHUNK, count)):
            try:
                image = split.open(i, least=None if framing else 1)
                facts[i] = _digest(split.images[i], split.box(i)), levels(image)
            except DataError as error:
                problems[i] = str(error)
                continue
            if pixels is not None and framing is not None:
                pixels[i] = framing(image)
            pulse.beat()

    starts = iter(range(0, count, _CHUNK))
    with ThreadPoolExecutor(threads) as pool:
        while window := list(islice(starts, 8 * threads)):
            list(pool.map(read, window))
    if pixels is not None and problems:
        pixels = np.delete(pixels, list(problems), axis=0)
    facts = np.delete(facts, list(problems))
    return Decoded(pixels, dict(sorted(problems.items())), facts["digest"], facts["levels"])
