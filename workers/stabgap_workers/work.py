"""Running one job on the device that an actor was granted, and saying why it failed."""

import os
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from stabgap import stored_code
from stabgap.data import cache as disk_cache
from stabgap.data.source import data_root_of
from stabgap.errors import GpuFaultError, StabgapError, is_rate_limit
from stabgap.gpu_faults import gpu_error
from stabgap.runs.events import Event, FailedData, log, typed
from stabgap.runtime import default_device, limit_memory, require_gpu
from stabgap.spec.command import is_command
from stabgap.training.job import Job
from stabgap.training.out_of_memory import cause_and_advice
from stabgap.training.run import execute
from stabgap_workers.command import command_events
from stabgap_workers.probe import gpu_failure
from stabgap_workers.text import storable

_OTHERS_SHARE = 0.1
"""Up to this share of a GPU's memory may be our own CUDA context, and not another program."""


def work(job: Job, send: Callable[[str, dict[str, Any]], None], gpus: float) -> Event:
    """Run a job, and `send` the kind and data of each event but the last.

    Returns the last one, `finished` or `failed`, which the actor sends once it is free again.
    """
    ending = Event("finished", {"paused": job.until_task is not None})
    try:
        device = _prepared_device(job, gpus)
        root = str(data_root_of(os.environ.get("STABGAP_DATA_ROOT") or job.data_root))
        plugins = [*job.plugins, *(_installed(job.code) if job.code else ())]
        job = replace(job, device=device, data_root=root, plugins=plugins)
        for event in _events(job, send):
            if event.kind == "failed":
                texts = {key: storable(event.data[key]) for key in ("reason", "traceback")}
                ending = Event("failed", event.data | texts)
            elif event.kind == "log":
                send("log", event.data | {"message": storable(event.data["message"])})
            elif event.kind == "finished":
                ending = Event("finished", {"paused": False})
            else:
                send(event.kind, event.data)
            if event.kind == "started":
                where = f"{event.data['node']} (process {os.getpid()}), {event.data['device']}"
                send("log", log(f"Running on {where}, {event.data['threads']} threads.").data)
    except BaseException as error:  # a plug-in may even call sys.exit
        return typed("failed", describe_failure(error, job.spec.get("training", {}), gpus))
    return ending


def _prepared_device(job: Job, gpus: float) -> str:
    if not gpus:
        return "cpu"
    if is_command(job.spec):  # its own torch may well use a GPU that ours cannot
        return "mps" if default_device() == "mps" else "cuda"
    device = require_gpu()
    limit_memory(device, gpus)
    return device


def _events(job: Job, send: Callable[[str, dict[str, Any]], None]) -> Iterator[Event]:
    if is_command(job.spec):
        return command_events(job, lambda line: send("log", log(line).data))
    return execute(job)


@cache  # the dispatcher gives an actor no other code
def _installed(archive: bytes) -> list[str]:
    files = stored_code.unpack(archive)
    folder = disk_cache.entry("code", stored_code.digest(files), partial(stored_code.write, files))
    return stored_code.make_importable(files, folder)


def describe_failure(error: BaseException, training: Mapping[str, Any], gpus: float) -> FailedData:
    """Give a job's exception a reason, and say whether another attempt could end otherwise."""
    trace = storable("".join(traceback.format_exception(error)))
    error = gpu_error(error) or error
    if isinstance(error, GpuFaultError):
        failure = gpu_failure(error)
    elif gpus and training and isinstance(error, torch.OutOfMemoryError):
        failure = _out_of_memory(error, training, gpus)
    else:
        known = isinstance(error, StabgapError)
        reason = str(error) if known else f"{type(error).__name__}: {error}"
        failure = FailedData(reason=reason, traceback="", retry=is_rate_limit(error))
    return failure | {"reason": storable(failure["reason"]), "traceback": trace}


def _out_of_memory(error: BaseException, training: Mapping[str, Any], gpus: float) -> FailedData:
    cause, advice = cause_and_advice(error, training)
    what = f"the GPU ran out of memory {cause}, with resources.gpus={gpus:g}"
    if gpus < 1:  # a neighbour may have held more than its share
        reason = f"{what}; {advice}, or give the run a larger share of the GPU"
        return FailedData(reason=reason, traceback="", retry=True)
    if (taken := _taken_by_others()) > _OTHERS_SHARE:
        return gpu_failure(GpuFaultError(f"{what}, while other programs hold {taken:.0%} of it"))
    return FailedData(reason=f"{what}; {advice}, or use a larger GPU.", traceback="", retry=False)


def _taken_by_others() -> float:
    try:
        free, total = torch.cuda.mem_get_info()
    except (RuntimeError, AssertionError):  # there is not even room for our context
        return 1.0
    return (total - free - torch.cuda.memory_reserved()) / total
