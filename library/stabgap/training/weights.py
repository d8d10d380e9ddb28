"""The network at a task's end, in the file that analyses and `stabgap.load` read."""

from typing import Any

import torch
from torch import Tensor

from stabgap import __version__, registry
from stabgap.data.loading import frame_of
from stabgap.data.prepare import RunData
from stabgap.nets.net import Net
from stabgap.resolve.runs import resolve_stored
from stabgap.spec.sections import RunSpec
from stabgap.training.files import Header, Saved, Tensors
from stabgap.training.fingerprints import fingerprints

PROTOTYPES = "nmc.prototypes"


def task_weights(
    spec: RunSpec, data: RunData, task: int, net: Net, means: Tensor, *, posted: dict[str, Any]
) -> Saved:
    """`posted` is the spec as it is stored, without the paths of this machine."""
    pipeline = data.train.pipeline
    dataset = registry.find("dataset", spec.data.name).component
    header = {
        "version": __version__,
        "spec": posted,
        "task": task,
        "sizes": data.sizes[:task],
        "classes": data.class_names[: sum(data.sizes[:task])],
        "bf16": net.bf16,
        "preprocessing": {
            "frame": frame_of(spec.data, dataset) if data.from_files else None,
            "stored": pipeline.stored,
            "stored_channels": pipeline.stored_channels,
            "crop": pipeline.window,
            "size": pipeline.size,
            "channels": pipeline.channels,
            "mean": spec.data.mean,
            "std": spec.data.std,
        },
    }
    return net.published_state() | {PROTOTYPES: means}, header | fingerprints(data)


def rebuild(tensors: Tensors, header: Header, device: torch.device) -> tuple[RunSpec, Net]:
    """Replay the method's `grow` on a new network, then load the weights."""
    spec, shape = resolve_stored(header["spec"]), header["preprocessing"]
    model = spec.model.model_copy(update={"pretrained": False, "weights_key": None})
    bf16 = header["bf16"] and (device.type == "cuda" or spec.training.precision == "bf16")
    with torch.random.fork_rng([]):
        net = Net(
            model,
            shape["channels"],
            tuple(shape["size"]),
            device,
            bf16=bf16,
            speedups=spec.training.speedups,
        )
        method = registry.find("method", spec.method.name).component(spec.method, net)
        for number in range(1, header["task"] + 1):
            method.enter(spec, header["sizes"], number)
    net.load_published_state(tensors)
    return spec, net.requires_grad_(False).eval()
