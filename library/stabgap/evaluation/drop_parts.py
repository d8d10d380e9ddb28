"""The arithmetic that splits a fall of old accuracy into parts. docs/metrics.md defines each."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import combinations
from math import factorial, fsum

CAUSES = ("weights", "statistics", "old_rows", "new_classes")
"""What can differ between the network that ended the last task and the present one."""
Changes = frozenset[str]
"""The causes that are as they are now, while the others are as they were."""
ALL_CHANGES = [
    frozenset(chosen) for size in range(len(CAUSES) + 1) for chosen in combinations(CAUSES, size)
]


@dataclass(frozen=True)
class Explanation:
    """What the further passes of `evaluation.explain` found at one evaluation."""

    fresh_fall: float | None = None
    """The old tasks' oracle's fall with recomputed statistics, or None if there are none."""
    cause: Mapping[str, float] = field(default_factory=dict)
    """The parts of the view `cause`. It is empty where the network's parts cannot be swapped."""
    gradients: Mapping[str, float] = field(default_factory=dict)


def repair_parts(
    head_fall: float, oracle_fall: float, old_oracle_fall: float, explanation: Explanation | None
) -> dict[str, float]:
    """Split the head's fall by what would bring it back.

    Args:
        head_fall: The fall of old accuracy under the head.
        oracle_fall: The same under the oracle NMC.
        old_oracle_fall: The same under an oracle NMC that knows the old tasks alone.
        explanation: Without one, the statistics' part stays within the features'.
    """
    parts = {"head": head_fall - oracle_fall, "competition": oracle_fall - old_oracle_fall}
    if explanation is None:
        return parts | {"features": old_oracle_fall}
    fresh_fall = old_oracle_fall if explanation.fresh_fall is None else explanation.fresh_fall
    return parts | {"statistics": old_oracle_fall - fresh_fall, "features": fresh_fall}


def cause_parts(accuracies: Mapping[Changes, float]) -> dict[str, float]:
    """Give each cause its Shapley value, from the old accuracy under each of `ALL_CHANGES`."""
    count, parts = len(CAUSES), {}
    for cause in CAUSES:
        terms = [
            factorial(len(others))
            * factorial(count - 1 - len(others))
            * (accuracies[others] - accuracies[others | {cause}])
            for others in ALL_CHANGES
            if cause not in others
        ]
        parts[cause] = fsum(terms) / factorial(count)
    return parts
