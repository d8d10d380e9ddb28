"""A run's files: checkpoints, each task's weights, and the frozen weights that both refer to.

Each is one safetensors file with a JSON header, anywhere that fsspec reaches. Its name ends in the
hash of its content, so damage is found, and nothing is unpickled.
"""

import errno
import glob
import hashlib
import json
import posixpath
import re
import time
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import fsspec
import safetensors.torch
import torch
from fsspec.implementations.local import LocalFileSystem
from safetensors import SafetensorError
from torch import Tensor

from stabgap import __version__, heartbeat, registry
from stabgap.atomic import draft_in, flush_to_disk
from stabgap.data.kinds import kind_of
from stabgap.data.task_stream import TaskStream
from stabgap.errors import DataChangedError, DataError, StabgapError, StoreError
from stabgap.evaluation.features import tensor_digest
from stabgap.formats.upgrade import tensor_file
from stabgap.nets.net import Net
from stabgap.resolve.runs import resolve_stored
from stabgap.runs.events import Event, typed
from stabgap.runtime import fetched, precision_of
from stabgap.spec.schema import RunSpec
from stabgap.state_dicts import FileHeader, Saved, Tensors

T = TypeVar("T")
FORMAT = 3
FROZEN, FROZEN_FILE = "frozen", "frozen_file"
"""In a header: the key of each tensor that is in another file, and the way to that file."""
PROTOTYPES = "nmc.prototypes"
"""In a task's weights: the name of the class means."""
_HASHED = re.compile(r"-([0-9a-f]{16})\.safetensors$")


class DamagedError(DataError):
    """A stored file is missing or is not what was written. Reading again will not help."""


def pack(tensors: Tensors, header: FileHeader) -> bytes:
    """Return the content of a file with these tensors and this header."""
    plain, storages = {}, set()
    for name, tensor in _on_host(tensors).items():
        on_host = tensor.contiguous()
        # safetensors refuses shared memory. Loading copies in place, so what was tied stays tied.
        storage = on_host.untyped_storage().data_ptr()
        plain[name] = on_host.clone() if storage in storages else on_host
        storages.add(storage)
    stamped = header | {"format": FORMAT}
    return safetensors.torch.save(plain, {"stabgap": json.dumps(stamped)})


def _on_host(tensors: Tensors) -> Tensors:
    return dict(zip(tensors, fetched(tensors.values()), strict=True))


def unpack(content: bytes, name: str) -> Saved:
    """Parse a file's content as it was written. `name` is for messages."""
    try:
        tensors = safetensors.torch.load(content)
        length = int.from_bytes(content[:8], "little")
        header = json.loads(json.loads(content[8 : 8 + length])["__metadata__"]["stabgap"])
    except (SafetensorError, ValueError, KeyError) as error:
        raise DamagedError(f"{name} is damaged or was not written by stabgap ({error}).") from None
    if header["format"] > FORMAT:
        raise DataError(f"{name} was written by a newer stabgap; upgrade to read it.")
    return tensors, header


def read_file(file: Path) -> Saved:
    """Read a file on this machine, whatever it has been renamed to."""
    return TensorFiles(str(file.parent)).completed(file.name, unpack(file.read_bytes(), str(file)))


class TensorFiles:
    """The files under an fsspec URL. Paths are relative to it, so that a folder can be moved."""

    def __init__(self, url: str) -> None:
        self.fs, self.root = fsspec.url_to_fs(url, use_listings_cache=False)

    def write(self, stem: str, content: bytes) -> str:
        """Store under a name that ends in the content's hash, and return that name."""
        if not isinstance(self.fs, LocalFileSystem):
            path = _hashed_name(stem, content)
            self.fs.pipe_file(f"{self.root}/{path}", content)  # it appears whole or not at all
            return path
        folder = Path(f"{self.root}/{stem}").parent
        folder.mkdir(parents=True, exist_ok=True)
        with draft_in(folder) as draft, ThreadPoolExecutor(1) as pool:
            draft.write_bytes(content)
            # The disk works while the content is hashed. The next file can reuse the memory.
            flushing = pool.submit(flush_to_disk, draft, keep_cached=False)
            path = _hashed_name(stem, content)
            flushing.result()
            draft.replace(f"{self.root}/{path}")
        return path

    def starting_with(self, stem: str) -> list[str]:
        found = self.fs.glob(f"{glob.escape(self.root)}/{stem}-*.safetensors")
        return sorted(path.removeprefix(f"{self.root}/") for path in found)

    def read(self, path: str) -> Saved:
        """Read a file with all its tensors, including those in its run's frozen file."""
        return self.completed(path, self._read(path))

    def read_whole(self, path: str) -> bytes:
        """Return the content of a file that has the same tensors, and needs no other file."""
        tensors, header = self.read(path)
        return pack(tensors, {k: v for k, v in header.items() if k not in (FROZEN, FROZEN_FILE)})

    def completed(self, path: str, saved: Saved) -> Saved:
        """Add a parsed file's frozen tensors, and bring it up to the present format."""
        tensors, header = saved
        if FROZEN in header:
            tensors |= self._frozen_tensors(path, header)
        if header["format"] < FORMAT:
            tensor_file(tensors, header)
        return tensors, header

    def _frozen_tensors(self, path: str, header: FileHeader) -> Tensors:
        try:
            frozen = self._read(self._frozen_path(path, header[FROZEN_FILE]))[0]
            return {name: frozen[key].clone() for name, key in header[FROZEN].items()}
        except DamagedError as error:
            raise DamagedError(
                f"{path} needs its run's frozen weights, but {error} Keep the two files together."
            ) from None
        except (KeyError, TypeError, AttributeError):
            raise DamagedError(f"{path} is damaged: it misnames its frozen weights.") from None

    def _frozen_path(self, path: str, stated: str) -> str:
        """Find the frozen file. Run folders and imports keep it beside the file that needs it."""
        folder, name = posixpath.dirname(path), posixpath.basename(stated)
        if not _HASHED.search(name):
            raise KeyError(name)
        beside, elsewhere = (posixpath.normpath(posixpath.join(folder, p)) for p in (name, stated))
        return beside if self.fs.exists(f"{self.root}/{beside}") else elsewhere

    def _read(self, path: str) -> Saved:
        try:
            content = self.fs.cat_file(f"{self.root}/{path}")
        except FileNotFoundError as error:
            # Without its bucket no file is lost yet, and a run must not start again.
            reply = getattr(error.__cause__, "response", None)
            if isinstance(reply, dict) and reply["Error"]["Code"] == "NoSuchBucket":
                raise
            raise DamagedError(f"{path} is missing from {self.root}.") from None
        named = _HASHED.search(path)
        if named and named[1] != _digest(content):
            raise DamagedError(f"{path} is damaged: its content does not match its hash.")
        return unpack(content, path)


def _hashed_name(stem: str, content: bytes) -> str:
    return f"{stem}-{_digest(content)}.safetensors"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


class FrozenFile:
    """The weights that never change, which a run stores once for its other files to refer to.

    It names each tensor by a hash, so one that has changed after all is stored with the others.
    """

    def __init__(self, folder: str) -> None:
        """`folder` is where the files that refer to it are written."""
        self._folder = folder
        self._keys: set[str] = set()
        self._path: str | None = None

    def due(self, net: Net) -> bytes | None:
        """Return the file's content, if it has not been stored yet and there is any."""
        if self._path or not (weights := fetched(net.frozen_weights())):
            return None
        tensors = {tensor_digest(weight): weight for weight in weights}
        self._keys = set(tensors)
        return pack(tensors, {})

    def stored_at(self, path: str) -> None:
        self._path = path

    def resume(self, checkpoint: str, header: FileHeader) -> None:
        """Go on with the file that this checkpoint refers to."""
        if FROZEN in header:
            self._keys = set(header[FROZEN].values())
            self._path = posixpath.join(posixpath.dirname(checkpoint), header[FROZEN_FILE])

    def without(self, tensors: Tensors, header: FileHeader) -> Saved:
        """Replace each tensor that the frozen file has by a reference to it."""
        if self._path is None:
            return tensors, header
        tensors = _on_host(tensors)
        there = {
            name: key for name, t in tensors.items() if (key := tensor_digest(t)) in self._keys
        }
        file = posixpath.relpath(f"/{self._path}", f"/{self._folder}")
        rest = {name: tensor for name, tensor in tensors.items() if name not in there}
        return rest, header | {FROZEN: there, FROZEN_FILE: file}


def task_weights(
    spec: RunSpec, data: TaskStream, task: int, net: Net, means: Tensor, *, posted: dict[str, Any]
) -> Saved:
    """Return what analyses and `stabgap.load` need of the network at a task's end.

    `posted` is the spec as it is stored, without the paths of this machine.
    """
    header = {
        "version": __version__,
        "spec": posted,
        "task": task,
        "sizes": data.layout.sizes[:task],
        "classes": data.class_names[: data.layout.classes_through(task)],
        "bf16": net.precision == "bf16",
        "fp16": net.precision == "fp16",
        "preprocessing": data.train.describe(),
    }
    return net.published_state() | {PROTOTYPES: means}, header | fingerprints(data)


def rebuild(tensors: Tensors, header: FileHeader, device: torch.device) -> tuple[RunSpec, Net]:
    """Make a network from a task's weights, by replaying the method's `grow` on a new one."""
    spec = resolve_stored(header["spec"])
    shape = kind_of(spec.data).shape_in(header["preprocessing"])
    model = spec.model.model_copy(update={"pretrained": False, "weights_key": None})
    # A half precision that `auto` chose is kept only where it is also the quickest.
    wanted = precision_of(spec, device)
    precision = wanted if header.get(wanted) else "fp32"
    with torch.random.fork_rng([]):
        net = Net.for_inputs(
            model, shape, device, precision=precision, speedups=spec.training.speedups
        )
        method = registry.find("method", spec.method.name).component(spec.method, net)
        for number in range(1, header["task"] + 1):
            method.enter(spec, header["sizes"], number)
    net.load_published_state(tensors)
    return spec, net.requires_grad_(False).eval()


def fingerprints(data: TaskStream) -> FileHeader:
    """Return what a file records of the data that it was made from."""
    return {"data": data.fingerprint, "content": data.content}


def check_same_data(header: FileHeader, spec: RunSpec, data: TaskStream, *, since: str) -> None:
    """Refuse data that is not what a file was made from, as far as the file recorded it."""
    names = header.get("classes", [])
    if header["data"] not in (None, data.fingerprint):
        changed = f"classes or {data.noun[:-1]} counts"
    elif names != data.class_names[: len(names)]:
        changed = "classes"
    elif header["content"] not in (None, data.content):
        changed = data.noun
    else:
        return
    named = spec.data.name + (f" at {spec.data.path}" if spec.data.path else "")
    raise DataChangedError(
        f"the {changed} of the data {named} changed since {since}; "
        "restore the data and retry, or submit the spec again."
    )


# Faults of the store: which of them pass, and waiting until they have

_RETRY_SECONDS = 2.0
_PASSING_ERRNOS = {
    *(errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.EBUSY),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.ENETRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH),
    *(errno.ENOTCONN, errno.ESTALE),  # a network mount whose server went away
}
# By name, since each driver is installed only with its store.
_PASSING_CLASSES = {
    ("builtins", "ConnectionError"),
    ("builtins", "TimeoutError"),
    ("socket", "gaierror"),
    ("aiohttp", "ClientConnectionError"),
    ("aiohttp", "ClientPayloadError"),
    ("botocore", "ConnectionError"),
    ("botocore", "HTTPClientError"),
    ("botocore", "IncompleteReadError"),
    ("azure", "ServiceRequestError"),
    ("azure", "ServiceResponseError"),
    ("requests", "ConnectionError"),
    ("requests", "Timeout"),
}
_BAD_CERTIFICATE = {("ssl", "SSLCertVerificationError"), ("botocore", "SSLError")}


def patiently(action: Callable[[], T]) -> Generator[Event, None, T]:
    """Repeat an action while the disk is full or the store unreachable, saying why the run waits.

    A retry library calls back between tries, and this must yield events there.
    """
    said = None
    while True:
        try:
            result = action()
        except StabgapError:
            raise
        except Exception as error:  # each fsspec back end has errors of its own
            if not passes(error):
                raise StoreError(
                    f"the artifact store failed in a way that waiting will not mend "
                    f"({type(error).__name__}: {error}). Mend the store, then retry the run."
                ) from error
            cause = getattr(error, "strerror", None) or type(error).__name__
            if said != (reason := f"waiting for the artifact store: {cause}"):
                yield typed("waiting", {"reason": (said := reason)})
            heartbeat.beat()
            time.sleep(_RETRY_SECONDS)
        else:
            if said:
                yield typed("waiting", {"reason": None})
            return result


def passes(error: BaseException) -> bool:
    """Return whether the same call may succeed later, with nothing changed but the store's load."""
    # s3fs turns a reply into an OSError with a rough errno, and keeps the reply as its cause.
    cause = error.__cause__
    if (verdict := _by_reply(error)) is not None:
        return verdict
    if cause is not None and (verdict := _by_reply(cause)) is not None:
        return verdict
    classes = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(error).__mro__}
    if classes & _BAD_CERTIFICATE:
        return False
    if classes & _PASSING_CLASSES or getattr(error, "errno", None) in _PASSING_ERRNOS:
        return True
    return cause is not None and passes(cause)


def _by_reply(error: BaseException) -> bool | None:
    """Judge an error by its HTTP reply, or return None if it carries none."""
    statuses = [getattr(error, name, None) for name in ("status", "status_code", "code")]
    if isinstance(reply := getattr(error, "response", None), dict):
        if reply.get("Error", {}).get("Code") in ("RequestTimeout", "OperationAborted"):
            return True  # S3 asks for these to be tried again, though their status is 4xx
        statuses.append(reply.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    status = next((code for code in statuses if isinstance(code, int) and code >= 300), None)
    if status is None:
        return None
    return status in (408, 429) or (status >= 500 and status not in (501, 505))
