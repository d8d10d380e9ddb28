"""`stabgap doctor`: what on this machine would stop or slow a run. It leaves nothing behind."""

import os
import platform
import secrets
import shutil
import sqlite3
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Literal, NamedTuple

import fsspec
from pydantic import SecretStr
from sqlalchemy import exc

import stabgap_migrations
from stabgap import resource_limits
from stabgap.errors import GpuFaultError, StabgapError, UnsupportedGpuError
from stabgap.local_server import SQLITE_FILE
from stabgap_service.db.database import Database, describe_fault
from stabgap_service.db.schema import revision
from stabgap_service.errors import SetupError
from stabgap_service.plugin_loader import PluginLoader
from stabgap_service.settings import Settings, load_settings
from stabgap_workers.connect import RayHead, host_address, joining_environment, unreachable
from stabgap_workers.node import scratch_base, scratch_folder
from stabgap_workers.text import storable

_LEAST_MEMORY = 3 << 30
"""The service, Ray and one small run need this much."""
_FULL_BYTES, _TIGHT_BYTES = 100 << 20, 5 << 30
_HEAD_SECONDS = 30
_SPARE_SECONDS = 30
"""A check may take this much longer than plug-ins may, whose own deadline names the culprit."""


class Finding(NamedTuple):
    level: Literal["ok", "warning", "stop"]
    """A warning slows runs, or stops only those that use an option."""
    text: str
    """Unless it is `ok`, it ends with what to do."""


Check = Callable[[Settings], Iterator[Finding]]
"""A check may also raise `StabgapError`, which is a `stop`."""


def _gigabytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB"


def examine() -> Iterator[tuple[str, Finding]]:
    """Run every check, even if one breaks or hangs, and yield each finding with its topic."""
    try:
        settings = load_settings()
    except SetupError as error:
        yield from (("settings", Finding("stop", line)) for line in str(error).splitlines())
        return
    for topic, check in CHECKS.items():
        for level, text in _findings(check, settings):
            yield topic, Finding(level, storable(text))


def _findings(check: Check, settings: Settings) -> list[Finding]:
    found: list[Finding] = []

    def look() -> None:
        try:
            for finding in check(settings):
                found.append(finding)
        except StabgapError as error:
            found.append(Finding("stop", str(error)))
        except Exception as error:
            text = f"{type(error).__name__}: {error}. A run would meet this too; mend it first."
            found.append(Finding("stop", text))

    seconds = settings.plugin_seconds + _SPARE_SECONDS
    thread = threading.Thread(target=look, daemon=True)
    thread.start()
    thread.join(seconds)
    late = f"no answer in {seconds:g} s; look for a disk, driver or server that hangs."
    return [*found, Finding("stop", late)] if thread.is_alive() else found


def _check_cpus(settings: Settings) -> Iterator[Finding]:
    granted, cores = resource_limits.cpus(), os.cpu_count() or 1
    said = f"{granted} of the machine's {cores} may be used"
    if settings.cpus and settings.cpus > granted:
        fix = "so runs would slow each other; lower it, or unset it."
        yield Finding("warning", f"{said}, but STABGAP_CPUS is {settings.cpus}, {fix}")
    elif granted == 1 < cores:
        fix = "ask for more, as with Slurm's --mincpus or Docker's --cpus."
        yield Finding("warning", f"{said}, too few to decode images while training; {fix}")
    else:
        yield Finding("ok", f"{said}.")
    if (load := os.getloadavg()[0]) > 1.5 * cores:
        yield Finding("warning", f"the load is {load:.0f}; wait, or use an idler machine.")


def _check_memory(_: Settings) -> Iterator[Finding]:
    said = f"{_gigabytes(resource_limits.memory())} may be used"
    if resource_limits.memory() < _LEAST_MEMORY:
        fix = f"ask for {_gigabytes(_LEAST_MEMORY)} or more, as with Slurm's --mem."
        yield Finding("warning", f"{said}, and a run may be killed if it needs more; {fix}")
    else:
        yield Finding("ok", f"{said}.")


def _check_gpus(settings: Settings) -> Iterator[Finding]:
    import torch

    from stabgap.gpu_faults import old_driver
    from stabgap.runtime import default_device, device_name

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if resource_limits.gpus() == 0:
        yield Finding("ok", "this Slurm job was granted none; --gpus=1 asks for one.")
    elif count:
        yield from map(_gpu, range(count))
    elif problem := old_driver():
        yield Finding("warning", f"a run that is given a GPU would fail. {problem}")
    elif driver := _driver():
        built = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
        fix = "install a torch that is built for this driver, or update the driver"
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            fix = f"check CUDA_VISIBLE_DEVICES, which is {visible!r}; or {fix}"
        text = f"torch, built with {built}, sees none, so a run that is given a GPU would fail"
        yield Finding("warning", f"nvidia-smi reports {driver}, but {text}; {fix}.")
    else:
        device = device_name(torch.device(default_device()))
        yield Finding("ok", f"there is no NVIDIA GPU; runs train on: {device}.")
    # One process sees at most one of a card's MIG slices.
    count = len(resource_limits.mig_devices()) or count or int(default_device() == "mps")
    if (settings.gpus or 0) > count and not settings.fake_gpus:
        text = f"STABGAP_GPUS is {settings.gpus}, but torch sees {count}"
        yield Finding("warning", f"{text}, so runs would fail for want of one; lower it.")


def _gpu(number: int) -> Finding:
    import torch

    from stabgap.gpu_faults import try_computing

    name = f"cuda:{number}, {torch.cuda.get_device_name(number)}"
    try:
        try_computing(torch.device("cuda", number))
    except UnsupportedGpuError as error:
        return Finding("stop", f"cuda:{number}: {error}")
    except (GpuFaultError, torch.OutOfMemoryError) as error:
        fix = "free it, have it checked, or hide it by CUDA_VISIBLE_DEVICES."
        return Finding("stop", f"{name}, cannot compute: {str(error).splitlines()[0]}; {fix}")
    free, total = torch.cuda.mem_get_info(number)
    said = f"{name}, has {_gigabytes(free)} of {_gigabytes(total)} free"
    if free < total / 2:
        return Finding("warning", f"{said}; end what holds it, or hide it by CUDA_VISIBLE_DEVICES.")
    return Finding("ok", f"{said}.")


def _driver() -> str | None:
    """Return what NVIDIA's own tool says of the first GPU, or of why it has none."""
    if not (program := shutil.which("nvidia-smi")):
        return None
    command = [program, "--query-gpu=name,driver_version", "--format=csv,noheader"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    return repr((done.stdout + done.stderr).strip().partition("\n")[0])


def _check_disks(settings: Settings) -> Iterator[Finding]:
    from stabgap.data.cache import cache_folder

    yield _room("STABGAP_HOME", settings.home)
    yield _room("STABGAP_CACHE", cache_folder().absolute())
    yield _room("TMPDIR", scratch_base())
    if not settings.data_root.is_dir():
        text = f"{settings.data_root} is not a folder, so a relative data.path finds nothing here"
        yield Finding("warning", f"{text}; mend STABGAP_DATA_ROOT.")


def _check_database(settings: Settings) -> Iterator[Finding]:
    if not settings.database_url:  # stated, so that looking does not make the home folder
        usual = SecretStr(f"sqlite:///{settings.home / SQLITE_FILE}")
        settings = settings.model_copy(update={"database_url": usual})
    opened = Database(settings)  # which refuses an old SQLite, and a network file system
    name = f"SQLite {sqlite3.sqlite_version}, {opened.file}" if opened.is_sqlite else "PostgreSQL"
    found, latest = None, stabgap_migrations.HEAD
    if opened.is_sqlite and opened.file.parent != settings.home:
        yield _room("STABGAP_DATABASE_URL", opened.file.parent)
    try:
        if not opened.is_sqlite or opened.file.exists():
            with opened.read() as conn:
                found = revision(conn)
    except exc.DBAPIError as error:
        yield Finding("stop", f"{describe_fault(error)}; check STABGAP_DATABASE_URL.")
        return
    finally:
        opened.engine.dispose()
    if found and found > latest:
        yield Finding("stop", f"{name}, is at revision {found}, past {latest}; upgrade stabgap.")
    elif found == latest:
        yield Finding("ok", f"{name}, is at revision {found}.")
    else:
        yield Finding("ok", f"{name}, will be {'upgraded' if found else 'set up'} at first use.")


def _check_artifacts(settings: Settings) -> Iterator[Finding]:
    place = settings.artifacts or str(settings.home / "artifacts")
    if "://" not in place:
        yield _room("STABGAP_ARTIFACTS", Path(place))
        return
    try:
        fs, root = fsspec.url_to_fs(place)
        probe = f"{root.rstrip('/')}/.doctor-{secrets.token_hex(8)}"
        fs.pipe_file(probe, b"stabgap doctor")
        fs.rm_file(probe)
    except Exception as error:  # each kind of store has errors of its own
        fix = "check STABGAP_ARTIFACTS, the store's keys, and that its package is installed."
        yield Finding("stop", f"cannot write to {place} ({error}); {fix}")
    else:
        yield Finding("ok", f"{place} takes and deletes a file.")


def _room(setting: str, place: Path) -> Finding:
    there = next(path for path in (place, *place.parents) if os.path.lexists(path))
    move = f"or set {setting} to another place."
    if not (there.is_dir() and os.access(there, os.W_OK)):
        return Finding("stop", f"cannot write to {place}; make {there} a writable folder, {move}")
    free = shutil.disk_usage(there).free
    said = f"{place} has {_gigabytes(free)} free"
    if free < _TIGHT_BYTES:
        return Finding("stop" if free < _FULL_BYTES else "warning", f"{said}; make room, {move}")
    return Finding("ok", f"{said}.")


def _check_torch(_: Settings) -> Iterator[Finding]:
    try:
        import torch
        import torchvision
    except (ImportError, OSError, RuntimeError) as error:
        fix = "install torch and torchvision together, from one index."
        yield Finding("stop", f"it does not import ({error}); {fix}")
    else:
        built = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
        yield Finding("ok", f"{torch.__version__}, {built}, torchvision {torchvision.__version__}.")


def _check_ray(settings: Settings) -> Iterator[Finding]:
    address = settings.ray_address
    installed = f"{version('ray')} on Python {platform.python_version()}"
    if address is None:
        where = host_address(settings.ray_host) if settings.ray_host else "loopback"
        yield Finding("ok", f"{installed}; the service starts its own, on {where}.")
    elif problem := unreachable(address):
        yield Finding("stop", f"{problem}; start its head, or mend STABGAP_RAY_ADDRESS.")
    elif problem := _refusal(address):
        fix = f"its nodes need Ray {installed}, and RAY_AUTH_TOKEN must be theirs."
        yield Finding("stop", f"the head at {address} cannot be joined ({problem}); {fix}")
    else:
        yield Finding(
            "ok", f"{installed}; the head at {address} has the same, and takes the token."
        )


def _refusal(address: str) -> str | None:
    """Say why the head refuses us. A child asks, since Ray reads its variables on import."""
    command = [sys.executable, "-P", "-m", "stabgap_workers.ray_internals", "health-check"]
    with scratch_folder() as scratch:
        try:
            done = subprocess.run(
                [*command, f"--address={address}"],
                env=os.environ | joining_environment(scratch, RayHead(address)),
                capture_output=True,
                text=True,
                timeout=_HEAD_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return f"what listens there did not answer as Ray in {_HEAD_SECONDS} s"
    cause = " ".join(done.stderr.rpartition("Error: ")[2].split())[:300]
    return (cause or f"status {done.returncode}") if done.returncode else None


def _check_plugins(settings: Settings) -> Iterator[Finding]:
    with PluginLoader(settings).loaded():
        named = ", ".join(settings.plugin_names) or "none"
        yield Finding("ok", f"all import; STABGAP_PLUGINS names {named}.")


CHECKS: dict[str, Check] = {
    "CPUs": _check_cpus,
    "memory": _check_memory,
    "disk": _check_disks,
    "database": _check_database,
    "artifacts": _check_artifacts,
    "Ray": _check_ray,
    "torch": _check_torch,
    "GPUs": _check_gpus,
    "plug-ins": _check_plugins,
}
