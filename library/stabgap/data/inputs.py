"""The one protocol through which training, evaluation and methods read a split."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:  # The readers import `Indices`, and need no torch.
    import torch

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class RawInput:
    """Tensors on the device, and the operations there that make the network's input of them."""

    tensors: Sequence["torch.Tensor"]
    prepare: Callable[..., "torch.Tensor"] | None = None
    """None if the one tensor is that input already."""

    def prepared(self) -> "torch.Tensor":
        return self.prepare(*self.tensors) if self.prepare else self.tensors[0]


class Inputs(ABC):
    """One split of a run, whose examples are asked for by index: images, vectors or texts."""

    labels: Indices
    """Each example's class. Classes count in the order in which the run meets them."""
    device: "torch.device"
    shape: tuple[int, ...]
    """Of one example, as the network takes it. A text may be shorter."""
    inference_batch_size: int

    @abstractmethod
    def batches(
        self, plan: Iterable[Indices], rng: np.random.Generator | None = None, start: int = 0
    ) -> Iterator["torch.Tensor"]:
        """Yield the network's input for each group of indices.

        Args:
            plan: The indices of each batch.
            rng: Decides the augmentation. Without it there is none.
            start: How many batches to skip. The rest are the same as if none had been skipped.
        """

    def raw_batches(
        self, plan: Iterable[Indices], rng: np.random.Generator | None = None, start: int = 0
    ) -> Iterator[RawInput]:
        """Yield what `batches` does, leaving undone any augmentation that a CUDA graph can do."""
        return (RawInput([x]) for x in self.batches(plan, rng, start))

    @abstractmethod
    def example(self) -> "torch.Tensor":
        """Return a batch of one blank example, on the device."""

    @abstractmethod
    def content_of(self, indices: Indices) -> bytes:
        """Return a hash of all that these examples' unaugmented input depends on."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Return, as JSON, what an exported model needs to prepare new examples in the same way."""

    def prepared_as(self, description: dict[str, Any]) -> "Inputs":
        """Return these examples with what another run learned of its own, such as their scale."""
        return self

    @property
    def waited_seconds(self) -> float:
        """How long the run has waited so far for these examples to be read."""
        return 0.0

    def ways_to_load_faster(self) -> list[str]:
        """Return what a user could do about that wait, each as a clause of advice."""
        return []

    def in_order(self, indices: Indices) -> Iterator["torch.Tensor"]:
        """Yield these examples unaugmented, in batches that are sized for inference."""
        size = self.inference_batch_size
        return self.batches(indices[i : i + size] for i in range(0, len(indices), size))

    def of_classes(self, classes: range) -> Indices:
        """Return the indices of all examples of these classes."""
        return np.flatnonzero((self.labels >= classes.start) & (self.labels < classes.stop))


class Loaded(NamedTuple):
    """The result of loading one split."""

    inputs: Inputs
    kept: Indices
    """The position in the split of each of `inputs`."""
    facts: np.ndarray
    """What reading showed of each of them. Two with the same `identity` are copies."""
    content: str
    """A hash of them all."""
    unreadable: list[str]
    """Why each unreadable file could not be read."""
    excluded: Indices
    """The positions of the readable examples that were left out."""


class InputsView(Inputs):
    """Passes every call on to other inputs. A subclass overrides what it changes."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self.labels, self.device, self.shape = inputs.labels, inputs.device, inputs.shape
        self.inference_batch_size = inputs.inference_batch_size

    def batches(
        self, plan: Iterable[Indices], rng: np.random.Generator | None = None, start: int = 0
    ) -> Iterator["torch.Tensor"]:
        return self.inputs.batches(plan, rng, start)

    def example(self) -> "torch.Tensor":
        return self.inputs.example()

    def content_of(self, indices: Indices) -> bytes:
        return self.inputs.content_of(indices)

    def describe(self) -> dict[str, Any]:
        return self.inputs.describe()

    @property
    def waited_seconds(self) -> float:
        return self.inputs.waited_seconds

    def ways_to_load_faster(self) -> list[str]:
        return self.inputs.ways_to_load_faster()
