"""A first task that several runs would train identically is trained once, and copied."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict
from functools import cache
from pathlib import Path

from stabgap.evaluation.features import extractor_digest, tensor_digest
from stabgap.resolve.catalog import plugin_digests
from stabgap.runs.events import Event, log
from stabgap.runtime import fetched, usable_memory
from stabgap.training.checkpoint import TensorFiles, pack
from stabgap.training.step import SELECTED
from stabgap.training.trainer import Pause, Trainer

_IRRELEVANT = {"name", "tags", "priority", "resources", "analysis", "analysis_options", "memory"}
_ACT_LATER = (
    *("checkpoint_seconds", "head_warmup_epochs", "head_warmup_lr", "softmax"),
    *("shrink", "perturb", "freeze_old_rows"),
)


def first_task(
    trainer: Trainer, files: TensorFiles, folder: str, code: bytes | None
) -> Iterator[Event | Pause]:
    """Copy the first task from a run that has trained it, or train it and leave a copy."""
    if (key := first_task_key(trainer, code)) is None:
        yield from trainer.train(1)
        return
    stem = f"{folder}/{key}"
    # Sharing only saves time, so no failure of it may harm the run.
    try:
        found = files.starting_with(stem)
        shared = files.read(found[0]) if found else None
    except Exception:
        shared = None
    if shared:
        trainer.load_state_dict(*shared)
        yield log("Task 1 was copied from a run that trained it identically.")
        yield from (Event(**event) for event in shared[1]["events"])
        return
    events = []
    for item in trainer.train(1):
        if isinstance(item, Event) and item.kind in ("evaluation", "losses"):
            events.append(asdict(item))
        yield item
    tensors, header = trainer.state_dict()
    # A run that copies this chooses a memory of its own, and has spent no time.
    tensors.pop(SELECTED, None)
    header["place"]["seconds"] = {}
    try:
        files.write(stem, pack(tensors, header | {"events": events}))
    except Exception as error:
        yield log(f"Task 1 could not be shared: {error}", "warning")


def first_task_key(trainer: Trainer, code: bytes | None = None) -> str | None:
    """Hash all that the first task's weights and rows depend on, or return None if it is unknown.

    `code` is the experiment's stored code. A method is known by its code and by what it declares,
    not by its name, so methods that declare the same first task share it if they share their code.
    """
    spec, data, method = trainer.spec, trainer.data, trainer.learner.method
    declared = type(method).first_task_depends_on(spec)
    if declared is None:
        return None
    settings = spec.model_dump(mode="json", exclude=_IRRELEVANT)
    settings["method"], settings["keep_weights"] = declared, trainer.evaluator.keeps_means
    if trainer.evaluator.reads_memory:
        settings["memory"] = spec.memory.model_dump(mode="json"), data.layout.sizes
    for later in _ACT_LATER:
        del settings["training"][later]
    if spec.model.head_classes == "all" or spec.model.head_init == "xavier":
        settings["classes"] = sum(data.layout.sizes)
    names = data.class_names[: data.layout.classes_through(1)]
    weights = [tensor_digest(tensor) for tensor in fetched(method.state_dict().values())]
    memory = usable_memory(method.net.device)  # which sizes the evaluation's batches
    facts = [settings, names, weights, memory, plugin_digests(spec), _library_digest()]
    digest = hashlib.sha256(json.dumps(facts).encode())
    digest.update(extractor_digest(method.net) + (code or b""))
    # Where tasks share classes, the first task already scores the later ones' test examples.
    scored = data.test_through(1 if data.layout.split_by_class else data.layout.tasks)
    for inputs, indices in ((data.train, data.train_of(1)), (data.test, scored)):
        digest.update(inputs.labels.tobytes() + indices.tobytes() + inputs.content_of(indices))
    return digest.hexdigest()[:32]


@cache
def _library_digest() -> str:
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()
