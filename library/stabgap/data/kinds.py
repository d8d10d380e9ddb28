"""The kinds of input: images, vectors and text. This is the only place that chooses among them."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from stabgap import registry
from stabgap.data import rows
from stabgap.data.images import loading, prediction
from stabgap.data.images.checks import check_images
from stabgap.data.inputs import Indices, Inputs, Loaded
from stabgap.data.source import Dataset, Rows, Source
from stabgap.data.text import Texts, Tokenizer
from stabgap.data.vectors import Scaling, Vectors
from stabgap.errors import some
from stabgap.spec.schema import DataConfig, RunSpec


class Preprocessor(Protocol):
    """Prepares what a user gives to an exported model, as its run prepared its own examples."""

    def batches(self, examples: Any) -> Iterator[Tensor]: ...


class Side(NamedTuple):
    """The training split or the evaluated one, once it is loaded and dealt into tasks."""

    inputs: Inputs
    parts: list[Indices]
    facts: np.ndarray


class Kind(ABC):
    """How one kind of input is loaded, checked and exported."""

    name: ClassVar[str]
    noun: ClassVar[str] = "examples"
    """What messages call them."""
    has_pixels: ClassVar[bool] = False
    has_one_shape: ClassVar[bool] = True
    """Whether batches of one size are all alike in shape, as a compiled step needs."""

    @abstractmethod
    def load(
        self,
        spec: RunSpec,
        dataset: Dataset,
        role: str,
        split: Any,
        device: torch.device,
        *,
        exclude: Collection[bytes],
    ) -> Loaded:
        """Read a split, without the examples whose identities are in `exclude`."""

    @abstractmethod
    def identities_of(self, config: DataConfig, split: Any) -> set[bytes]:
        """Return what tells a split's examples from others, for a split that is not loaded."""

    @abstractmethod
    def content_of(self, source: Source[Any], *, published: bool) -> str:
        """Return a hash of a whole data set as it was read, which no seed or scenario changes."""

    @abstractmethod
    def finish(self, spec: RunSpec, train: Side, scored: Side) -> list[str]:
        """Do what needs the tasks to be known, and return notes for the log and the report."""

    @abstractmethod
    def shape_in(self, description: dict[str, Any]) -> tuple[int, ...]:
        """Return the shape of one input, from what `Inputs.describe` returned."""

    @abstractmethod
    def preprocessor(
        self, config: DataConfig, description: dict[str, Any], device: torch.device
    ) -> Preprocessor:
        """Return what prepares new examples, from what `Inputs.describe` returned."""

    @abstractmethod
    def phrase(self, shape: Sequence[int]) -> str:
        """Say what the examples are like, in words that follow "10 classes"."""

    def as_stated(self, config: DataConfig, split: Any) -> Any:
        """Return a split with what the spec says of how it is read."""
        return split

    def named(self, split: Any) -> str:
        """Return a few of a split's examples for the end of a message, if they have names."""
        return ""


class _Images(Kind):
    name = noun = "images"
    has_pixels = True

    def load(
        self,
        spec: RunSpec,
        dataset: Dataset,
        role: str,
        split: Any,
        device: torch.device,
        *,
        exclude: Collection[bytes],
    ) -> Loaded:
        return loading.load_split(dataset, role, split, device, exclude=exclude)

    def identities_of(self, config: DataConfig, split: Any) -> set[bytes]:
        return loading.identities_of(config, split)

    def content_of(self, source: Source[Any], *, published: bool) -> str:
        return loading.content_of_source(source, published=published)

    def finish(self, spec: RunSpec, train: Side, scored: Side) -> list[str]:
        return check_images(spec, train.facts, scored.facts)

    def shape_in(self, description: dict[str, Any]) -> tuple[int, ...]:
        return prediction.shape_in(description)

    def preprocessor(
        self, config: DataConfig, description: dict[str, Any], device: torch.device
    ) -> Preprocessor:
        return prediction.ImagePreprocessor(config, description, device)

    def phrase(self, shape: Sequence[int]) -> str:
        return f"at {shape[1]}×{shape[2]}"

    def as_stated(self, config: DataConfig, split: Any) -> Any:
        return replace(split, reading=split.reading.under(config))

    def named(self, split: Any) -> str:
        return "" if isinstance(split.images, np.ndarray) else f": {some(split.images, 3)}"


class _Rows(Kind):
    """A kind whose examples are the rows of a table in memory."""

    @abstractmethod
    def inputs(self, spec: RunSpec, split: Rows, device: torch.device) -> Inputs:
        """Return the inputs that serve a split."""

    def load(
        self,
        spec: RunSpec,
        dataset: Dataset,
        role: str,
        split: Any,
        device: torch.device,
        *,
        exclude: Collection[bytes],
    ) -> Loaded:
        identities = rows.identities_of(split)
        unwanted = np.array([identity in exclude for identity in identities.tolist()], bool)
        kept = np.flatnonzero(~unwanted)
        facts = identities[kept].view([("identity", rows.IDENTITY)])
        content = hashlib.sha256(facts.tobytes()).hexdigest()
        inputs = self.inputs(spec, split.take(kept), device)
        return Loaded(inputs, kept, facts, content, [], np.flatnonzero(unwanted))

    def identities_of(self, config: DataConfig, split: Any) -> set[bytes]:
        return set(rows.identities_of(split).tolist())

    def content_of(self, source: Source[Any], *, published: bool) -> str:
        return source.content(lambda split: rows.identities_of(split).tobytes())


class _Vectors(_Rows):
    name = "vectors"

    def inputs(self, spec: RunSpec, split: Rows, device: torch.device) -> Inputs:
        return Vectors(split, device)

    def finish(self, spec: RunSpec, train: Side, scored: Side) -> list[str]:
        if not cast(Any, spec.data).standardize:
            return []
        vectors = cast(Vectors, train.inputs)
        constant = vectors.standardize_by(train.parts[0])  # later tasks must not leak
        cast(Vectors, scored.inputs).scaling = vectors.scaling
        if not constant:
            return []
        return [
            f"{constant} of {vectors.shape[0]} columns do not vary in the first task, so they are "
            "shifted but not scaled."
        ]

    def shape_in(self, description: dict[str, Any]) -> tuple[int, ...]:
        return (description["width"],)

    def preprocessor(
        self, config: DataConfig, description: dict[str, Any], device: torch.device
    ) -> Preprocessor:
        return Scaling(description, device)

    def phrase(self, shape: Sequence[int]) -> str:
        return f"of vectors of {shape[0]:,} numbers"


class _Text(_Rows):
    name = "text"
    has_one_shape = False

    def inputs(self, spec: RunSpec, split: Rows, device: torch.device) -> Inputs:
        backbone = registry.find("backbone", spec.model.backbone).component(spec.model)
        limit = cast(Any, spec.data).max_tokens
        description = {"max_tokens": limit, "tokenizer": backbone.tokenizer()}
        return Texts(split, Tokenizer(description, device))

    def finish(self, spec: RunSpec, train: Side, scored: Side) -> list[str]:
        notes = []
        for role, side in (("training", train), (spec.evaluation.split, scored)):
            cut = cast(Texts, side.inputs).cut[np.unique(np.concatenate(side.parts))]
            if cut.any():
                notes.append(
                    f"{cut.sum():,} of {len(cut):,} {role} examples were cut at "
                    f"{side.inputs.shape[0]} tokens, which is data.max_tokens."
                )
        return notes

    def shape_in(self, description: dict[str, Any]) -> tuple[int, ...]:
        return (description["max_tokens"],)

    def preprocessor(
        self, config: DataConfig, description: dict[str, Any], device: torch.device
    ) -> Preprocessor:
        return Tokenizer(description, device)

    def phrase(self, shape: Sequence[int]) -> str:
        return f"of texts of up to {shape[0]:,} tokens"


KINDS = {kind.name: kind for kind in (_Images(), _Vectors(), _Text())}


def kind_of(config: DataConfig) -> Kind:
    """Return a run's kind of input. Only data that is not images states it."""
    return KINDS[getattr(config, "inputs", "images")]
