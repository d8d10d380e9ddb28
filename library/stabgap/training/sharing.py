"""A first task that several runs would train identically is trained once."""

import hashlib
import json
import platform
from functools import cache
from pathlib import Path

import torch

from stabgap.resolve.catalog import plugin_digests
from stabgap.training.state import State

_IRRELEVANT = {"name", "tags", "priority", "resources", "analysis", "analysis_options", "memory"}


def first_task_key(state: State) -> str | None:
    """A hash of all that the first task's weights and rows depend on; None if it is not shared."""
    spec, device = state.spec, state.net.device
    declared = type(state.method).first_task_depends_on(spec)
    if declared is None:
        return None
    settings = spec.model_dump(mode="json", exclude=_IRRELEVANT)
    # Built-ins that declare the same thing share with each other; a plug-in only with itself.
    built_in = type(state.method).__module__.startswith("stabgap.")
    settings["method"] = [None if built_in else spec.method.name, declared]
    settings["keep_weights"] = state.evaluator.keeps_means
    for later in ("checkpoint_seconds", "head_warmup_epochs", "head_warmup_lr"):
        del settings["training"][later]
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else _processor()
    numerics = [hardware, torch.get_num_threads(), state.net.bf16, torch.__version__]
    digest = hashlib.sha256(
        json.dumps([settings, numerics, plugin_digests(spec), _code()]).encode()
    )
    for images in (state.data.train, state.data.test):
        digest.update(images.content(state.data.classes_of(1)))
    if spec.model.pretrained:  # a file or a hub model can change under its name
        for tensor in state.net.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()[:32]


@cache
def _code() -> str:
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


@cache
def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line for line in lines if line.startswith("model name")), platform.processor())
    return f"{name} {torch.backends.cpu.get_cpu_capability()}"
