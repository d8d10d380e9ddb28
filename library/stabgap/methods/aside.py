"""Exemplars that a method consults in a step, but does not simply train on.

They are drawn with the batch, so they are prefetched and augmented as it is, and `before_step`
takes them out again.
"""

from dataclasses import replace

import numpy as np

from stabgap.data.source import Indices
from stabgap.errors import SpecError
from stabgap.learning.phase import Batch, Draw, Phase
from stabgap.spec.sections import RunSpec


def with_groups(phase: Phase, pools: list[Indices], most: int) -> Phase:
    """Follow each batch with a fresh sample of at most `most` from every pool that has images."""
    pools = [pool for pool in pools if len(pool)]

    def plan(rng: np.random.Generator) -> list[Draw]:
        draws = []
        for fresh in phase.plan(rng):
            groups = [rng.choice(pool, min(most, len(pool)), replace=False) for pool in pools]
            parts = [fresh.indices, *groups]
            draws.append(Draw(np.concatenate(parts), [len(part) for part in parts]))
        return draws

    return replace(phase, plan=plan)


def set_aside(batch: Batch) -> None:
    """Leave the stream's images in a batch of `with_groups`. Its note becomes the groups."""
    stream, *groups = zip(batch.x.split(batch.note), batch.y.split(batch.note), strict=True)
    (batch.x, batch.y), batch.note = stream, groups


def refuse_compile(spec: RunSpec) -> None:
    """The loop compiles for the size of batch that was drawn, which these methods change."""
    if spec.training.compile:
        raise SpecError(
            "training.compile",
            f"{spec.method.name} changes the size of each batch, so its passes would not be "
            "compiled; remove this.",
        )
