"""From a data set to the stream of tasks that one run trains on.

`prepare` chooses the splits, lets the scenario deal them into tasks, loads and checks them, and
numbers the classes in the order in which the run meets them. Its `TaskStream` is all that training
and evaluation know of the data and of the scenario.
"""

import hashlib
import json
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast, get_args

import numpy as np
import torch

from stabgap import registry, seeds
from stabgap.data.images.batches import Images
from stabgap.data.images.loading import load_split
from stabgap.data.images.transforms import Transform, TransformedImages
from stabgap.data.inputs import Indices, Inputs
from stabgap.data.kinds import Kind, Side, kind_of
from stabgap.data.source import Dataset, Rows, Split, locate
from stabgap.data.splits import splits_of
from stabgap.errors import DataError, StabgapError, some, suggest
from stabgap.spec.schema import Corruption, RunSpec
from stabgap.spec.split import check_tasks, class_order, classes_used
from stabgap.task_layout import TaskLayout, first_groups

if TYPE_CHECKING:
    from stabgap.scenarios.scenario import Scenario

Look = TypeVar("Look", bound=Hashable)
"""A way in which a task shows its examples: a corruption or a transform."""


@dataclass(frozen=True)
class Pool:
    """The examples that a scenario deals into tasks, each given by its label."""

    classes: list[str]
    """The names in the spec's class order. A label is a position in this list."""
    train: Indices
    test: Indices
    seed: int
    domains: list[str] = field(default_factory=list)
    train_domains: Indices | None = None
    """Each example's position in `domains`, where the data set has any."""
    test_domains: Indices | None = None

    def rng(self, *purpose: int | str) -> np.random.Generator:
        """Return a generator that is seeded by the run's seed and by `purpose`."""
        return seeds.generator(self.seed, "scenario", *purpose)


@dataclass(frozen=True)
class Part:
    """One task's examples, as positions in the pool or as masks over it. None is all of them."""

    train: np.ndarray | None = None
    test: np.ndarray | None = None
    transform: Transform | None = None
    """Changes each batch of the task, after any augmentation."""
    corruption: str = "none"
    """One of the kinds of `data.corruptions`, applied before any augmentation."""

    def __post_init__(self) -> None:
        if self.corruption not in (kinds := get_args(Corruption)):
            fix = suggest(str(self.corruption), kinds)
            raise StabgapError(f"there is no corruption named {self.corruption!r}; {fix}")


@dataclass(frozen=True)
class TaskStream:
    """One run's examples, and which of them each task has. Tasks count from 1."""

    class_names: list[str]
    """In the order in which the run meets them. A label is a position in this list."""
    layout: TaskLayout
    train: Inputs
    test: Inputs
    """The evaluated split, which may be the validation split."""
    train_parts: list[Indices]
    test_parts: list[Indices]
    """Either all alike, or without overlap."""
    notes: list[str]
    """What the user should know about the data, for the log and the report."""
    unreadable: list[str]
    split_contents: list[str]
    """Hashes of the examples of `train` and `test`, and of their transforms."""
    source_content: str
    """A hash of the whole data set as it was read, which is the same for every seed."""
    noun: str = "images"
    """What messages call the examples."""

    @cached_property
    def fingerprint(self) -> str:
        """A hash that changes when an index comes to stand for another class or another task."""
        digest = hashlib.sha256(json.dumps(self.class_names).encode())
        digest.update(self.train.labels.tobytes() + b"/" + self.test.labels.tobytes())
        if not self.layout.split_by_class:
            digest.update(self.train_tasks.tobytes() + b"/" + self.test_tasks.tobytes())
        return digest.hexdigest()[:16]

    @cached_property
    def content(self) -> str:
        """A hash that changes with any example or label, but not when files are copied or moved."""
        parts = [self.fingerprint, *self.split_contents]
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]

    @cached_property
    def train_tasks(self) -> Indices:
        """For each training example, the first task that has it, or 0 where none does."""
        return first_groups(self.train_parts, len(self.train.labels))

    @cached_property
    def test_tasks(self) -> Indices:
        return first_groups(self.test_parts, len(self.test.labels))

    def train_of(self, task: int) -> Indices:
        return self.train_parts[task - 1]

    def test_of(self, task: int) -> Indices:
        return self.test_parts[task - 1]

    def train_through(self, task: int) -> Indices:
        return np.flatnonzero((self.train_tasks > 0) & (self.train_tasks <= task))

    def test_through(self, task: int) -> Indices:
        return np.flatnonzero((self.test_tasks > 0) & (self.test_tasks <= task))


@dataclass
class _LoadedSplit:
    """The training split or the evaluated one, once it is loaded."""

    role: str
    inputs: Inputs
    parts: list[Indices]
    """Each task's examples, as indices into `inputs`."""
    facts: np.ndarray
    """What reading showed of each example that some task has."""
    identities: set[bytes]
    """Of every example of an evaluated split, or none if the tasks have only some of them."""
    contents: list[str]
    unreadable: list[str]
    notes: list[str]
    """Which examples were left out because another split has them."""


def prepare(
    spec: RunSpec, root: Path, device: torch.device, *, lenient: bool = False
) -> TaskStream:
    """Load a run's data, deal it into tasks and check it.

    Args:
        spec: The run.
        root: Where a relative `data.path` starts.
        device: Where batches go.
        lenient: Whether unreadable files are listed in the result, instead of being an error.
    """
    config, kind = spec.data, kind_of(spec.data)
    dataset: Dataset = registry.find("dataset", config.name).component(config)
    scenario: Scenario = registry.find("scenario", spec.scenario.name).component(spec)
    source = dataset.load(locate(config.path or config.name, root))
    source.check(config.name, kind.noun)
    scenario.outline(classes_used(spec, len(source.classes)))
    order = class_order(spec, source.classes)
    names = [source.classes[number] for number in order]
    # Classes that the scenario leaves out get a label past the last, so no task holds them.
    label_of = np.full(len(source.classes), len(order))
    label_of[order] = np.arange(len(order))
    splits = {
        role: kind.as_stated(config, replace(split, labels=label_of[split.labels]))
        for role, split in splits_of(spec, source).items()
    }

    parts, dealt = _deal(scenario, splits, names, source.domains)
    sides: dict[str, _LoadedSplit] = {}
    # No example is in two splits: each split does without those of the ones before it. A split
    # that is not scored counts too, so that `evaluation.split` does not change what is trained on.
    taken: set[bytes] = set()
    for role, split in splits.items():
        if role in dealt:
            sides[role] = _load(scenario, dataset, role, split, parts, dealt[role], taken, device)
        if role != "train" and not config.keep_overlap:
            known = sides[role].identities if role in sides else None
            taken |= known or kind.identities_of(config, split)
    train, test = sides["train"], sides[spec.evaluation.split]

    unreadable = list(dict.fromkeys(train.unreadable + test.unreadable))
    if unreadable and not (config.skip_unreadable or lenient):
        raise DataError(
            f"{len(unreadable)} unreadable files: {some(unreadable)}. Mend or remove them, or set "
            "data.skip_unreadable: true. `stabgap data check` lists them all."
        )
    _check_sides(train, test, names, unreadable, kind.noun)
    notes = source.notes + train.notes + test.notes + _copies(train, test, kind.noun)
    notes += kind.finish(spec, *(Side(s.inputs, s.parts, s.facts) for s in (train, test)))
    names, sizes = _number_as_met(train, test, names)
    check_tasks(spec, sizes)
    notes += _drop_unmet(test, names, sizes, kind.noun)
    if dataset.classes not in (None, len(source.classes)):
        notes.append(
            f"This copy of {config.name} has {len(source.classes)} classes, not {dataset.classes}."
        )
    if unreadable and config.skip_unreadable:
        notes.append(f"Skipped {len(unreadable)} unreadable files: {some(unreadable)}.")
    layout = TaskLayout.of(
        sizes,
        (train.inputs.labels, train.parts),
        (test.inputs.labels, test.parts),
        gives_task=scenario.gives_task,
    )
    stream = TaskStream(
        class_names=names,
        layout=layout,
        train=train.inputs,
        test=test.inputs,
        train_parts=train.parts,
        test_parts=test.parts,
        notes=notes,
        unreadable=unreadable,
        split_contents=train.contents + test.contents,
        source_content=kind.content_of(source, published=dataset.published),
        noun=kind.noun,
    )
    _check_parts(scenario, stream)
    return stream


def _deal(
    scenario: "Scenario", splits: dict[str, Split | Rows], names: list[str], domains: list[str]
) -> tuple[list[Part], dict[str, list[Indices]]]:
    """Return the scenario's parts, and for the two splits that it deals each task's positions."""
    spec = scenario.spec
    roles = {"train": "train", "test": spec.evaluation.split}
    # The pool has no example of a class that is left out.
    used = {role: np.flatnonzero(splits[role].labels < len(names)) for role in roles.values()}
    labels, pooled_domains = [], []
    for role, pooled in used.items():
        split = splits[role]
        labels.append(split.labels[pooled])
        pooled_domains.append(None if split.domains is None else split.domains[pooled])
    parts = list(
        scenario.deal(Pool(names, labels[0], labels[1], spec.seed, domains, *pooled_domains))
    )
    name, kind = scenario.config.name, kind_of(spec.data)
    if not parts or not all(isinstance(part, Part) for part in parts):
        raise StabgapError(f"the scenario {name} must deal a stabgap.Part for each task.")
    if not kind.has_pixels and any(part.transform or part.corruption != "none" for part in parts):
        raise StabgapError(f"the scenario {name} changes pixels, and the data is {kind.name}.")
    dealt: dict[str, list[Indices]] = {role: [] for role in used}
    for side, role in roles.items():
        for task, part in enumerate(parts, 1):
            what = f"the {side} {kind.noun} of {name}'s task {task}"
            dealt[role].append(used[role][_positions(getattr(part, side), len(used[role]), what)])
    for role, groups in dealt.items():
        if empty := [task for task, group in enumerate(groups, 1) if not len(group)]:
            raise DataError(
                f"task {empty[0]} has no {role} {kind.noun}; add some, or leave it out."
            )
    return parts, dealt


def _positions(chosen: Indices | None, count: int, what: str) -> Indices:
    """Return one side of a part as sorted positions in the pool."""
    if chosen is None:
        return np.arange(count)
    given = np.asarray(chosen)
    if given.dtype == bool and given.shape == (count,):
        return np.flatnonzero(given)
    if not given.size:
        return np.zeros(0, np.int64)
    if given.ndim != 1 or given.dtype.kind not in "iu" or given.min() < 0 or given.max() >= count:
        raise StabgapError(
            f"{what} must be positions from 0 to {count - 1}, or a mask of {count} booleans."
        )
    if len(ordered := np.unique(given)) < len(given):
        raise StabgapError(f"{what} list an image twice; list each once.")
    return ordered.astype(np.int64)


def _load(
    scenario: "Scenario",
    dataset: Dataset,
    role: str,
    split: Split | Rows,
    parts: Sequence[Part],
    groups: list[Indices],
    exclude: Collection[bytes],
    device: torch.device,
) -> _LoadedSplit:
    """Load one split. `groups` are each task's positions in it, and `exclude` is left out."""
    kind, looks = kind_of(dataset.config), [part.corruption for part in parts]
    if scenario.task_classes == "new":  # no example is copied, so each keeps its index
        origins = np.arange(len(split.labels))
        corruptions = np.array(["none", *looks], object)[
            first_groups(groups, len(origins))
        ].tolist()
    else:
        origins, corruptions, groups = _one_for_each_look(groups, looks)
    if set(looks) == {"none"}:
        loaded = kind.load(
            scenario.spec, dataset, role, split.take(origins), device, exclude=exclude
        )
    else:  # `_deal` allows corruptions only of images
        images = cast(Split, split).take(origins)
        loaded = load_split(dataset, role, images, device, exclude=exclude, corruptions=corruptions)
    left_out = np.unique(origins[np.intersect1d(loaded.excluded, np.concatenate(groups))])
    groups = [np.flatnonzero(np.isin(loaded.kept, group)) for group in groups]
    whole = role != "train" and len(np.unique(origins)) == len(split.labels)
    side = _LoadedSplit(
        role=role,
        inputs=loaded.inputs,
        parts=groups,
        facts=loaded.facts[np.unique(np.concatenate(groups))],
        identities=set(loaded.facts["identity"].tolist()) if whole else set(),
        contents=[loaded.content],
        unreadable=loaded.unreadable,
        notes=[_overlap_note(kind, role, split.take(left_out))] if len(left_out) else [],
    )
    if any(part.transform for part in parts):
        shown, transforms, side.parts = _one_for_each_look(groups, [p.transform for p in parts])
        side.inputs = transformed = TransformedImages(
            cast(Images, loaded.inputs), shown, transforms
        )
        side.contents.append(transformed.transforms_content())
    return side


def _overlap_note(kind: Kind, role: str, left_out: Split | Rows) -> str:
    which, others = ("training", "test or validation") if role == "train" else (role, "test")
    noun, files = kind.noun, kind.named(left_out)
    return f"Left out {left_out.count} {which} {noun} that are also {others} {noun}{files}."


def _copies(train: _LoadedSplit, scored: _LoadedSplit, noun: str) -> list[str]:
    """Count the copies across splits, which `data.keep_overlap` leaves, as in a published set."""
    trained, identities = set(train.facts["identity"].tolist()), scored.facts["identity"].tolist()
    if copies := sum(identity in trained for identity in identities):
        return [f"{copies} of {len(identities)} {scored.role} {noun} are also training {noun}."]
    return []


def _one_for_each_look(
    groups: Sequence[Indices], looks: Sequence[Look]
) -> tuple[Indices, list[Look], list[Indices]]:
    """Give an example an index for each look that it has in some group.

    Returns each new index's example, its look, and the groups in new indices.
    """
    examples: list[Indices] = []
    look_of: list[Look] = []
    moved = list(groups)
    for look in dict.fromkeys(looks):
        members = [n for n, other in enumerate(looks) if other == look]
        examples.append(np.unique(np.concatenate([groups[n] for n in members])))
        for n in members:
            moved[n] = len(look_of) + np.searchsorted(examples[-1], groups[n])
        look_of += [look] * len(examples[-1])
    return np.concatenate(examples), look_of, moved


def _check_sides(
    train: _LoadedSplit, test: _LoadedSplit, names: list[str], unreadable: list[str], noun: str
) -> None:
    for side in (train, test):
        labels = side.inputs.labels[np.concatenate(side.parts)]
        counts = np.bincount(labels, minlength=len(names))
        if empty := [name for name, count in zip(names, counts, strict=True) if count == 0]:
            role = "training" if side is train else side.role
            causes = [f"These are unreadable: {some(unreadable)}."] if unreadable else []
            problem = f"no {role} {noun} are left for the classes {some(empty)}; add some."
            raise DataError(" ".join([problem, *causes, *side.notes]))
    if train.inputs.shape != test.inputs.shape:
        raise DataError(
            "training and test images differ in shape; set data.size or store one shape."
        )


def _number_as_met(
    train: _LoadedSplit, test: _LoadedSplit, names: list[str]
) -> tuple[list[str], list[int]]:
    """Number the classes in the order in which the run meets them, so the head grows at its end.

    Returns their names in that order, and how many classes each task is the first to have.
    """
    met = first_groups([train.inputs.labels[part] for part in train.parts], len(names))
    order = np.argsort(met, kind="stable")
    relabelled = np.append(np.argsort(order), len(names))
    for side in (train, test):
        side.inputs.labels = relabelled[side.inputs.labels]
    sizes: list[int] = np.bincount(met, minlength=len(train.parts) + 1)[1:].tolist()
    return [names[label] for label in order], sizes


def _drop_unmet(test: _LoadedSplit, names: list[str], sizes: list[int], noun: str) -> list[str]:
    """Test no task on a class that only later tasks train on, since the head has no row for it."""
    notes, labels = [], test.inputs.labels
    for task, (part, met) in enumerate(zip(test.parts, np.cumsum(sizes), strict=True)):
        if unmet := [names[label] for label in np.unique(labels[part]) if label >= met]:
            test.parts[task] = part[labels[part] < met]
            notes.append(
                f"Task {task + 1} is not tested on the classes {some(unmet)}, "
                f"which have no training {noun} until a later task."
            )
    return notes


def _check_parts(scenario: "Scenario", stream: TaskStream) -> None:
    name = scenario.config.name
    for task in range(1, stream.layout.tasks + 1):
        if not (len(stream.train_of(task)) and len(stream.test_of(task))):
            raise DataError(f"task {task} is left without {stream.noun} to train on or to score.")
    if (
        not stream.layout.shared_test
        and sum(map(len, stream.test_parts)) > (stream.test_tasks > 0).sum()
    ):
        raise DataError(
            f"the tasks of the scenario {name} share some test {stream.noun} but not all; "
            "give each its own, or all the same ones, of classes that the first task has."
        )
    if (scenario.task_classes == "new" or scenario.gives_task) and not stream.layout.split_by_class:
        raise StabgapError(
            f"the scenario {name} says that every task has only new classes, but deals a class to "
            'several; set task_classes = "mixed" and gives_task = False.'
        )
