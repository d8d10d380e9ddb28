"""Run folders as the import route takes them."""

import io
import tarfile

import torch

from stabgap import Monitor


def monitored(folder, seed=0):
    """A user's own loop as a tar archive. It lacks much that the service's runs have."""
    scores, labels = torch.eye(2), torch.arange(2)
    with Monitor(folder, name="own loop", seed=seed, classifiers=["head"]) as monitor:
        monitor.begin_task([0, 1])
        monitor.observe(step=1, task_end=True, test=(scores, labels), logits=scores)
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for file in sorted(folder.iterdir(), reverse=True):
            archive.add(file, file.name)
    return packed.getvalue()
