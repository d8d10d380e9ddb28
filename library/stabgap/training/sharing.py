"""A first task that several runs would train identically is trained once."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict
from functools import cache
from pathlib import Path

from stabgap import registry
from stabgap.data.prepare import RunData
from stabgap.events import Event, log
from stabgap.learning.identity import numerics
from stabgap.resolve.catalog import plugin_digests
from stabgap.training.files import Files, pack
from stabgap.training.learner import SELECTED
from stabgap.training.loop import Loop, Pause

_IRRELEVANT = {"name", "tags", "priority", "resources", "analysis", "analysis_options", "memory"}
_ACT_LATER = ("checkpoint_seconds", "head_warmup_epochs", "head_warmup_lr", "softmax")


def first_task(loop: Loop, data: RunData, files: Files, folder: str) -> Iterator[Event | Pause]:
    """Copy the first task from a run that has trained it, or train it and leave a copy."""
    if (key := first_task_key(loop, data)) is None:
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


def first_task_key(loop: Loop, data: RunData) -> str | None:
    """A hash of all that the first task's weights and rows depend on; None if it is not shared."""
    spec, learner = loop.spec, loop.learner
    declared = type(learner.method).first_task_depends_on(spec)
    if declared is None:
        return None
    settings = spec.model_dump(mode="json", exclude=_IRRELEVANT)
    # Built-ins that declare the same thing share with each other; a plug-in only with itself.
    built_in = registry.is_built_in(type(learner.method))
    settings["method"] = [None if built_in else spec.method.name, declared]
    settings["keep_weights"] = loop.evaluator.keeps_means
    for later in _ACT_LATER:
        del settings["training"][later]
    names = data.class_names[: data.sizes[0]]
    digest = hashlib.sha256(
        json.dumps([settings, names, numerics(learner.net), plugin_digests(spec), _code()]).encode()
    )
    # Where tasks share classes, the first task already scores the later ones' test images.
    scored = data.test_through(1 if data.split_by_class else len(data.sizes))
    for images, own in ((data.train, data.train_of(1)), (data.test, scored)):
        digest.update(images.labels.tobytes() + own.tobytes() + images.content_of(own))
    if spec.model.pretrained:  # a file or a hub model can change under its name
        for tensor in learner.net.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()[:32]


@cache
def _code() -> str:
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()
