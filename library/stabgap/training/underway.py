"""An epoch that has begun, with all that a resume inside it needs."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stabgap.any_device import random_state, set_random_state
from stabgap.errors import DivergedError
from stabgap.learning.memory import Memory
from stabgap.training.files import Header, Saved, Tensors, under, within


@dataclass
class Underway:
    memory: Memory
    """As it was when the epoch was planned, so that planning again gives the same draws."""
    done: int = 0
    """Updates."""
    _values: dict[str, list[float]] = field(default_factory=dict)
    _pending: list[dict[str, Tensor]] = field(default_factory=list)
    """Loss terms that are still on the device."""
    _method_rng: dict[str, Any] = field(default_factory=dict)
    _torch_rngs: Tensors = field(default_factory=dict)

    @classmethod
    def begin(cls, memory: Memory) -> "Underway":
        return cls(replace(memory, indices=memory.indices.copy()))

    def add(self, terms: dict[str, Tensor]) -> None:
        self.done += 1
        self._pending.append(terms)

    def mean_losses(self, task: int, step: int, *, counted: bool) -> dict[str, float]:
        """Waits for the device. `step` is the last one; it dates a loss that broke."""
        pending, self._pending = self._pending, []
        flat = [term for terms in pending for term in terms.values()]
        values = iter(torch.stack(flat).tolist() if flat else ())
        for ago, terms in zip(reversed(range(len(pending))), pending, strict=True):
            for name in terms:
                self._values.setdefault(name, []).append(value := next(values))
                if not np.isfinite(value):
                    raise DivergedError(f"the loss term {name!r}", task, step - ago * counted)
        return {name: float(np.mean(own)) for name, own in self._values.items()}

    def hold_randomness(self, rng: np.random.Generator, device: torch.device) -> None:
        """Within an epoch, dropout and the method's own choices are running streams."""
        self._method_rng = dict(rng.bit_generator.state)
        self._torch_rngs = random_state(device)

    def restore_randomness(self, rng: np.random.Generator, device: torch.device) -> None:
        rng.bit_generator.state = self._method_rng
        set_random_state(self._torch_rngs, device)

    def state_dict(self) -> Saved:
        assert not self._pending
        losses = (torch.tensor(own, dtype=torch.float64) for own in self._values.values())
        tensors = {f"losses/{n}": own for n, own in enumerate(losses)}
        tensors |= under("random", self._torch_rngs)
        tensors["memory"] = torch.from_numpy(self.memory.indices)
        return tensors, {
            "done": self.done,
            "offered": self.memory.offered,
            "terms": list(self._values),
            "method_rng": self._method_rng,
        }

    @classmethod
    def load(cls, tensors: Tensors, header: Header, memory: Memory) -> "Underway":
        return cls(
            replace(memory, indices=tensors["memory"].numpy(), offered=header["offered"]),
            header["done"],
            {name: tensors[f"losses/{n}"].tolist() for n, name in enumerate(header["terms"])},
            _method_rng=header["method_rng"],
            _torch_rngs=within("random", tensors),
        )
