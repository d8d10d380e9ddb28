"""Reference batches: exemplars that a method consults in a step, but does not simply train on.

They are drawn as parts of the batch, so they are prefetched and augmented as it is, and
`before_step` takes them out again.
"""

from dataclasses import replace

import numpy as np
from torch import Tensor

from stabgap.data.inputs import Indices
from stabgap.methods.task import Batch, Draw, Phase


def with_references(phase: Phase, pools: dict[str, Indices], most: int) -> Phase:
    """Add to each batch a part from every pool that has images: a fresh sample of up to `most`."""

    def plan(rng: np.random.Generator) -> list[Draw]:
        draws = []
        for stream in phase.plan(rng):
            samples = {
                name: rng.choice(pool, min(most, len(pool)), replace=False)
                for name, pool in pools.items()
                if len(pool)
            }
            draws.append(Draw.of({"stream": stream.indices, **samples}))
        return draws

    return replace(phase, plan=plan)


def references(batch: Batch) -> list[tuple[Tensor, Tensor]]:
    """Return the inputs and labels of each part that has images, other than the stream."""
    x, y = batch.split(batch.x), batch.split(batch.y)
    return [(x[name], y[name]) for name in x if name != "stream" and len(y[name])]


def keep_stream(batch: Batch) -> None:
    """Leave only the stream's images in the batch."""
    batch.x, batch.y = batch.split(batch.x)["stream"], batch.split(batch.y)["stream"]
    batch.parts = {}
