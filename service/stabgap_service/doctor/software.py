"""Checks of torch, Ray, the compiler and plug-ins."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from stabgap_service.dispatch.scratch import scratch_folder
from stabgap_service.doctor.findings import Finding
from stabgap_service.plugin_loader import PluginLoader
from stabgap_service.settings import Settings
from stabgap_workers.connect import Head, joining_environment, own_address, unreachable

_HEAD_SECONDS = 30


def torch(_: Settings) -> Iterator[Finding]:
    try:
        import torch
        import torchvision
    except (ImportError, OSError, RuntimeError) as error:
        fix = "install torch and torchvision together, from one index."
        yield Finding("stop", f"it does not import ({error}); {fix}")
    else:
        built = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
        yield Finding("ok", f"{torch.__version__}, {built}, torchvision {torchvision.__version__}.")


def ray(settings: Settings) -> Iterator[Finding]:
    ours, address = f"{version('ray')} on Python {platform.python_version()}", settings.ray_address
    if address is None:
        where = own_address(settings.ray_host) if settings.ray_host else "loopback"
        yield Finding("ok", f"{ours}; the service starts its own, on {where}.")
    elif problem := unreachable(address):
        yield Finding("stop", f"{problem}; start its head, or mend STABGAP_RAY_ADDRESS.")
    elif problem := _refusal(address):
        fix = f"its nodes need Ray {ours}, and RAY_AUTH_TOKEN must be theirs."
        yield Finding("stop", f"the head at {address} cannot be joined ({problem}); {fix}")
    else:
        yield Finding("ok", f"{ours}; the head at {address} has that Ray, and lets us in.")


def _refusal(address: str) -> str | None:
    """In a child, since Ray reads its variables on import."""
    command = [sys.executable, "-P", "-m", "stabgap_workers.ray_cli", "health-check"]
    with scratch_folder() as scratch:
        try:
            done = subprocess.run(
                [*command, f"--address={address}"],
                env=os.environ | joining_environment(scratch, Head(address)),
                capture_output=True,
                text=True,
                timeout=_HEAD_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return f"what listens there did not answer as Ray in {_HEAD_SECONDS} s"
    cause = " ".join(done.stderr.rpartition("Error: ")[2].split())[:300]
    return (cause or f"status {done.returncode}") if done.returncode else None


def compiler(_: Settings) -> Iterator[Finding]:
    name = os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")
    cost = "so a run with training.compile would fail"
    if not (program := shutil.which(name)):
        yield Finding("warning", f"{name} is not on the PATH, {cost}; install it, or set CXX.")
    elif not Path(sysconfig.get_path("include"), "Python.h").exists():
        yield Finding("warning", f"Python.h is missing, {cost}; install Python's headers.")
    else:
        yield Finding("ok", f"{program}, for training.compile.")


def plugins(settings: Settings) -> Iterator[Finding]:
    with PluginLoader(settings).loaded():
        named = ", ".join(settings.plugin_names) or "none"
        yield Finding("ok", f"all import; STABGAP_PLUGINS names {named}.")
