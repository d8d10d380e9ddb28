"""A data set's source to the two checked splits that one run uses, dealt by its scenario."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from stabgap import registry
from stabgap.data.dealing import Part, Pool, copies, first_groups, positions
from stabgap.data.images import Images
from stabgap.data.loading import load_split
from stabgap.data.review import Facts, review
from stabgap.data.run_data import RunData as RunData
from stabgap.data.source import Dataset, Indices, Source, Split, locate
from stabgap.data.splits import splits_of
from stabgap.data.views import Views
from stabgap.errors import DataError, StabgapError, some
from stabgap.spec.sections import RunSpec
from stabgap.spec.split import check_tasks, class_order, classes_used

if TYPE_CHECKING:
    from stabgap.scenarios.scenario import Scenario


@dataclass
class _Side:
    """The training images or the evaluated ones."""

    plain: Images
    images: Images
    """The same, under their tasks' transforms."""
    parts: list[Indices]
    unreadable: list[str]
    contents: list[str]
    facts: Facts


def prepare(spec: RunSpec, root: Path, device: torch.device, *, lenient: bool = False) -> RunData:
    """Load and check the data. `lenient` lists unreadable files instead of failing on them."""
    config = spec.data
    dataset: Dataset = registry.find("dataset", config.name).component(config)
    scenario: Scenario = registry.find("scenario", spec.scenario.name).component(spec)
    source = dataset.load(locate(config.path or config.name, root))
    source.check(config.name)
    scenario.outline(classes_used(spec, len(source.classes)))
    order = class_order(spec, source.classes)
    names = [source.classes[number] for number in order]
    # Classes that the scenario leaves out get a label past the last, so no task holds them.
    position = np.full(len(source.classes), len(order))
    position[order] = np.arange(len(order))

    splits = splits_of(spec, source)
    parts, dealt = _deal(scenario, source, splits, position, names)
    train, test = (
        _load(scenario, dataset, role, split, position, parts, groups, device)
        for role, split, groups in zip(("train", spec.evaluation.split), splits, dealt, strict=True)
    )
    unreadable = list(dict.fromkeys(train.unreadable + test.unreadable))
    if unreadable and not (config.skip_unreadable or lenient):
        raise DataError(
            f"{len(unreadable)} unreadable files: {some(unreadable)}. Mend or remove them, or set "
            "data.skip_unreadable: true. `stabgap data check` lists them all."
        )
    _check_sides(spec, train, test, names, unreadable)
    notes = source.notes + review(spec, train.facts, test.facts)
    names, sizes = _number_as_met(train, test, names)
    check_tasks(spec, sizes)
    notes += _drop_unmet(test, names, sizes)
    if dataset.classes not in (None, len(source.classes)):
        notes.append(
            f"This copy of {config.name} has {len(source.classes)} classes, not {dataset.classes}."
        )
    if unreadable and config.skip_unreadable:
        notes.append(f"Skipped {len(unreadable)} unreadable files: {some(unreadable)}.")
    data = RunData(
        class_names=names,
        sizes=sizes,
        train=train.images,
        test=test.images,
        train_parts=train.parts,
        test_parts=test.parts,
        gives_task=scenario.gives_task,
        notes=notes,
        unreadable=unreadable,
        from_files=not isinstance(source.train.images, np.ndarray),
        split_contents=train.contents + test.contents,
    )
    _check_parts(scenario, data)
    return data


def _deal(
    scenario: "Scenario",
    source: Source,
    splits: tuple[Split, Split],
    position: Indices,
    names: list[str],
) -> tuple[list[Part], list[list[Indices]]]:
    """The parts, and for each split their positions in it. The pool has no class left out."""
    used = [np.flatnonzero(position[split.labels] < len(names)) for split in splits]
    train, test = (position[s.labels[own]] for s, own in zip(splits, used, strict=True))
    domains = (
        None if s.domains is None else s.domains[own] for s, own in zip(splits, used, strict=True)
    )
    parts = list(
        scenario.deal(Pool(names, train, test, scenario.spec.seed, source.domains, *domains))
    )
    name = scenario.config.name
    if not parts or not all(isinstance(part, Part) for part in parts):
        raise StabgapError(f"the scenario {name} must deal a stabgap.Part for each task.")
    return parts, [
        [
            own[positions(getattr(part, side), len(own), f"the {side} images of {name}'s task {n}")]
            for n, part in enumerate(parts, 1)
        ]
        for side, own in zip(("train", "test"), used, strict=True)
    ]


def _load(
    scenario: "Scenario",
    dataset: Dataset,
    role: str,
    split: Split,
    position: Indices,
    parts: Sequence[Part],
    groups: list[Indices],
    device: torch.device,
) -> _Side:
    if empty := [n for n, group in enumerate(groups, 1) if not len(group)]:
        raise DataError(f"task {empty[0]} has no {role} images; add some, or leave it out.")
    kinds = [part.corruption for part in parts]
    if scenario.task_classes == "new":  # no image is copied, so each keeps its index
        corruptions = [["none", *kinds][n] for n in first_groups(groups, len(split.labels))]
    else:
        chosen, corruptions, groups = copies(groups, kinds)
        split = split.take(chosen)
    damage = corruptions if set(kinds) != {"none"} else None
    loaded = load_split(scenario.spec, dataset, role, split, position, damage, device)
    groups = [np.flatnonzero(np.isin(loaded.kept, group)) for group in groups]
    facts = Facts.of(loaded, np.unique(np.concatenate(groups)))
    side = _Side(loaded.images, loaded.images, groups, loaded.unreadable, [loaded.content], facts)
    if any(part.transform for part in parts):
        shown, transforms, side.parts = copies(groups, [part.transform for part in parts])
        side.images = views = Views(loaded.images, shown, transforms)
        side.contents.append(views.transforms_content())
    return side


def _check_sides(
    spec: RunSpec, train: _Side, test: _Side, names: list[str], unreadable: list[str]
) -> None:
    cause = f" These are unreadable: {some(unreadable)}." if unreadable else ""
    for role, side in (("training", train), (spec.evaluation.split, test)):
        counts = np.bincount(side.images.labels[np.concatenate(side.parts)], minlength=len(names))
        if empty := [name for name, n in zip(names, counts, strict=True) if n == 0]:
            raise DataError(
                f"no {role} images are left for the classes {some(empty)}; add some.{cause}"
            )
    one, other = train.images.pipeline, test.images.pipeline
    if (one.size, one.channels) != (other.size, other.channels):
        raise DataError(
            "training and test images differ in shape; set data.size or store one shape."
        )


def _number_as_met(train: _Side, test: _Side, names: list[str]) -> tuple[list[str], list[int]]:
    """Relabel, so that the head can grow by rows at its end. Returns the names and the sizes."""
    met = first_groups([train.images.labels[part] for part in train.parts], len(names))
    order = np.argsort(met, kind="stable")
    relabelled = np.append(np.argsort(order), len(names))
    for images in {train.plain, train.images, test.plain, test.images}:
        images.labels = relabelled[images.labels]
    sizes: list[int] = np.bincount(met, minlength=len(train.parts) + 1)[1:].tolist()
    return [names[label] for label in order], sizes


def _drop_unmet(test: _Side, names: list[str], sizes: list[int]) -> list[str]:
    """The head has no row for a class that only later tasks train on."""
    notes, labels = [], test.images.labels
    for task, (part, met) in enumerate(zip(test.parts, np.cumsum(sizes), strict=True)):
        if unmet := [names[label] for label in np.unique(labels[part]) if label >= met]:
            test.parts[task] = part[labels[part] < met]
            notes.append(
                f"Task {task + 1} is not tested on the classes {some(unmet)}, "
                "which have no training images until a later task."
            )
    return notes


def _check_parts(scenario: "Scenario", data: RunData) -> None:
    name = scenario.config.name
    for task in range(1, len(data.sizes) + 1):
        if not (len(data.train_of(task)) and len(data.test_of(task))):
            raise DataError(f"task {task} is left without images to train on or to score.")
    if not data.shared_test and sum(map(len, data.test_parts)) > (data.test_tasks > 0).sum():
        raise DataError(
            f"the tasks of the scenario {name} share some test images but not all; give each its "
            "own, or all the same ones, of classes that the first task has."
        )
    if (scenario.task_classes == "new" or scenario.gives_task) and not data.split_by_class:
        raise StabgapError(
            f"the scenario {name} says that every task has only new classes, but deals a class to "
            'several; set task_classes = "mixed" and gives_task = False.'
        )
