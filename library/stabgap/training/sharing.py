"""A first task that several runs would train identically is trained once."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict
from functools import cache
from pathlib import Path

import torch

from stabgap.data.prepare import RunData
from stabgap.events import Event, log
from stabgap.learning.identity import digest as tensor_digest
from stabgap.learning.identity import identity, same_kernels
from stabgap.nets.net import evaluating
from stabgap.resolve.catalog import plugin_digests
from stabgap.training.files import Files, pack
from stabgap.training.learner import SELECTED
from stabgap.training.loop import Loop, Pause

_IRRELEVANT = {"name", "tags", "priority", "resources", "analysis", "analysis_options", "memory"}
_ACT_LATER = ("checkpoint_seconds", "head_warmup_epochs", "head_warmup_lr", "softmax")


def first_task(
    loop: Loop, data: RunData, files: Files, folder: str, code: bytes | None
) -> Iterator[Event | Pause]:
    """Copy the first task from a run that has trained it, or train it and leave a copy."""
    if (key := first_task_key(loop, data, code)) is None:
        yield from loop.train(1)
        return
    stem = f"{folder}/{key}"
    # Sharing only saves time, so no failure of it may harm the run.
    try:
        found = files.starting_with(stem)
        shared = files.read(found[0]) if found else None
    except Exception:
        shared = None
    if shared:
        loop.load_state_dict(*shared)
        yield log("Task 1 was copied from a run that trained it identically.")
        yield from (Event(**event) for event in shared[1]["events"])
        return
    events = []
    for item in loop.train(1):
        if isinstance(item, Event) and item.kind in ("evaluation", "losses"):
            events.append(asdict(item))
        yield item
    tensors, header = loop.state_dict()
    # A run that copies this chooses a memory of its own, and has spent no time.
    tensors.pop(SELECTED, None)
    del header["place"]["seconds"]
    try:
        files.write(stem, pack(tensors, header | {"events": events}))
    except Exception as error:
        yield log(f"Task 1 could not be shared: {error}", "warning")


def first_task_key(loop: Loop, data: RunData, code: bytes | None = None) -> str | None:
    """A hash of all that the first task's weights and rows depend on; None if it is not shared."""
    spec, learner = loop.spec, loop.learner
    declared = type(learner.method).first_task_depends_on(spec)
    if declared is None:
        return None
    settings = spec.model_dump(mode="json", exclude=_IRRELEVANT)
    settings["method"] = declared
    settings["keep_weights"] = loop.evaluator.keeps_means
    for later in _ACT_LATER:
        del settings["training"][later]
    names = data.class_names[: data.sizes[0]]
    digest = hashlib.sha256(json.dumps([settings, names, plugin_digests(spec), _code()]).encode())
    # Where tasks share classes, the first task already scores the later ones' test images.
    scored = data.test_through(1 if data.split_by_class else len(data.sizes))
    for images, own in ((data.train, data.train_of(1)), (data.test, scored)):
        digest.update(images.labels.tobytes() + own.tobytes() + images.content_of(own))
    digest.update(code or b"")
    with evaluating(learner.net), torch.no_grad(), same_kernels():
        digest.update(identity(learner.net))
    for tensor in learner.method.state_dict().values():
        digest.update(tensor_digest(tensor).encode())
    return digest.hexdigest()[:32]


@cache
def _code() -> str:
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()
