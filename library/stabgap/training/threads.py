"""How many CPUs `resources.cpus: auto` gives a run on a GPU. The dispatcher asks too."""

MOST_BESIDE_A_GPU = 16
"""Decoding threads share one interpreter, so more than this would mostly wait for each other."""


def beside_a_gpu(usual: int, fair_share: float) -> int:
    """`usual` is what the run would get on the CPU."""
    return max(usual, min(int(fair_share), MOST_BESIDE_A_GPU))
